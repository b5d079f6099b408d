//! `ax port-forward`: a port on this machine's loopback that leads to a sandbox's.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ax_proto::v1::ForwardRequest;
use ax_proto::v1::forward_request::{Open, Request};
use ax_web::loopback;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::ReaderStream;

use crate::client::Client;
use crate::exit::{self, Code, usage};
use crate::output::{note, say};
use crate::reference::Reference;
use crate::text;

#[derive(clap::Args)]
#[command(after_help = "Runs until Ctrl-C. A connection wakes the run. Only you and root can connect.")]
pub(super) struct Args {
    /// task/NAME, sandbox/NAME, conversation/ID or a bare name
    #[arg(value_name = "REF")]
    task: String,
    /// PORT is a listener's name or port or, for a Sandbox, a conversation or with `debug: true`, any port. LOCAL is the same
    /// number by default, and a free one if it is empty [default: the first listener, on a free port]
    #[arg(value_name = "[LOCAL:]PORT")]
    ports: Vec<String>,
    /// Let every user of this machine connect
    #[arg(long)]
    any_user: bool,
}

impl Args {
    pub(super) async fn execute(mut self, client: &Client) -> Result<Code> {
        let task = Reference::parse(&self.task)?.get_run(client).await?;
        if self.ports.is_empty() {
            self.ports.push(String::new());
        }
        let mut serving = Vec::new();
        for word in &self.ports {
            let (local, port) = match word.split_once(':') {
                Some(("", port)) => (0, port),
                Some((local, port)) => (local.parse().map_err(|_| usage(format!("{local:?} is not a port")))?, port),
                None => (word.parse().unwrap_or(0), word.as_str()),
            };
            let open = Open { run: Some(task.pinned()), port: port.into(), dry_run: false };
            check(client, &open).await?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
            let listener =
                listener.with_context(|| format!("cannot listen on port {local}; :{port} takes a free one"))?;
            say!("http://{} -> {} {}", listener.local_addr()?, task.reference(), text::line(port))?;
            serving.push(serve(client, listener, open, self.any_user));
        }
        futures::future::try_join_all(serving).await.map(|_| exit::DONE)
    }
}

fn first(open: Open) -> impl futures::Stream<Item = ForwardRequest> {
    stream::iter([ForwardRequest { request: Some(Request::Open(open)) }])
}

/// Checks that the port may be forwarded. This also reconnects after a restart of the server, which the relay cannot do
/// once it has read from its client.
async fn check(client: &Client, open: &Open) -> Result<()> {
    let trial = || first(Open { dry_run: true, ..open.clone() });
    client.call(async |ax| ax.forward(trial()).await?.into_inner().message().await.map(tonic::Response::new)).await?;
    Ok(())
}

async fn serve(client: &Client, listener: TcpListener, open: Open, any_user: bool) -> Result<()> {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (connection, peer) = accepted?;
                let is_own = || loopback::is_own_user(connection.local_addr()?, peer);
                if any_user || is_own().context("cannot tell who connects; --any-user admits everybody")? {
                    connections.push(relay(client, connection, &open));
                } else {
                    note!("Refused a connection that is not yours. --any-user admits every user of this machine.");
                }
            }
            Some(ended) = connections.next() => match ended {
                // I/O errors are not reported, because browsers close connections at any time.
                Err(error) if !error.is::<std::io::Error>() => note!("{}", exit::explain(&error)),
                _ => {}
            },
        }
    }
}

async fn relay(client: &Client, connection: TcpStream, open: &Open) -> Result<()> {
    check(client, open).await?;
    connection.set_nodelay(true)?;
    let (from_client, mut to_client) = connection.into_split();
    let data = tokio_stream::StreamExt::map_while(ReaderStream::with_capacity(from_client, 64 << 10), Result::ok);
    let requests =
        first(open.clone()).chain(data.map(|data| ForwardRequest { request: Some(Request::Data(data.into())) }));
    let mut pieces = client.stub().await?.forward(requests).await?.into_inner();
    while let Some(piece) = pieces.message().await? {
        if piece.data.is_empty() { to_client.shutdown().await? } else { to_client.write_all(&piece.data).await? }
    }
    Ok(())
}
