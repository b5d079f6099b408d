//! The connection to one MCP server and, where ax runs that, its sandbox.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ax_agents::mcp::{ConnectError, Connection, Endpoint, ListedTool, ToolOutput};
use ax_agents::redirects::{MAX_REDIRECTS, may_follow};
use ax_agents::secrets::Secrets;
use ax_config::{Access, Program, Sharing, Transport};
use ax_core::conversation::ServerCall;
use ax_host::{Handle, Host, Output, Process, Stdio};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::McpServers;
use super::sources::Source;
use crate::admission::Purpose;
use crate::capacity::Lent;
use crate::hosts::Plan;
use crate::network::Grant;
use crate::run::{Run, RunHost};

/// How much of the end of a program's standard error is quoted when it fails.
const QUOTED_BYTES: usize = 1000;
/// How much standard error is kept. It is far more than is quoted, so that secrets are masked before the text is cut.
const KEPT_BYTES: usize = 64 << 10;
/// A program's streams close just before its exit is known.
const EXIT_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Link {
    source: Source,
    secrets: Secrets,
    connection: Connection,
    child: Option<Child>,
    used: AtomicBool,
}

struct Child {
    host: Arc<RunHost>,
    sharing: Sharing,
    handle: Handle,
    errors: Arc<Mutex<Vec<u8>>>,
    /// Cancelled once standard error has been read to its end.
    is_read: CancellationToken,
    _reading: AbortOnDropHandle<()>,
}

impl Link {
    pub(super) async fn open(
        mcp: &McpServers,
        run: &Arc<Run>,
        source: &Source,
        secrets: Secrets,
    ) -> Result<Self, String> {
        let limit = source.server.start_timeout;
        let (connection, child) = match &source.server.transport {
            Transport::Http { endpoint, access } => {
                (within(limit, mcp.dial(run, source, endpoint, access, &secrets)).await?, None)
            }
            Transport::Stdio(program) => {
                let (connection, child) = Child::start(mcp, run, source, program, &secrets).await?;
                (connection, Some(child))
            }
        };
        Ok(Self { source: source.clone(), secrets, connection, child, used: false.into() })
    }

    pub(super) fn serves(&self, source: &Source, secrets: &Secrets) -> bool {
        (&self.source, &self.secrets) == (source, secrets) && !self.connection.is_closed()
    }

    pub(super) fn is_used(&self) -> bool {
        self.used.load(Ordering::Relaxed)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.source.server.timeout
    }

    /// Returns the server's host and its access to the workspace, or None if ax does not run the server.
    pub(crate) fn host(&self) -> Option<(&Host, Sharing)> {
        self.child.as_ref().map(|child| (&**child.host, child.sharing))
    }

    pub(super) async fn tools(&self) -> Result<Vec<ListedTool>, String> {
        self.explained(within(self.source.server.start_timeout, self.connection.tools())).await
    }

    /// Calls a tool, with no timeout. An error means that the call got no answer.
    pub(crate) async fn call(&self, call: &ServerCall) -> Result<ToolOutput, String> {
        self.used.store(true, Ordering::Relaxed);
        self.explained(self.connection.call(&call.tool.tool, call.arguments.clone())).await
    }

    async fn explained<T>(&self, request: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        match &self.child {
            Some(child) => child.watch(request, &self.secrets).await,
            None => request.await,
        }
    }

    pub(super) async fn close(&self) {
        if let Some(child) = &self.child {
            child.host.discard().await;
        }
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(format!("it did not answer within {limit:?}")))
}

impl McpServers {
    /// Follows redirects to other origins. Each is checked as the endpoint is, and only the endpoint's own host may be a
    /// private one.
    async fn dial(
        &self,
        run: &Run,
        source: &Source,
        url: &str,
        access: &Access,
        secrets: &Secrets,
    ) -> Result<Connection, String> {
        let named = Url::parse(url).map_err(|error| error.to_string())?;
        let (mut url, has_credentials) = (named.clone(), !source.headers.is_empty() || *access != Access::default());
        for _ in 0..=MAX_REDIRECTS {
            let is_named_host = url.host() == named.host();
            match self.connect(run, source, url.as_str(), is_named_host, access.clone(), secrets.clone()).await {
                Err(ConnectError { moved: Some(to), .. }) if may_follow(&url, &to, has_credentials) => url = to,
                other => return other.map_err(|unreached| unreached.why),
            }
        }
        Err(format!("it redirected more than {MAX_REDIRECTS} times"))
    }

