//! The model proxy. A sandbox calls it as it would the provider, and it adds the key and reads the usage.

mod call;
mod endpoint;
mod reader;
mod upstream;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ax_core::bill::Bill;
use ax_core::egress::{Attempt, Decision, Verdict};
use ax_core::endpoint::Access;
use ax_core::model::{ModelName, Provider, Usage};
use ax_core::replay::{self, ModelAnswer};
use bytes::Bytes;
use futures::future::BoxFuture;
use http::header::{CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Request, Response, StatusCode, Uri};

use hyper::body::Incoming;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::call::{CallState, Outgoing};
use self::upstream::Upstream;
use crate::body::{self, BodyBuffer, FallibleBody, Read};
use crate::encoding::Decoder;

use crate::hooks::{BufferedResponse, EgressHooks};
use crate::host_network::HostNetwork;

/// The path of the base URL, on the proxy's port.
const BASE_PATH: &str = "/model";
const PLACEHOLDER_KEY: &str = "ax-placeholder-key";
/// The limit on concurrent calls, including those whose client has hung up. Further calls wait.
const MAX_CALLS: usize = 256;
/// How long open calls get to report their usage after their sandbox has ended.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// How long a stream is still read after its client has gone, so that one which was nearly done reports its exact
/// usage.
const AFTER_HANG_UP: Duration = Duration::from_millis(500);

/// The model that a sandbox was given.
pub struct ModelAccess {
    pub model: ModelName,
    /// The provider's base URL. The server's owner chose it, so it may lead to a private address.
    pub base_url: String,
    pub access: Access,
    /// Whether calls to the provider's other models are forbidden.
    pub pinned: bool,
    /// A call to one of these models is sent to `model` instead.
    pub replaces: Vec<String>,
}

/// A model request that has passed the proxy's own checks.
pub struct ModelCall {
    pub request: replay::Request,
    pub body: Bytes,
    /// Other models that the request names in its tools or as fallbacks.
    pub other_models: Vec<String>,
    /// The most tokens that the request can use.
    pub worst: Usage,
}

/// What the model proxy asks of its run, which owns the log, the budget and the recording.
#[async_trait]
pub trait ModelHooks: Send + Sync {
    /// Decides whether to send `call`. Nothing is sent before this returns. The future is never dropped, so it should
    /// stop waiting once `gone` is cancelled.
    async fn admit(&self, call: ModelCall, gone: &CancellationToken) -> Result<ModelDecision, Rejection>;

    /// The provider has refused or failed a call, after `earlier` such refusals. Returns how long to wait before
    /// the call is sent again, or None to pass the refusal on to the client.
    async fn throttle(&self, refusal: &BufferedResponse, earlier: u32) -> Option<Duration>;

    /// The provider has answered a call, and not with such a refusal.
    async fn passed(&self);

    /// The provider could not be reached, or its answer broke off.
    async fn failed(&self);
}

pub enum ModelDecision {
    /// Send the call. The recorder is called exactly once, however the call ends.
    Send(UsageRecorder),
    Answer(BufferedResponse),
}

pub type UsageRecorder = Box<dyn FnOnce(ModelAnswer, Bill) -> BoxFuture<'static, Result<(), String>> + Send>;

/// An error of ax's own, which the client gets in the provider's error format.
#[derive(Debug)]
pub struct Rejection {
    status: StatusCode,
    message: String,
}

impl Rejection {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }
}

type CallResult = Result<Response<FallibleBody>, Rejection>;

pub struct ModelProxy {
    /// The proxy's address, as the sandbox sees it.
    address: SocketAddr,
    model: ModelName,
    pinned: bool,
    replaces: Vec<String>,
    upstream: Upstream,
    hooks: Arc<dyn ModelHooks>,
    call_slots: Semaphore,
    calls: TaskTracker,
    shutdown: CancellationToken,
}

