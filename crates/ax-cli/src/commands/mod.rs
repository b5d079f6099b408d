//! The command line, and one module for each command.

mod apply;
mod approve;
mod backup;
mod build;
mod cancel;
mod completion;
mod cp;
mod create;
mod ctx;
mod daemon;
mod delete;
mod describe;
mod df;
mod diff;
mod doctor;
mod e2b;
mod events;
mod exec;
mod export;
mod extend;
mod fork;
mod gc;
mod get;
mod guard_rules;
mod import;
mod logs;
mod mcp;
mod migrate;
mod port_forward;
mod profile;
mod pull;
mod results;
mod resume;
mod rewind;
mod run;
mod save;
mod serve;
mod snapshot;
mod ssh;
mod suspend;
mod trace;
mod upload;
mod verify;
mod version;
mod wait;
mod watch;

use anyhow::Result;
use futures::{StreamExt, stream};

pub(crate) use self::run::defer_sandbox_flags;
use crate::backend::Backend;
use crate::client::{CONCURRENT_CALLS, Client, Document, Globals};
use crate::exit::{self, Code};
use crate::output::{Structured, say};
use crate::reference::Selection;

/// Runs AI agents in sandboxes, with a durable log that can be resumed and forked.
#[derive(clap::Parser)]
#[command(name = "ax", version, max_term_width = 120)]
#[command(after_help = "Exit codes: 0 done, 1 failed, 2 usage, 3 waiting for an approval.")]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command in a sandbox, as a Task
    Run(Box<run::Args>),
    /// Give an agent a turn in a conversation
    Exec(exec::Args),
    /// Create a Sandbox, which waits for commands
    #[command(subcommand)]
    Create(create::What),
    /// Build an image from a Dockerfile
    Build(build::Args),
    /// Write a built image as an OCI archive
    Save(save::Args),
    /// Create or update what manifests describe
    Apply(apply::Args),
    /// List runs, resources or workers
    Get(get::Args),
    /// Show runs or resources in detail
    Describe(describe::Args),
    /// Print a line for each change
    Watch(watch::Args),
    /// Wait until runs end
    Wait(wait::Args),
    /// Print a batch's scores and totals, or compare two batches
    Results(results::Args),
    /// Grade a batch again, and run no agent
    Verify(verify::Args),
    /// Print the output of a Task or a Sandbox, or a conversation's transcript
    Logs(logs::Args),
    /// Print a run's log of events
    Events(events::Args),
    /// Look at runs in a browser
    Trace(trace::Args),
    /// Stop runs, and keep their logs and files
    Cancel(cancel::Args),
    /// Stop Tasks or Sandboxes until they are resumed
    Suspend(suspend::Args),
    /// Let runs that wait go on
    Resume(resume::Args),
    /// Grant what a run asks for
    Approve(approve::Args),
    /// Refuse what a run asks for
    Deny(approve::DenyArgs),
    /// Remove runs or resources, with their logs and files
    Delete(delete::Args),
    /// Run a shell or a command in a run's sandbox, or on its past files
    Ssh(ssh::Args),
    /// Reach a run's port from this machine
    PortForward(port_forward::Args),
    /// Copy files out of a run, or into it
    Cp(cp::Args),
    /// Print what a run changed, as a patch
    Diff(diff::Args),
    /// Merge what a run changed into your folder
    Pull(pull::Args),
    /// How the Python SDK sends a folder
    #[command(hide = true)]
    Upload(upload::Args),
    /// How the Python SDK reports that it has read a run's ignore files
    #[command(hide = true)]
    GuardRules(guard_rules::Args),
    /// How the Python SDK learns what the sandbox flags stand for
    #[command(hide = true)]
    Profile(profile::Args),
    /// Branch a run at any event, with its files
    Fork(fork::Args),
    /// Keep a run's files and image under a name
    Snapshot(snapshot::Args),
    /// Put a Sandbox's earlier files back, and end its processes
    Rewind(rewind::Args),
    /// Set the time at which a Sandbox ends
    Extend(extend::Args),
    /// Write a run's log, or its agent's trajectory, to standard output
    Export(export::Args),
    /// Read an export, or a SQLite log of Google's AX
    Import(import::Args),
    /// Show what takes the disk, and what would free it
    Df(df::Args),
    /// Thin the history of runs, archive old ones, and free the files that nothing needs
    Gc(gc::Args),
    /// Copy a running server's runs, files and keys into a new folder
    Backup(backup::Args),
    /// Put a backup in place for the local server
    Restore(backup::RestoreArgs),
    /// Run the server in the foreground
    Serve(serve::Args),
    /// Give an MCP client, such as a coding assistant, sandboxes on standard input and output
    Mcp(mcp::Args),
    /// Run a program that was written for E2B, with its sandboxes on ax
    E2b(e2b::Args),
    /// Copy this machine's runs, files and keys into PostgreSQL and S3
    Migrate(migrate::Args),
    /// Look at the server, or stop it
    #[command(subcommand)]
    Daemon(daemon::Action),
    /// Store servers, and switch between them
    #[command(visible_alias = "context")]
    Ctx(ctx::Args),
    /// Check that this machine can run sandboxes
    Doctor(doctor::Args),
    /// Print the version
    Version(version::Args),
    /// Print a shell's completion script
    Completion(completion::Args),
}

