//! `ax ctx`.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::client::contexts::{Context, Contexts, LOCAL};
use crate::client::{Access, Address, Globals, Remote};
use crate::exit::{self, Code, usage};
use crate::output::{self, Structured, note, say};
use crate::view::table::{Table, row};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The context to switch to; without one, all are listed
    name: Option<String>,
    /// The form of the list [default: a table]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store --server and -a under a name, in place of what it stood for
    Add {
        /// The context's name
        name: String,
        #[command(flatten)]
        access: Box<Access>,
        /// Read a token from standard input, and store it
        #[arg(long, group = "source")]
        token_stdin: bool,
    },
    /// Send later commands to a stored server, or to the local one
    Use {
        /// The context's name, or `local`
        name: String,
    },
    /// Forget a stored server
    Remove {
        /// The context's name
        name: String,
    },
}

impl Args {
    pub(super) fn execute(self, globals: &Globals) -> Result<Code> {
        match self.action.or(self.name.map(|name| Action::Use { name })) {
            None => list(self.output)?,
            Some(Action::Add { name, access, token_stdin }) => add(globals, name, *access, token_stdin)?,
            Some(Action::Use { name }) => {
                Contexts::edit(|all| all.find(&name).map(|found| all.current = found.map(|_| name.clone())))?;
                say!("Commands now go to {name}.")?;
                let is_set = |variable: &&str| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
                if let Some(variable) = ["AX_SERVER", "AX_CONTEXT"].into_iter().find(is_set) {
                    note!("{variable} is set, and counts first.");
                }
            }
            Some(Action::Remove { name }) => {
                Contexts::edit(|all| {
                    all.find(&name)?.ok_or_else(|| usage("the local server cannot be removed"))?;
                    all.contexts.remove(&name);
                    all.current.take_if(|current| *current == name);
                    Ok(())
                })?;
                say!("context/{name} removed")?;
            }
        }
        Ok(exit::DONE)
    }
}

fn add(globals: &Globals, name: String, mut access: Access, token_stdin: bool) -> Result<()> {
    ax_core::id::check_label("the name", &name).map_err(usage)?;
    if [LOCAL, "add", "use", "remove", "help"].contains(&name.as_str()) {
        return Err(usage(format!("{name:?} has a meaning of its own; choose another name")));
    }
    let mut server = globals.server.clone().ok_or_else(|| usage("say where it is, with --server https://HOST:PORT"))?;
    if (access.ca_file.is_some() || access.cert_file.is_some()) && !matches!(server, Address::Tls(_)) {
        return Err(usage("certificates are for TLS: start --server with https://"));
    }
    let socket = if let Address::Unix(path) = &mut server { Some(path) } else { None };
    let files = [&mut access.token_file, &mut access.ca_file, &mut access.cert_file, &mut access.key_file];
    for path in files.into_iter().flatten().chain(socket) {
        *path = std::path::absolute(&path)?;
    }
    if token_stdin {
        let token = std::io::read_to_string(std::io::stdin())?.trim_start_matches('\u{feff}').trim().to_owned();
        ensure!(!token.is_empty(), "standard input held no token");
        access.token = Some(token);
    }
    let remote = Remote { server, atespace: globals.atespace.clone(), access };
    remote.check()?;
    let context = Context { server: remote.server.to_string(), atespace: remote.atespace, access: remote.access };
    Contexts::edit(|all| {
        all.contexts.insert(name.clone(), context);
        Ok(())
    })?;
    say!("context/{name} stored; switch to it with `ax ctx {name}`")
}

/// Prints the stored contexts without their tokens.
fn list(form: Option<Structured>) -> Result<()> {
    let all = Contexts::load()?;
    let stored = all.contexts.iter().map(|(name, Context { server, atespace, access })| {
        let proof = [("token", access.has_token()), ("certificate", access.cert_file.is_some())];
        let proof = proof.into_iter().find(|(_, is_set)| *is_set).map_or("", |(kind, _)| kind);
        [name.as_str(), server, atespace.as_ref().map_or("default", |atespace| atespace.as_str()), proof]
    });
    let (rows, current) = ([[LOCAL, "", "default", ""]].into_iter().chain(stored), all.in_use());
    if let Some(form) = form {
        let item = |[name, server, atespace, auth]: [&str; 4]| {
            let is_current = name == current;
            json!({"name": name, "current": is_current, "server": server, "atespace": atespace, "auth": auth})
        };
        return form.print(&json!({"items": Vec::from_iter(rows.map(item))}));
    }
    let rows = rows.map(|cells| row(&[&[if cells[0] == current { "*" } else { "" }][..], &cells].concat()));
    let headings = row(&["CURRENT", "NAME", "SERVER", "ATESPACE", "AUTH"]);
    output::stdout(Table::default().render(&Vec::from_iter([headings].into_iter().chain(rows))))
}
