//! `ax e2b`: gives a program a loopback port and a key for E2B's protocol, and passes its requests on to the server.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ax_proto::v1::HelloRequest;
use ax_proto::{ATESPACE_HEADER, RELAYED_HEADER, RELAYED_WITH_KEY};
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{HeaderValue, StatusCode, Version};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use hyper_util::rt::TokioIo;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::trace::loopback;
use crate::client::{Client, Http};
use crate::exit::{self, Code};
use crate::output::{note, say};
use crate::text;

const KEY_HEADER: &str = "x-api-key";
const LONGEST_ERROR: usize = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = "Exits with the command's code, or with 125 if ax itself fails. Without a command, it prints \
                        the variables for a shell, and serves until it is interrupted.")]
pub(super) struct Args {
    /// The loopback address to serve on, such as :8080 [default: a free port]
    #[arg(long, value_name = "ADDRESS", value_parser = loopback)]
    addr: Option<SocketAddr>,
    /// The program, which runs on this machine and in no sandbox
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

struct Relay {
    http: Http,
    key: String,
    atespace: HeaderValue,
    /// Asks the command's own task, which has the `Client`, to find the server again or to start it.
    reconnects: mpsc::Sender<oneshot::Sender<Result<()>>>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let say_hello = async || client.call(async |ax| ax.hello(HelloRequest::default()).await).await.map(drop);
        say_hello().await?;
        let address = self.addr.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.with_context(|| format!("cannot listen on {address}; choose another port with --addr"))?;
        let (address, key) = (listener.local_addr()?, format!("e2b_{}", uuid::Uuid::new_v4().simple()));
        let variables = variables(address, &key);
        let (reconnects, mut wanted) = mpsc::channel(1);
        let relay = Arc::new(Relay { http: Http::new(client)?, key, atespace: client.atespace().parse()?, reconnects });

        let reconnecting = async {
            while let Some(reply) = wanted.recv().await {
                let _ = reply.send(say_hello().await);
            }
        };
        let working = async {
            relay.check().await?;
            if self.command.is_empty() {
                print_and_wait(&variables).await
            } else {
                run(&self.command, &variables).await
            }
        };
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        tokio::select! {
            code = working => code,
            served = axum::serve(listener, Router::new().fallback(pass_on).with_state(relay.clone())) => Ok(served.map(|()| exit::DONE)?),
            () = reconnecting => Ok(exit::DONE),
        }
    }
}

/// The domain and the debug switch are set too, so that nothing in the user's environment sends a call elsewhere.
fn variables(address: SocketAddr, key: &str) -> Vec<(&'static str, String)> {
    let mut variables = vec![
        ("E2B_API_KEY", key.into()),
        ("E2B_API_URL", format!("http://{address}")),
        ("E2B_SANDBOX_URL", format!("http://{address}")),
        ("E2B_DOMAIN", format!("localhost:{}", address.port())),
        ("E2B_DEBUG", String::new()),
    ];
    let given = |name: &str| [name.into(), name.to_uppercase()].iter().find_map(|name| std::env::var(name).ok());
    if ["http_proxy", "all_proxy"].into_iter().any(|name| given(name).is_some()) {
        let others = given("no_proxy").filter(|list| !list.is_empty()).map(|list| format!(",{list}"));
        let direct = format!("{},.localhost{}", address.ip(), others.clone().unwrap_or_default());
        variables.extend(
            ["no_proxy", "NO_PROXY"]
                .map(|name| (name, direct.clone()))
                .into_iter()
                .filter(|_| others.as_deref() != Some(",*")),
        );
    }
    variables
}

async fn print_and_wait(variables: &[(&str, String)]) -> Result<Code> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    for (name, value) in variables {
        say!("export {name}={}", text::word(value))?;
    }
    note!("Serving E2B's protocol until you interrupt this. Whoever has the key can use sandboxes as you.");
    tokio::select! {
        _ = interrupt.recv() => Ok(exit::DONE),
        _ = terminate.recv() => Ok(exit::DONE),
    }
}

