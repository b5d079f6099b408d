//! The client of `ax.v1`. It finds the server, and finds it again when the connection breaks.

mod address;
mod attempts;
pub(crate) mod contexts;
mod document;
mod follow;
mod http;
pub(crate) mod local;
mod proxy;
mod remote;
mod results;
mod send;
mod stub;
pub(crate) mod systemd;
mod watch;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ax_config::home::Home;
use ax_core::id::Atespace;
use ax_core::manifest::{Body, Manifest, ModelSpec};
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_proto::v1::{Credentials, ExtendRequest, ListRequest, Ref, ResumeRequest, RewindRequest};
use tokio::sync::Mutex;
use tonic::{Code, Response, Status};

pub(crate) use self::address::Address;
pub(crate) use self::attempts::Attempts;
use self::contexts::Contexts;
pub(crate) use self::document::Document;
pub(crate) use self::follow::{Follower, StreamError, Update};
pub(crate) use self::http::Http;
pub(crate) use self::remote::{Access, Remote};
pub(crate) use self::send::send_all;
pub(crate) use self::stub::{Stub, Transport};
pub(crate) use self::watch::{Change, watch};
use crate::exit::usage;
use crate::status::{STOPPING, is_broken, is_stopping};
use crate::text;

/// How many requests a command on many runs keeps in flight.
pub(crate) const CONCURRENT_CALLS: usize = 64;
const MAX_OUTAGE: Duration = Duration::from_secs(60);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// How many times a remote server may close the connection before it has ever answered.
const MAX_FIRST_TRIES: u64 = 3;
/// A connection that lasts this long ends an outage.
const STABLE_AFTER: Duration = Duration::from_secs(5);

/// The flags that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Globals {
    /// https://HOST[:PORT], HOST:PORT, :PORT or unix:PATH [env: AX_SERVER] [default: the current context]
    #[arg(long, global = true, value_name = "ADDRESS")]
    pub(crate) server: Option<Address>,
    /// A server that `ax ctx add` stored, or `local` [env: AX_CONTEXT]
    #[arg(long, global = true, value_name = "NAME", conflicts_with = "server")]
    pub(crate) context: Option<String>,
    /// The local server's configuration [default: ./ax.yaml, if there is one]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// The atespace [default: the context's, or default]
    #[arg(short, long, global = true, value_name = "NAME", short_alias = 'n', alias = "namespace")]
    pub(crate) atespace: Option<Atespace>,
}

pub(crate) enum Server {
    Local(Home),
    Remote(Box<Remote>),
}

impl Globals {
    /// Returns the server to use. Flags take precedence over variables, and variables over the stored context.
    /// `--config` overrides the stored context too.
    pub(crate) fn server(&self) -> Result<Server> {
        let named = match (&self.server, &self.context, variable("AX_SERVER")) {
            (Some(address), ..) => Some(Remote::at(address.clone())),
            (None, Some(name), _) => Contexts::load()?.find(name)?,
            (None, None, Some(text)) => {
                Some(Remote::at(text.parse().map_err(|error| usage(format!("AX_SERVER: {error}")))?))
            }
            (None, None, None) if self.config.is_some() => None,
            (None, None, None) => Contexts::load().and_then(|contexts| contexts.find(&contexts.in_use()))?,
        };
        match named {
            None => Ok(Server::Local(self.home()?)),
            Some(Remote { server, .. }) if self.config.is_some() => Err(usage(format!(
                "--config is for the local server, but --server, --context or AX_SERVER names {server}: drop one of them"
            ))),
            Some(remote) => Ok(Server::Remote(Box::new(remote))),
        }
    }

    pub(crate) fn home(&self) -> Result<Home> {
        Ok(Home::open(self.config.as_deref())?)
    }

    /// Returns these flags as the user would type them, each after a space.
    fn repeated(&self) -> String {
        let flags = [
            ("--server", self.server.as_ref().map(ToString::to_string)),
            ("--context", self.context.clone()),
            ("--config", self.config.as_ref().map(|path| path.display().to_string())),
            ("-a", self.atespace.as_ref().map(ToString::to_string)),
        ];
        flags.into_iter().filter_map(|(flag, value)| Some(format!(" {flag} {}", text::word(&value?)))).collect()
    }
}

/// A client of one server. It connects on its first request, so a command can refuse its arguments without starting a
/// server.
pub(crate) struct Client {
    server: Server,
    atespace: Atespace,
    flags: String,
    private_paths: Vec<PathBuf>,
    /// More paths that uploads leave out just now.
    kept_out: RefCell<Vec<PathBuf>>,
    stub: Mutex<Option<Stub>>,
    /// Counts the connections that were given up, so that requests which fail together reconnect once.
    disconnects: Cell<u64>,
    /// Whether any request was answered, which shows that the server speaks `ax.v1`.
    answered: Cell<bool>,
    /// The environment variables that Models name as their keys, with their values.
    model_keys: RefCell<Vec<(String, String)>>,
}

