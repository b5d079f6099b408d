//! `ax doctor`.

use anyhow::Result;
use ax_config::home::Home;
use ax_core::model::Provider;
use serde_json::json;

use crate::backend::{Backend, Finding};
use crate::client::{Globals, local};
use crate::exit::{self, Code, usage};
use crate::output::{self, Structured};
use crate::view::table::{Table, row};

#[derive(clap::Args)]
#[command(after_help = "Starts trial sandboxes, also under each runtime that ax.yaml names. Shows AX_HOME, the \
    configuration and the names of the model keys that are set. A user with a single id, or without \
    cgroups, is reported as `limited`, with the fix. Exits 1 if a check fails.")]
pub(super) struct Args {
    /// The form of the output [default: a table]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Finding {
    fn new(name: &str, result: Result<String>) -> Self {
        Self {
            name: name.into(),
            ok: result.is_ok(),
            limited: false,
            detail: result.unwrap_or_else(|error| exit::explain(&error)),
        }
    }
}

impl Args {
    pub(super) fn execute(self, globals: &Globals, backend: &dyn Backend) -> Result<Code> {
        if globals.server.is_some() || globals.context.is_some() {
            return Err(usage(
                "doctor checks this machine, so --server and --context cannot apply: run it on the server's",
            ));
        }
        let home = globals.home()?;
        // A broken ax.yaml is a finding of its own, below.
        let mut findings = backend.diagnose(&home, &local::config(&home).unwrap_or_default());
        findings.extend([
            Finding::new("AX_HOME", Ok(home.root.display().to_string())),
            Finding::new("config", config(&home)),
            Finding::new("model keys", Ok(keys(&home))),
        ]);
        match self.output {
            Some(form) => form.print(&json!({"items": findings}))?,
            None => {
                let mut rows = Vec::new();
                for Finding { name, ok, limited, detail } in &findings {
                    let mut lines = detail.lines();
                    let verdict = match (ok, limited) {
                        (false, _) => "FAILED",
                        (true, true) => "limited",
                        (true, false) => "ok",
                    };
                    rows.push(row(&[verdict, name, lines.next().unwrap_or_default()]));
                    rows.extend(lines.map(|line| row(&["", "", line])));
                }
                output::stdout(Table::default().render(&rows))?;
            }
        }
        Ok(if findings.iter().all(|finding| finding.ok) { exit::DONE } else { exit::FAILED })
    }
}

fn config(home: &Home) -> Result<String> {
    local::config(home)?;
    Ok(match &home.config {
        Some(path) if home.confirmed => path.display().to_string(),
        Some(path) => format!("{} (found here; name it with --config to trust it with keys)", path.display()),
        None => "none; the defaults apply".into(),
    })
}

/// Lists the names of the model keys that are set, and never their values.
fn keys(home: &Home) -> String {
    let mut set: Vec<_> = local::credentials(home).variables.into_keys().collect();
    set.sort();
    if set.is_empty() {
        let usual: Vec<_> =
            Provider::ALL.iter().filter_map(|provider| provider.key_variables().last().copied()).collect();
        return format!("none set; `ax exec` takes one of {}", usual.join(", "));
    }
    set.join(", ")
}