/// The port stays open until the command has ended, since a program that is interrupted usually kills its sandboxes.
async fn run(command: &[OsString], variables: &[(&str, String)]) -> Result<Code> {
    // A terminal sends these to the command too.
    let _caught = (signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let mut child = match tokio::process::Command::new(&command[0]).args(&command[1..]).envs(variables.to_vec()).spawn()
    {
        Ok(child) => child,
        Err(error) => {
            let code = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            return Ok(exit::report(&anyhow::anyhow!("cannot run {:?}: {error}", command[0]), code));
        }
    };
    let pid = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    loop {
        let passed = tokio::select! {
            status = child.wait() => {
                let status = status?;
                return Ok(status.code().or(status.signal().map(exit::by_signal)).unwrap_or(exit::AX_FAILED));
            }
            _ = terminate.recv() => Signal::TERM,
            _ = hangup.recv() => Signal::HUP,
        };
        let _ = pid.map(|pid| kill_process(pid, passed));
    }
}

async fn pass_on(State(relay): State<Arc<Relay>>, request: Request) -> Response {
    relay.send(request).await.unwrap_or_else(|error| {
        let body = json!({"code": 503, "message": format!("ax's server gave no answer: {}", exit::explain(&error))});
        (StatusCode::SERVICE_UNAVAILABLE, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
    })
}

impl Relay {
    /// Makes sure that the server speaks the protocol. It then also keeps what is relayed away from its other parts.
    async fn check(&self) -> Result<()> {
        let probe = Request::get("http://localhost/snapshots?limit=1").header(KEY_HEADER, &self.key);
        let (response, body) = self.send(probe.body(Body::empty())?).await?.into_parts();
        let body: Value = serde_json::from_slice(&axum::body::to_bytes(body, LONGEST_ERROR).await?).unwrap_or_default();
        let why = body["message"].as_str().unwrap_or("the server does not speak E2B's protocol; upgrade it");
        ensure!(response.status == StatusCode::OK, "{why}");
        Ok(())
    }

    async fn send(&self, mut request: Request) -> Result<Response> {
        let client = hyper::upgrade::on(&mut request);
        let (mut parts, body) = request.into_parts();
        // The server takes a request without the key only if it has a sandbox's own token, or needs none.
        let given = parts.headers.get(KEY_HEADER).map_or(&[][..], HeaderValue::as_bytes);
        if blake3::hash(given) == blake3::hash(self.key.as_bytes()) {
            parts.headers.remove(KEY_HEADER);
            parts.headers.insert(RELAYED_HEADER, HeaderValue::from_static(RELAYED_WITH_KEY));
            parts.headers.insert(ATESPACE_HEADER, self.atespace.clone());
            if let Some(token) = self.http.authorization()? {
                parts.headers.insert("ax-authorization", token);
            }
        } else {
            parts.headers.insert(RELAYED_HEADER, HeaderValue::from_static("without-key"));
        }
        if let Some(authority) = parts.uri.authority() {
            parts.headers.insert(HOST, authority.as_str().parse()?);
        }
        (parts.uri, parts.version) =
            (parts.uri.path_and_query().cloned().map(Into::into).unwrap_or_default(), Version::HTTP_11);

        let connection = match self.http.connect().await {
            Ok(connection) => connection,
            Err(_) => {
                let (reply, reconnected) = oneshot::channel();
                let _ = self.reconnects.send(reply).await;
                reconnected.await??;
                self.http.connect().await?
            }
        };
        let mut response = connection.send(Request::from_parts(parts, body)).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = hyper::upgrade::on(&mut response);
            tokio::spawn(async move {
                let (client, server) = tokio::try_join!(client, server).ok()?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok()
            });
        }
        Ok(response.map(Body::new))
    }
}