impl ModelProxy {
    pub fn new(
        network: Arc<HostNetwork>,
        address: SocketAddr,
        access: ModelAccess,
        hooks: Arc<dyn ModelHooks>,
    ) -> io::Result<Self> {
        let ModelAccess { model, base_url, access, pinned, replaces } = access;
        let upstream = Upstream::new(network, model.provider, &base_url, &access)?;
        let (calls, shutdown) = Default::default();
        Ok(Self {
            address,
            model,
            pinned,
            replaces,
            upstream,
            hooks,
            call_slots: Semaphore::new(MAX_CALLS),
            calls,
            shutdown,
        })
    }

    /// Returns the environment variables that point the provider's SDKs at this proxy.
    pub fn variables(&self) -> Vec<(String, String)> {
        let (provider, name) = (self.model.provider, self.model.name.clone());
        // Only one variable is set, because Gemini's clients warn if both of theirs are.
        let key = provider.key_variables().last().copied().unwrap_or_default();
        let base_url = format!("http://{}{BASE_PATH}", self.address);
        // LiteLLM has a variable of its own for Gemini, which includes the version.
        let litellm = (provider == Provider::Google).then(|| ("GEMINI_API_BASE".into(), format!("{base_url}/v1beta")));
        let variables = [
            (provider.base_url_variable().into(), base_url),
            (key.into(), PLACEHOLDER_KEY.into()),
            (key.replace("API_KEY", "MODEL"), name.clone()),
            ("AX_MODEL".into(), name),
        ];
        variables.into_iter().chain(litellm).collect()
    }