impl Cli {
    pub(crate) fn execute(self, backend: &dyn Backend) -> Code {
        let failure =
            if matches!(self.command, Command::Run(_) | Command::Ssh(_) | Command::E2b(_) | Command::Verify(_)) {
                exit::AX_FAILED
            } else {
                exit::FAILED
            };
        self.dispatch(backend).unwrap_or_else(|error| exit::report(&error, failure))
    }

    fn dispatch(self, backend: &dyn Backend) -> Result<Code> {
        let globals = &self.globals;
        let client = || Client::new(globals);
        match self.command {
            Command::Run(args) => block_on(args.execute(&client()?)),
            Command::Exec(args) => block_on(args.execute(&client()?)),
            Command::Create(what) => block_on(what.execute(&client()?)),
            Command::Build(args) => block_on(args.execute(&client()?)),
            Command::Save(args) => block_on(args.execute(&client()?)),
            Command::Apply(args) => block_on(args.execute(&client()?, globals.atespace.as_ref())),
            Command::Get(args) => block_on(args.execute(&client()?)),
            Command::Describe(args) => block_on(args.execute(&client()?)),
            Command::Watch(args) => block_on(args.execute(&client()?)),
            Command::Wait(args) => block_on(args.execute(&client()?)),
            Command::Results(args) => block_on(args.execute(&client()?)),
            Command::Verify(args) => block_on(args.execute(&client()?)),
            Command::Logs(args) => block_on(args.execute(&client()?)),
            Command::Events(args) => block_on(args.execute(&client()?)),
            Command::Trace(args) => block_on(args.execute(&client()?)),
            Command::Cancel(args) => block_on(args.execute(&client()?)),
            Command::Suspend(args) => block_on(args.execute(&client()?)),
            Command::Resume(args) => block_on(args.execute(&client()?)),
            Command::Approve(args) => block_on(args.execute(&client()?)),
            Command::Deny(args) => block_on(args.execute(&client()?)),
            Command::Delete(args) => block_on(args.execute(&client()?, globals.atespace.as_ref())),
            Command::Ssh(args) => block_on(args.execute(&client()?)),
            Command::PortForward(args) => block_on(args.execute(&client()?)),
            Command::Df(args) => block_on(args.execute(&client()?)),
            Command::Backup(args) => block_on(args.execute(&client()?)),
            Command::Restore(args) => args.execute(globals),
            Command::Gc(args) => block_on(args.execute(&client()?)),
            Command::Cp(args) => block_on(args.execute(&client()?)),
            Command::Diff(args) => block_on(args.execute(&client()?)),
            Command::Pull(args) => block_on(args.execute(&client()?)),
            Command::Upload(args) => block_on(args.execute(&client()?)),
            Command::GuardRules(args) => block_on(args.execute(&client()?)),
            Command::Profile(args) => args.execute(),
            Command::Fork(args) => block_on(args.execute(&client()?)),
            Command::Snapshot(args) => block_on(args.execute(&client()?)),
            Command::Rewind(args) => block_on(args.execute(&client()?)),
            Command::Extend(args) => block_on(args.execute(&client()?)),
            Command::Export(args) => block_on(args.execute(&client()?)),
            Command::Import(args) => block_on(args.execute(&client()?)),
            Command::Serve(args) => args.execute(globals, backend),
            Command::Mcp(args) => block_on(args.execute(&client()?)),
            Command::E2b(args) => block_on(args.execute(&client()?)),
            Command::Migrate(args) => block_on(args.execute(globals, backend)),
            Command::Daemon(action) => block_on(action.execute(globals)),
            Command::Ctx(args) => args.execute(globals),
            Command::Doctor(args) => args.execute(globals, backend),
            Command::Version(args) => args.execute(),
            Command::Completion(args) => args.execute(),
        }
    }
}

/// Runs `work` on a single-threaded runtime. It does not wait for a read of standard input that is still blocked.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// Prints what was `done` to one run or resource or, in a `form` for programs, its document.
fn report(document: &Document, done: &str, form: Option<Structured>) -> Result<Code> {
    match form {
        Some(form) => form.print(&document.value()?)?,
        None => say!("{} {done}", document.title())?,
    }
    Ok(exit::DONE)
}

/// Calls `act` on everything selected, concurrently, and prints each result. A failure does not stop the others.
async fn act_on_each(
    client: &Client,
    selection: &Selection,
    act: impl AsyncFn(&Document) -> Result<String>,
) -> Result<Code> {
    act_on(selection.each(client).await?, act).await
}

async fn act_on(selected: Vec<Result<Document>>, act: impl AsyncFn(&Document) -> Result<String>) -> Result<Code> {
    if selected.is_empty() {
        crate::output::note!("Nothing matches.");
    }
    let act = async |document: Result<Document>| {
        let document = document?;
        anyhow::Ok(format!("{} {}", document.title(), act(&document).await?))
    };
    let mut results = std::pin::pin!(stream::iter(selected).map(act).buffered(CONCURRENT_CALLS));
    let mut code = exit::DONE;
    while let Some(result) = results.next().await {
        if let Err(error) = result.and_then(|line| say!("{line}")) {
            code = exit::report(&error, exit::FAILED);
        }
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_flags_clash() {
        super::Cli::command().debug_assert();
    }
}
