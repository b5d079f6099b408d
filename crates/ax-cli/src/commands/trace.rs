//! `ax trace`: serves the pages on a loopback port, to whoever has its key, and passes their calls on as its own.

use std::io::{IsTerminal, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use ax_proto::v1::{Credentials, HelloRequest, Ref};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use futures::StreamExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use crate::client::{CONCURRENT_CALLS, Client, Transport};
use crate::exit::{self, Code};
use crate::output::{note, say};
use crate::reference::{One, Reference};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

#[derive(clap::Args)]
#[command(
    after_help = "Prints a link, and serves the pages until it is interrupted. Whoever has the link acts as you."
)]
pub(super) struct Args {
    /// The run to show, such as conversation/ID [default: all runs]
    #[arg(value_name = "REF")]
    run: Vec<String>,
    /// The same as the REF conversation/ID
    #[arg(long, value_name = "ID", conflicts_with = "run")]
    conversation: Option<String>,
    /// The loopback address to serve on, such as :8080 [default: a free port]
    #[arg(long, value_name = "ADDRESS", value_parser = loopback)]
    addr: Option<SocketAddr>,
    /// Only print the link, and start no browser
    #[arg(long)]
    no_open: bool,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let run = match &self.conversation {
            Some(id) => Some(Reference::conversation(id)),
            None if self.run.is_empty() => None,
            None => Some(One::parse_words(&self.run)?),
        };
        let view = match run {
            Some(run) => {
                let Ref { atespace, kind, name, .. } = run.get_run(client).await?.pinned();
                format!("run/{atespace}/{kind}/{}?", utf8_percent_encode(&name, ESCAPED))
            }
            None if client.atespace() == "default" => "?".into(),
            None => format!("?atespace={}&", client.atespace()),
        };
        client.call(async |ax| ax.hello(HelloRequest::default()).await).await?;
        let address = self.addr.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}; choose another port with --addr"))?;
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);

        let key = uuid::Uuid::new_v4().simple().to_string();
        // The key follows the `#`, because a browser never sends that part to a server.
        let link = format!("http://{}/#/{view}key={key}", listener.local_addr()?);
        say!("{link}")?;
        note!("Serving the pages until you interrupt this. Whoever has the link acts as you.");
        let _redirect = if self.no_open { None } else { open_browser(&link) };

        let (wanted, wants) = mpsc::channel(CONCURRENT_CALLS);
        let routes =
            ax_web::routes(Relay { authorization: format!("Bearer {key}"), wanted }, ax_web::Hosts::Unforgeable);
        let connecting = ReceiverStream::new(wants).for_each_concurrent(CONCURRENT_CALLS, async |reply: Reply| {
            let connected = client.stub_if_running().await.map(|stub| (stub.transport, client.credentials()));
            let _ = reply.send(connected.map_err(|error| Status::unavailable(exit::explain(&error))));
        });
        tokio::select! {
            served = axum::serve(listener, routes) => served?,
            () = connecting => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(exit::DONE)
    }
}

pub(super) fn loopback(text: &str) -> Result<SocketAddr> {
    let address = match text.strip_prefix("localhost").unwrap_or(text) {
        port if port.starts_with(':') => format!("127.0.0.1{port}"),
        _ => text.into(),
    };
    match address.parse::<SocketAddr>() {
        Ok(address) if address.ip().is_loopback() => Ok(address),
        _ => bail!("use :PORT or a loopback address; from another machine, use a tunnel or the port of `ax serve`"),
    }
}

/// Opens the link in a browser. Every user can read a command line, so the browser gets a private file that redirects
/// to the link.
fn open_browser(link: &str) -> Option<NamedTempFile> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let program = match std::env::var("BROWSER") {
        Ok(program) if !program.is_empty() => program,
        _ if !std::io::stdout().is_terminal() => return None,
        _ if cfg!(target_os = "macos") => "open".into(),
        _ if is_set("DISPLAY") || is_set("WAYLAND_DISPLAY") => "xdg-open".into(),
        _ => return None,
    };
    let open = || {
        let mut file = tempfile::Builder::new().prefix("ax-trace-").suffix(".html").tempfile()?;
        let link = link.replace('&', "&amp;");
        write!(file, r#"<!doctype html><title>ax</title><meta http-equiv="refresh" content="0;url={link}">"#)?;
        let mut browser = tokio::process::Command::new(&program);
        browser.arg(file.path()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // The browser gets its own process group, so that it outlives the Ctrl-C that ends this command.
        browser.process_group(0).spawn().map(|_| file)
    };
    open().inspect_err(|error| note!("Cannot start {program}: {error}. Open the link yourself.")).ok()
}

type Reply = oneshot::Sender<Result<(Transport, Option<Credentials>), Status>>;

/// Asks the command's own task for the connection, since a `Client` stays on that task.
#[derive(Clone)]
struct Relay {
    authorization: String,
    wanted: mpsc::Sender<Reply>,
}

impl ax_web::Backend for Relay {
    type Body = tonic::service::interceptor::ResponseBody<tonic::body::Body>;
    type Service = Transport;

    async fn connect(&self, request: &Parts) -> Result<(Transport, Option<Credentials>), Status> {
        let given = request.headers.get(AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        // Hashes are compared in constant time.
        if blake3::hash(given) != blake3::hash(self.authorization.as_bytes()) {
            return Err(Status::unauthenticated("open the link that `ax trace` printed, which has the key"));
        }
        let (reply, answer) = oneshot::channel();
        let _ = self.wanted.send(reply).await;
        answer.await.map_err(|_| Status::unavailable("`ax trace` is stopping"))?
    }
}