impl Client {
    pub(crate) fn new(globals: &Globals) -> Result<Self> {
        let server = globals.server()?;
        let private_paths = match &server {
            Server::Local(home) => home.private_paths(&local::config(home)?),
            Server::Remote(_) => Vec::new(),
        };
        let of_context = if let Server::Remote(remote) = &server { remote.atespace.clone() } else { None };
        let atespace = globals.atespace.clone().or(of_context).unwrap_or_default();
        Ok(Self {
            server,
            atespace,
            flags: globals.repeated(),
            private_paths,
            kept_out: RefCell::default(),
            stub: None.into(),
            disconnects: 0.into(),
            answered: false.into(),
            model_keys: RefCell::default(),
        })
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self.server, Server::Local(_))
    }

    /// Returns the local server's folder, or `None` for a remote server.
    pub(crate) fn home(&self) -> Option<&Home> {
        if let Server::Local(home) = &self.server { Some(home) } else { None }
    }

    pub(crate) fn atespace(&self) -> String {
        self.atespace.to_string()
    }

    /// Has uploads leave out `paths`, until it is called again.
    pub(crate) fn keep_out(&self, paths: Vec<PathBuf>) {
        self.kept_out.replace(paths);
    }

    /// Returns the paths that must not be copied into a sandbox.
    pub(crate) fn private_paths(&self) -> Vec<PathBuf> {
        let own = match self.server {
            Server::Local(_) => self.private_paths.clone(),
            // The remote server may run on this machine, with its log where ./ax.yaml says. If AX_HOME cannot be
            // created, it holds nothing to keep private.
            Server::Remote(_) => Home::open(None)
                .map(|home| home.private_paths(&local::config(&home).unwrap_or_default()))
                .unwrap_or_default(),
        };
        [own, self.kept_out.borrow().clone()].concat()
    }

    /// Returns the keys to send with a request. Only the user's own local server gets any.
    pub(crate) fn credentials(&self) -> Option<Credentials> {
        match &self.server {
            Server::Local(home) => {
                let mut credentials = local::credentials(home);
                credentials.variables.extend(self.model_keys.borrow().clone());
                Some(credentials)
            }
            Server::Remote(_) => None,
        }
    }

    /// Adds to the credentials the environment variable that is named like the Model's secret key, if it is set.
    pub(crate) fn add_model_key(&self, model: &ModelSpec) {
        let variable =
            model.secret_key.as_ref().and_then(|secret| Some((secret.key.clone(), std::env::var(&secret.key).ok()?)));
        self.model_keys.borrow_mut().extend(variable);
    }

    /// Calls [`Self::add_model_key`] for every Model in the atespace.
    pub(crate) async fn add_model_keys(&self) -> Result<()> {
        if self.is_local() {
            let models = ListRequest { atespace: self.atespace(), kind: Kind::Model.to_string(), ..Default::default() };
            for document in self.list(models).await? {
                if let Manifest { body: Body::Model(model), .. } = document.manifest()? {
                    self.add_model_key(&model);
                }
            }
        }
        Ok(())
    }

    /// Returns a command line that reaches the same server and atespace as this one.
    pub(crate) fn hint(&self, words: &[&str]) -> String {
        format!("ax {}{}", text::command(words), self.flags)
    }

    /// Returns the connection, for a request that is not safe to repeat. Other requests use [`Self::call`].
    pub(crate) async fn stub(&self) -> Result<Stub> {
        let mut stub = self.stub.lock().await;
        if let Some(stub) = &*stub {
            return Ok(stub.clone());
        }
        let connected = match &self.server {
            Server::Local(home) => local::connect(home).await?,
            Server::Remote(address) => address.connect().await?,
        };
        Ok(stub.insert(connected).clone())
    }

    /// Sends a request that is safe to repeat, and retries it whenever the connection breaks.
    pub(crate) async fn call<T>(&self, send: impl AsyncFn(&mut Stub) -> Result<Response<T>, Status>) -> Result<T> {
        let mut reconnector = Reconnector::new(self);
        loop {
            match send(&mut reconnector.stub().await?).await {
                Ok(response) => {
                    self.answered.set(true);
                    return Ok(response.into_inner());
                }
                Err(status) => reconnector.recover(status).await?,
            }
        }
    }

    pub(crate) async fn get(&self, target: &Ref) -> Result<Document> {
        self.call(async |ax| ax.get(target.clone()).await).await?.try_into()
    }

    /// Returns the items of all pages of a list.
    pub(crate) async fn list(&self, mut request: ListRequest) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        request.page_size = 1000;
        loop {
            let page = self.call(async |ax| ax.list(request.clone()).await).await?;
            for item in page.items {
                documents.push(item.try_into()?);
            }
            if page.next_page_token.is_empty() {
                return Ok(documents);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub(crate) async fn cancel(&self, run: &Ref) -> Result<Document> {
        self.call(async |ax| ax.cancel(run.clone()).await).await?.try_into()
    }

    /// Rewinds a Sandbox, and returns the seq of the event that logs it.
    pub(crate) async fn rewind(&self, sandbox: &Ref, to: u64) -> Result<u64> {
        let request = RewindRequest { run: Some(sandbox.clone()), id: random_id(), to };
        Ok(self.call(async |ax| ax.sandboxes.rewind(request.clone()).await).await?.seq)
    }

    /// Makes a Sandbox end after `ttl` from now.
    pub(crate) async fn extend(&self, sandbox: &Ref, ttl: &Span) -> Result<Document> {
        let request = ExtendRequest { run: Some(sandbox.clone()), ttl: ttl.to_string() };
        self.call(async |ax| ax.sandboxes.extend(request.clone()).await).await?.try_into()
    }

    pub(crate) async fn resume(&self, run: &Ref) -> Result<Document> {
        self.resume_with(run, String::new()).await
    }

    pub(crate) async fn resume_with(&self, run: &Ref, budget_json: String) -> Result<Document> {
        let request = ResumeRequest { run: Some(run.clone()), credentials: self.credentials(), budget_json };
        self.call(async |ax| ax.resume(request.clone()).await).await?.try_into()
    }
}

/// Reconnects for one request or stream, and backs off during an outage.
pub(crate) struct Reconnector<'a> {
    client: &'a Client,
    /// The client's count of breaks when `stub` last answered.
    disconnects: u64,
    outage: Option<Outage>,
}

