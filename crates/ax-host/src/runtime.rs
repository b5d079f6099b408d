//! Chooses a sandbox's runtime. A profile gives only a name: which program that stands for is up to the operator.

use std::collections::BTreeSet;
use std::path::PathBuf;

use ax_config::home::Home;
use ax_config::{Config, NATIVE, RuntimeKind};
use ax_core::id::Atespace;
use ax_sandbox::{Check, Runtime};

/// Returns the OCI runtime, or None for the native sandbox. `asked` is empty if the profile names no runtime.
pub(crate) fn choose(
    config: &Config,
    is_confirmed: bool,
    atespace: &Atespace,
    asked: &str,
) -> Result<Option<Runtime>, String> {
    let name = config.sandbox.runtime_for(atespace, asked)?;
    (name != NATIVE).then(|| named(config, is_confirmed, name)).transpose()
}

/// Like [`choose`], for a run that names no runtime, in an atespace that requires none.
pub(crate) fn by_default(config: &Config, is_confirmed: bool) -> Result<Option<Runtime>, String> {
    let name = config.sandbox.default_runtime.as_deref().filter(|name| *name != NATIVE);
    name.map(|name| named(config, is_confirmed, name)).transpose()
}

/// Starts a sandbox under each OCI runtime that `config` names.
pub fn diagnose_runtimes(home: &Home, config: &Config) -> Vec<Check> {
    let sandbox = &config.sandbox;
    let names: BTreeSet<_> = sandbox
        .default_runtime
        .iter()
        .chain(sandbox.required_runtimes.values())
        .chain(sandbox.runtimes.keys())
        .collect();
    let check = |name: &String| {
        let tried = named(config, home.confirmed, name).and_then(|runtime| {
            let works = format!("a sandbox starts under {}", runtime.program.display());
            ax_sandbox::try_runtime(&home.folder, runtime).map(|()| works).map_err(|error| error.to_string())
        });
        Check {
            name: format!("runtime {name}"),
            ok: tried.is_ok(),
            limited: false,
            detail: tried.unwrap_or_else(|why| why),
        }
    };
    names.into_iter().filter(|name| *name != NATIVE).map(check).collect()
}

fn named(config: &Config, is_confirmed: bool, name: &str) -> Result<Runtime, String> {
    if !config.sandbox.runtimes.is_empty() && !is_confirmed {
        let fix = "run `ax daemon stop`, and name the file with --config";
        return Err(format!("sandbox.runtimes is set in an ax.yaml that was only found, not named; {fix}"));
    }
    let runtime = config.sandbox.runtime(name).ok_or_else(|| {
        format!(
            "there is no runtime {name:?}; use {}, or add it to sandbox.runtimes in ax.yaml",
            config.sandbox.names()
        )
    })?;
    let program = find(&runtime.program).ok_or_else(|| {
        format!("the runtime {name:?} needs {:?}, which the server does not have; install it", runtime.program)
    })?;
    Ok(Runtime { program, args: runtime.args, is_gvisor: runtime.kind == RuntimeKind::Gvisor })
}

fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/local/bin", "/usr/bin", "/usr/sbin"].map(PathBuf::from));
    folders.map(|folder| folder.join(program)).find(|path| path.is_absolute() && path.is_file())
}