    async fn connect(
        &self,
        run: &Run,
        source: &Source,
        url: &str,
        is_named_host: bool,
        mut access: Access,
        mut secrets: Secrets,
    ) -> Result<Connection, ConnectError> {
        let outside = self.networks.outside().await.map_err(|error| error.to_string())?;
        let addresses = outside.addresses(url, source.private && is_named_host).await.map_err(|why| match () {
            () if !is_named_host => format!("it redirects to another host, which cannot be used: {why}"),
            () if source.private || source.is_lent => why,
            () => format!("{why} (an ax.yaml reaches private addresses only if --config names it)"),
        })?;
        let is_confidential = url.starts_with("https:")
            || (!addresses.is_empty() && addresses.iter().all(|at: &SocketAddr| at.ip().is_loopback()));
        for (header, key) in source.headers.iter().filter_map(|header| Some((header, header.secret_key_ref.as_ref()?)))
        {
            if !is_confidential {
                return Err("a Secret is sent only over https, or to the host's loopback".to_owned().into());
            }
            let value = self.resources.secret(&run.name.atespace, key).await.map_err(|error| error.to_string())?;
            access.literal.push((header.name.clone(), format!("{}{}", header.prefix, value.expose())));
            secrets.0.insert(header.name.clone(), value);
        }
        Connection::over_http(Endpoint { url, access: &access, addresses: &addresses }, secrets).await
    }
}

impl Child {
    async fn start(
        mcp: &McpServers,
        run: &Arc<Run>,
        source: &Source,
        program: &Program,
        secrets: &Secrets,
    ) -> Result<(Connection, Self), String> {
        let mut plan = Plan::of(&run.name, &*run.lock().await.map_err(|error| error.to_string())?);
        let grant = Grant::of_server(&program.profile, source.private);
        plan = plan.beside(program.profile.clone(), grant, program.workspace != Sharing::None);
        if !source.is_lent {
            // A server from ax.yaml has its own image, so the conversation's pinned digest does not apply.
            (plan.host.image_digest, plan.host.is_owners_image) = (None, source.private);
        }
        let host = mcp.hosts.start_beside(run, plan, Purpose::Work).await.map_err(|error| error.to_string())?;
        // The server works only during a tool call, for which the conversation's own host holds a slot.
        host.lend(Lent::CpuAndSlot);
        let mut command = host.command(program.argv.clone(), Stdio::Pipes { stdin: true, merge_stderr: false });
        command.env.extend(secrets.0.iter().map(|(name, value)| (name.clone(), value.expose().into())));
        let connect = async {
            let spawned = host.spawn(command).await;
            let hint = "its sandbox has only /usr or its image, and what its mounts and workspace name";
            let Process { stdin, mut output, handle } = spawned.map_err(|error| format!("{error} ({hint})"))?;
            let (Some(stdin), Some(stdout)) = (stdin, output.take_stdout()) else {
                return Err("it was started without its streams".into());
            };
            let errors = Arc::<Mutex<Vec<u8>>>::default();
            let is_read = CancellationToken::new();
            let reading = tokio::spawn(keep_end(output.until_closed(), errors.clone(), is_read.clone().drop_guard()));
            let reading = AbortOnDropHandle::new(reading);
            let child =
                Self { host: host.clone(), sharing: program.workspace, handle, errors, is_read, _reading: reading };
            let opening = within(source.server.start_timeout, Connection::over_stdio(stdout, stdin, secrets.clone()));
            Ok((child.watch(opening, secrets).await?, child))
        };
        let connected = connect.await;
        if connected.is_err() {
            host.discard().await;
        }
        connected
    }

    /// Awaits `request`, or fails when the program exits. A failure quotes the end of the program's standard error.
    async fn watch<T>(&self, request: impl Future<Output = Result<T, String>>, secrets: &Secrets) -> Result<T, String> {
        let exited = async {
            drop(self.handle.wait().await);
            tokio::time::sleep(EXIT_DELAY).await;
        };
        let why = tokio::select! {
            result = request => match result {
                Ok(value) => return Ok(value),
                Err(why) => why,
            },
            () = exited => "its sandbox ended".into(),
        };
        let why = match timeout(EXIT_DELAY, self.handle.wait()).await {
            Ok(_) if self.host.oom_killed().await => "it ran out of memory".into(),
            Ok(Ok(code)) => format!("it exited with code {code}"),
            _ => why,
        };
        let _ = timeout(EXIT_DELAY, self.is_read.cancelled()).await;
        let errors = secrets.redact(&String::from_utf8_lossy(&self.errors.lock()));
        Err(match errors[errors.ceil_char_boundary(errors.len().saturating_sub(QUOTED_BYTES))..].trim() {
            "" => why,
            end => format!("{why}, after it wrote: {end}"),
        })
    }
}

async fn keep_end(mut stream: Output, kept: Arc<Mutex<Vec<u8>>>, _at_end: DropGuard) {
    while let Ok(Some((_, bytes))) = stream.next().await {
        let mut kept = kept.lock();
        kept.extend(bytes);
        let excess = kept.len().saturating_sub(KEPT_BYTES);
        kept.drain(..excess);
    }
}