    /// Ends the open calls after a short wait, and returns once the usage of each has been recorded.
    pub async fn close(&self) {
        self.calls.close();
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, self.calls.wait()).await;
        self.shutdown.cancel();
        self.calls.wait().await;
    }

    /// Returns whether a request to the proxy's port is meant for the model.
    pub(crate) fn takes(&self, uri: &Uri) -> bool {
        let below = uri.path().strip_prefix(BASE_PATH).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        below && uri.authority().is_none_or(|authority| *authority == *self.address.to_string())
    }

    pub(crate) async fn serve(
        self: &Arc<Self>,
        request: Request<Incoming>,
        hooks: &dyn EgressHooks,
        buffer_space: &Arc<Semaphore>,
    ) -> Response<FallibleBody> {
        let (method, path) = (request.method().to_string(), request.uri().path()[BASE_PATH.len()..].to_owned());
        // Clients probe the base URL, and try a WebSocket before they fall back to HTTP. Those refusals are expected,
        // so they are not logged.
        let is_probe = request.method() == http::Method::HEAD || request.headers().contains_key(UPGRADE);
        let rejection = match self.answer(buffer_space, request, &path).await {
            Ok(response) => return response,
            Err(rejection) => rejection,
        };
        if !is_probe {
            let verdict = if rejection.status.is_server_error() { Verdict::Failed } else { Verdict::Denied };
            let attempt = Attempt { request: Some((method, path)), ..self.upstream.origin.target.clone().into() };
            // The client is refused even if the refusal cannot be recorded.
            let _ = hooks.record(Decision::new(verdict, &attempt, &rejection.message)).await;
        }
        let headers = [(CONTENT_TYPE, HeaderValue::from_static("application/json"))].into_iter().collect();
        let body = endpoint::error_body(self.model.provider, &rejection).to_string().into();
        whole(BufferedResponse { status: rejection.status, headers, body })
    }

    async fn answer(
        self: &Arc<Self>,
        buffer_space: &Arc<Semaphore>,
        request: Request<Incoming>,
        path: &str,
    ) -> CallResult {
        let (mut parts, body) = request.into_parts();
        if parts.headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            return Err(Rejection::new(StatusCode::UPGRADE_REQUIRED, "ax cannot meter a WebSocket; use HTTP"));
        }
        let unreadable =
            |cause| Rejection::new(StatusCode::BAD_REQUEST, format!("the request cannot be read: {cause}"));
        let read =
            body::read(body, BodyBuffer::new(buffer_space)).await.map_err(io::Error::other).map_err(unreadable)?;
        let Read::Whole(body) = read else {
            let limit = "a request to a model may have 16 MiB, and all that are under way together 64 MiB";
            return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, limit));
        };
        let body = Decoder::take(&mut parts.headers).and_then(|mut decoder| decoder.push(body)).map_err(unreadable)?;
        let mut inspected = endpoint::inspect(self.model.provider, &parts.method, path, &body)?;
        let (mut path, mut body) = (path.to_owned(), body);
        if self.replaces.contains(&inspected.model) {
            (path, body) = endpoint::rename(&path, &body, &inspected.model, &self.model.name).map_err(unreadable)?;
            inspected = endpoint::inspect(self.model.provider, &parts.method, &path, &body)?;
        }
        let path = path.as_str();
        let model = &inspected.model;
        let other =
            inspected.other_models.iter().chain([model]).find(|name| !name.is_empty() && **name != self.model.name);
        let other = other.map(|name| format!("{name:?}"));
        let other = other.or_else(|| inspected.has_unnamed_fallback.then(|| "the provider's fallback".into()));
        if let Some(other) = other.filter(|_| self.pinned) {
            let message = format!("the Model is pinned to {:?}, so {other} cannot be called", self.model.name);
            return Err(Rejection::new(StatusCode::FORBIDDEN, message));
        }
        // Gemini also takes a key in the query, where the client's placeholder would conflict with the real key.
        let pairs = parts.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.starts_with("key="));
        let query = pairs.collect::<Vec<_>>().join("&");
        let request = replay::Request::to_model(parts.method.as_str(), path, &query, model, &body);
        let outgoing = Outgoing {
            target: if query.is_empty() { path.into() } else { format!("{path}?{query}") },
            parts,
            is_free: model.is_empty(),
            hides_usage: inspected.asking_for_usage.is_some(),
            body: inspected.asking_for_usage.map_or_else(|| body.clone(), Into::into),
        };
        let (gone, (client, answered)) = (self.shutdown.child_token(), oneshot::channel());
        let present = gone.clone().drop_guard();
        self.calls.spawn(self.clone().run_call(
            ModelCall { request, body, other_models: inspected.other_models, worst: inspected.worst },
            outgoing,
            gone,
            client,
        ));
        let closing = |_| Rejection::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway is closing");
        // The response's body owns the guard, so `gone` is cancelled when the client's connection drops the body.
        Ok(body::with_guard(answered.await.map_err(closing)??, present))
    }

    async fn run_call(
        self: Arc<Self>,
        call: ModelCall,
        outgoing: Outgoing,
        gone: CancellationToken,
        client: oneshot::Sender<CallResult>,
    ) {
        let Some(_slot) = gone.run_until_cancelled(self.call_slots.acquire()).await else { return };
        let record_usage = match self.hooks.admit(call, &gone).await {
            Ok(ModelDecision::Send(record_usage)) => record_usage,
            Ok(ModelDecision::Answer(answer)) => return drop(client.send(Ok(whole(answer)))),
            Err(rejection) => return drop(client.send(Err(rejection))),
        };
        let mut progress = CallState::new(client);
        let (target, body) = (outgoing.target.clone(), outgoing.body.clone());
        // Only a stream is cancelled when its client leaves. Any other answer is read to its end, because it may be
        // billed in full and shows no usage before then.
        let abandoned = async {
            gone.cancelled().await;
            tokio::time::sleep(AFTER_HANG_UP).await;
            asks_for_stream(&target, &body)
        };
        let failure = tokio::select! {
            biased;
            () = self.shutdown.cancelled() => Some("the sandbox ended before the answer did".into()),
            made = progress.make(&self.upstream, outgoing, &*self.hooks, &gone) => {
                if made.is_err() {
                    self.hooks.failed().await;
                }
                made.err().map(|cause| format!("the call to {} failed: {cause}", self.upstream.origin))
            }
            true = abandoned => Some("the client hung up, so the call was cancelled".into()),
        };
        progress.settle(failure, record_usage).await;
    }
}

fn asks_for_stream(target: &str, body: &[u8]) -> bool {
    target.split('?').next().is_some_and(|path| path.ends_with(":streamGenerateContent"))
        || serde_json::from_slice::<serde_json::Value>(body).is_ok_and(|body| body["stream"] == true)
}

fn whole(answer: BufferedResponse) -> Response<FallibleBody> {
    body::fallible(body::answer(answer))
}