struct Outage {
    since: Instant,
    last_try: Instant,
    pause: Duration,
}

impl<'a> Reconnector<'a> {
    pub(crate) fn new(client: &'a Client) -> Self {
        Self { client, disconnects: 0, outage: None }
    }

    pub(crate) async fn stub(&mut self) -> Result<Stub> {
        loop {
            match self.client.stub().await {
                Ok(stub) => {
                    self.disconnects = self.client.disconnects.get();
                    return Ok(stub);
                }
                // If a remote server was never reached, its address is more likely wrong than the server restarting.
                Err(error) if self.client.is_local() || self.client.disconnects.get() == 0 => return Err(error),
                Err(error) => self.pause(error).await?,
            }
        }
    }

    /// Returns `Ok`, after a pause, if the request that failed with `status` should be retried on a new `stub`.
    pub(crate) async fn recover(&mut self, status: Status) -> Result<()> {
        if self.client.is_local() && is_stopping(&status) {
            bail!("{STOPPING}; unfinished runs go on when the next command starts it");
        }
        if !is_broken(&status) && status.code() != Code::Unavailable {
            return Err(status.into());
        }
        if is_broken(&status)
            && !self.client.is_local()
            && !self.client.answered.get()
            && self.disconnects >= MAX_FIRST_TRIES
        {
            bail!(
                "something listens at the server's address, but hangs up on gRPC; check the port, and whether it has TLS"
            );
        }
        let mut stub = self.client.stub.lock().await;
        if self.disconnects == self.client.disconnects.get() {
            self.client.disconnects.set(self.disconnects + 1);
            *stub = None;
        }
        drop(stub);
        self.outage.take_if(|outage| outage.last_try.elapsed() > STABLE_AFTER);
        self.pause(status.into()).await
    }

    async fn pause(&mut self, error: anyhow::Error) -> Result<()> {
        let now = Instant::now();
        let outage = self.outage.get_or_insert(Outage { since: now, last_try: now, pause: Duration::from_millis(20) });
        if outage.since.elapsed() > MAX_OUTAGE {
            return Err(error.context("gave up on the server after a minute"));
        }
        tokio::time::sleep(outage.pause).await;
        (outage.last_try, outage.pause) = (Instant::now(), MAX_PAUSE.min(outage.pause * 2));
        Ok(())
    }
}

/// Returns an environment variable. An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Converts a time limit for a request, in which zero would mean no limit.
pub(crate) fn milliseconds(limit: Duration) -> u64 {
    limit.as_millis().try_into().unwrap_or(u64::MAX).max(1)
}

pub(crate) fn random_id() -> String {
    uuid::Uuid::new_v4().to_string()
}
