//! `ax daemon`. `status` and `stop` work on a server of any version, and start none.

mod service;
mod unit;

use anyhow::Result;
use ax_proto::v1::{HelloRequest, HelloResponse, StopRequest};
use serde_json::json;

use crate::client::{Client, Globals, Server, local};
use crate::exit::{self, Code};
use crate::output::{self, Structured, say};
use crate::view::table::{Table, row};

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Start the local server if none runs, and show its status
    Start {
        /// The form of the output [default: text]
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Structured>,
    },
    /// Show the server's pid and version; exits 1 if none runs
    Status {
        /// The form of the output [default: text]
        #[arg(short, long, value_name = "FORMAT")]
        output: Option<Structured>,
    },
    /// Stop the server; unfinished runs go on when it next starts
    Stop,
    /// Run the local server as a systemd user service, which starts at boot and has a cgroup of its own
    Install(service::Install),
    /// Stop and remove that service; commands then start the server on demand again
    Uninstall,
}

impl Action {
    pub(super) async fn execute(self, globals: &Globals) -> Result<Code> {
        let server = globals.server()?;
        match self {
            Self::Start { output } => {
                Client::new(globals)?.stub().await?;
                status(&server, output).await
            }
            Self::Status { output } => status(&server, output).await,
            Self::Stop => stop(&server).await.map(|()| exit::DONE),
            Self::Install(install) => install.execute(&server).await,
            Self::Uninstall => service::uninstall(&server).await,
        }
    }
}

async fn status(server: &Server, form: Option<Structured>) -> Result<Code> {
    let (hello, socket) = match server {
        Server::Local(home) => {
            let hello = local::say_hello(home, Some(local::credentials(home))).await?.map(|server| server.hello);
            (hello, Some(home.socket().display().to_string()))
        }
        Server::Remote(address) => {
            (Some(address.connect().await?.hello(HelloRequest::default()).await?.into_inner()), None)
        }
    };
    let Some(HelloResponse { version, pid, on_demand, active_runs, address }) = hello else {
        form.map_or_else(|| say!("No server is running."), |form| form.print(&json!({"running": false})))?;
        if let Server::Local(home) = server {
            local::note_other_servers(home);
        }
        return Ok(exit::FAILED);
    };
    let mut fields = vec![("Running", "running", json!(true)), ("Version", "version", json!(version))];
    // A server sends these fields only to its owner.
    if pid != 0 {
        fields.extend([
            ("PID", "pid", json!(pid)),
            ("On Demand", "onDemand", json!(on_demand)),
            ("Active Runs", "activeRuns", json!(active_runs)),
        ]);
    }
    fields.extend(socket.map(|socket| ("Socket", "socket", json!(socket))));
    fields.extend((!address.is_empty()).then(|| ("Address", "address", json!(address))));
    match form {
        Some(form) => {
            form.print(&serde_json::Value::from_iter(fields.into_iter().map(|(_, key, value)| (key, value))))?
        }
        None => {
            let rows = fields.iter().map(|(label, _, value)| {
                row(&[&format!("{label}:"), &value.as_str().map_or_else(|| value.to_string(), Into::into)])
            });
            output::stdout(Table::default().render(&rows.collect::<Vec<_>>()))?;
        }
    }
    Ok(exit::DONE)
}

async fn stop(server: &Server) -> Result<()> {
    match server {
        Server::Local(home) => match local::say_hello(home, None).await? {
            Some(server) => server.stop(home).await.and_then(|()| say!("The server has stopped.")),
            None => say!("No server is running.").inspect(|()| local::note_other_servers(home)),
        },
        Server::Remote(address) => {
            address.connect().await?.stop(StopRequest {}).await?;
            say!("The server is stopping.")
        }
    }
}
