//! Answers in place of `envd`, the daemon for commands and files that E2B has in each sandbox.

mod entries;
mod processes;
mod transfers;
mod watches;

use std::path::PathBuf;
use std::sync::Arc;

use ax_core::id::Seq;
use ax_core::owner::{Account, Accounts};
use ax_engine::ingress::Visit;
use ax_engine::run::Run;
use ax_engine::sandboxes::{self, Edit, Editor};
use ax_host::SandboxError;
use axum::Router;
use axum::body::Body;
use axum::extract::{FromRequestParts, Path};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::sync::OnceCell;

use super::connect::{self, Messages, message, unary};
use super::sandbox::Sandbox;
use super::{E2b, Result, startup};
use crate::error::{invalid, unauthenticated};
use crate::wire::e2b::{Failure, header};

pub(super) fn routes() -> Router<Arc<E2b>> {
    Router::new()
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route("/files", get(transfers::download).post(transfers::upload))
        .route("/process.Process/{method}", post(rpc))
        .route("/filesystem.Filesystem/{method}", post(rpc))
}

async fn rpc(call: Call, Path(method): Path<String>, headers: HeaderMap, body: Body) -> Response {
    if !header(&headers, CONTENT_TYPE.as_str()).is_some_and(|kind| kind.contains("json")) {
        let failure = Failure::from(invalid("ax takes Connect with JSON, as E2B's SDKs send it"));
        return failure.with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE).into_response();
    }
    let timeout = connect::timeout(&headers);
    match method.as_str() {
        "Start" => return processes::start(call, timeout, Messages::only(body).await),
        "Connect" => return processes::join(call, timeout, Messages::only(body).await),
        "StreamInput" => return processes::stream_input(call, body).await,
        "WatchDir" => return watches::stream(call, timeout, Messages::only(body).await),
        _ => {}
    }
    let answering = async {
        match method.as_str() {
            "List" => processes::list(&call).await,
            "Update" | "SendInput" | "SendSignal" | "CloseStdin" => {
                processes::control(&call, &method, message(body).await?).await
            }
            "Stat" => entries::stat(&call, message(body).await?).await,
            "ListDir" => entries::list(&call, message(body).await?).await,
            "MakeDir" => entries::make_folder(&call, message(body).await?).await,
            "Move" => entries::rename(&call, message(body).await?).await,
            "Remove" => entries::remove(&call, message(body).await?).await,
            "CreateWatcher" => watches::create(&call, message(body).await?).await,
            "GetWatcherEvents" => watches::take(&call, message(body).await?).await,
            "RemoveWatcher" => watches::remove(&call, message(body).await?),
            _ => Err(invalid(format!("ax does not support the call {method:?}")).into()),
        }
    };
    unary(answering.await)
}

/// A request that was admitted to a sandbox.
struct Call {
    e2b: Arc<E2b>,
    sandbox: Sandbox,
    run: Arc<Run>,
    /// Empty for the Sandbox's own user.
    user: String,
}

impl FromRequestParts<Arc<E2b>> for Call {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, e2b: &Arc<E2b>) -> Result<Self> {
        let sandbox: Sandbox = request.extensions.remove().ok_or_else(|| unauthenticated("no sandbox was opened"))?;
        startup::ensure(e2b, &sandbox).await?;
        // A signature does not cover the header, so the calls for `/files` take their user from the query alone.
        let in_header = || {
            let encoded = header(&request.headers, AUTHORIZATION.as_str())?.strip_prefix("Basic ")?;
            Some(String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?.strip_suffix(':')?.to_owned())
        };
        let in_query = || {
            let mut pairs = url::form_urlencoded::parse(request.uri.query()?.as_bytes());
            pairs.find(|(name, _)| name == "username").map(|(_, user)| user.into_owned())
        };
        let named = if request.uri.path() == "/files" { in_query() } else { in_header() };
        let user = named.filter(|user| !user.is_empty()).unwrap_or_else(|| sandbox.options.defaults.user.clone());
        Ok(Self { e2b: e2b.clone(), run: sandbox.run(e2b), sandbox, user })
    }
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A call's view of the sandbox's files. As in E2B, it may do what root may, and what it creates is its user's.
struct Files<'a> {
    call: &'a Call,
    visit: Visit,
    /// Root, or the Sandbox's own user if it has no other.
    acting: &'static str,
    account: Account,
    /// These are read only if an entry is described.
    accounts: OnceCell<Accounts>,
}

impl Call {
    async fn files(&self) -> Result<Files<'_>> {
        let visit = self.e2b.ingress.visit(&self.sandbox.record, Seq(0)).await?;
        let account = match visit.host().account_of(&self.user).await {
            Err(error @ SandboxError::BadUser { .. }) => return Err(unauthenticated(error.to_string()).into()),
            account => account.map_err(ax_host::Error::from)?,
        };
        let acting = if visit.host().account == Account::agent() { "" } else { "root" };
        Ok(Files { call: self, visit, acting, account, accounts: OnceCell::new() })
    }
}

impl Files<'_> {
    /// A relative path starts at the user's home. An empty one is the template's working folder.
    fn resolve(&self, path: &str) -> PathBuf {
        let path = PathBuf::from(if path.is_empty() { &self.call.sandbox.options.defaults.folder } else { path });
        std::path::Path::new(&self.account.home).join(self.account.expand_home(&path)).components().collect()
    }

    fn api(&self) -> ax_host::FileApi<'_> {
        self.visit.host().files_as(self.acting)
    }

    async fn edit(&self, path: PathBuf, edit: Edit) -> Result<()> {
        let editor = Editor { user: self.acting.into(), owner: Some(self.account.ids()) };
        Ok(sandboxes::edit_by(&self.call.run, new_id(), editor, path, edit).await.map(drop)?)
    }
}
