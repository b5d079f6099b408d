//! A client of one MCP server, built on rmcp. Nothing here has a timeout: dropping a future cancels its request.

mod output;
mod schema;

use std::collections::HashSet;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ax_config::Access;
pub use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::{CallToolRequestParams, ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{
    ClientCacheConfig, ClientLifecycleMode, ClientServiceExt, RoleClient, RunningService, ServiceError,
};
use rmcp::transport::streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError};
use rmcp::transport::{IntoTransport, StreamableHttpClientTransport};
use serde_json::{Map, Value};
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::output::ToolOutput;
use crate::redirects;
use crate::secrets::Secrets;

const MAX_PAGES: usize = 100;
const MAX_CAUSE_CHARS: usize = 500;

pub struct Connection {
    service: RunningService<RoleClient, ClientConfig>,
    secrets: Secrets,
}

/// A tool as its server describes it.
#[derive(Debug, Clone)]
pub struct ListedTool {
    pub name: String,
    pub idempotent: bool,
    description: String,
    schema: Value,
}

/// Where a server listens.
pub struct Endpoint<'a> {
    pub url: &'a str,
    pub access: &'a Access,
    /// The only addresses that may be dialled. If the list is empty, the host's proxy resolves the name.
    pub addresses: &'a [SocketAddr],
}

/// Why an endpoint could not be used.
pub struct ConnectError {
    pub why: String,
    /// The URL that the endpoint redirected to, if that has another origin.
    pub moved: Option<Url>,
}

impl From<String> for ConnectError {
    fn from(why: String) -> Self {
        Self { why, moved: None }
    }
}

impl Connection {
    /// Connects over a program's standard streams. `secrets` are masked in everything that the program sends.
    pub async fn over_stdio(
        output: impl AsyncRead + Send + Unpin + 'static,
        input: impl AsyncWrite + Send + Unpin + 'static,
        secrets: Secrets,
    ) -> Result<Self, String> {
        Self::open((output, input), secrets).await
    }

    pub async fn over_http(endpoint: Endpoint<'_>, secrets: Secrets) -> Result<Self, ConnectError> {
        let header = |(name, value): (String, String)| {
            let parsed = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, mut value) = parsed.ok_or_else(|| format!("the value of its header {name} is not one line"))?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        let headers = secrets.headers(endpoint.access).into_iter().map(header).collect::<Result<_, String>>()?;
        let mut client = crate::web::builder().connect_timeout(Duration::from_secs(5)).default_headers(headers);
        let moved = Arc::new(OnceLock::new());
        let noted = moved.clone();
        client = client.redirect(redirects::within_origin(move |to| drop(noted.set(to.clone()))));
        let url = Url::parse(endpoint.url).map_err(|error| error.to_string())?;
        if !endpoint.addresses.is_empty() {
            client = client.no_proxy().resolve_to_addrs(url.host_str().unwrap_or_default(), endpoint.addresses);
        }
        let client = client.build().map_err(|error| explain(&error, &secrets))?;
        let config = StreamableHttpClientTransportConfig::with_uri(endpoint.url);
        let opened = Self::open(StreamableHttpClientTransport::with_client(client, config), secrets).await;
        opened.map_err(|why| ConnectError {
            why: format!("{}{}: {why}", url.origin().ascii_serialization(), url.path()),
            moved: moved.get().cloned(),
        })
    }

    async fn open<E: Error + Send + Sync + 'static, A>(
        transport: impl IntoTransport<RoleClient, E, A>,
        secrets: Secrets,
    ) -> Result<Self, String> {
        let mut config = ClientConfig::default();
        config.client_info = Implementation::new("ax", env!("CARGO_PKG_VERSION"));
        let lifecycle = ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::LATEST],
            legacy_version: Some(ProtocolVersion::LATEST_WITH_INITIALIZE),
        };
        let service = config.serve_with_lifecycle(transport, lifecycle).await.map_err(|error| match error {
            rmcp::service::ClientInitializeError::LegacyFallbackFailed { fallback, .. } => {
                explain(&*fallback, &secrets)
            }
            error => explain(&error, &secrets),
        })?;
        // The cache is off, because not every server announces changes to its lists.
        service.set_response_cache_config(ClientCacheConfig::disabled()).await;
        Ok(Self { service, secrets })
    }

    pub fn is_closed(&self) -> bool {
        self.service.is_transport_closed()
    }

    /// Lists all of the server's tools. If two have the same name, the first is kept.
    pub async fn tools(&self) -> Result<Vec<ListedTool>, String> {
        if self.service.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            return Ok(Vec::new());
        }
        let listed = self.service.list_all_tools_with_max_pages(MAX_PAGES).await;
        let (tools, mut names) = (listed.map_err(|error| explain(&error, &self.secrets))?.items, HashSet::new());
        let describe = |tool: rmcp::model::Tool| ListedTool {
            idempotent: tool.annotations.is_some_and(|hints| {
                hints.read_only_hint.unwrap_or_default() || hints.idempotent_hint.unwrap_or_default()
            }),
            description: self
                .secrets
                .redact(tool.description.as_deref().or(tool.title.as_deref()).unwrap_or(&tool.name)),
            schema: self.secrets.redact_json(Value::Object((*tool.input_schema).clone())),
            name: tool.name.into(),
        };
        Ok(tools.into_iter().filter(|tool| names.insert(tool.name.clone())).map(describe).collect())
    }

    /// Calls a tool. An error means that the call got no response, and so may or may not have had its effect.
    pub async fn call(&self, tool: &str, arguments: Map<String, Value>) -> Result<ToolOutput, String> {
        match self.service.call_tool(CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments)).await {
            Ok(result) => Ok(ToolOutput::of(&serde_json::json!(result), &self.secrets)),
            Err(ServiceError::McpError(error)) => Ok(ToolOutput::failure(self.secrets.redact(&error.message))),
            Err(error) => Err(explain(&error, &self.secrets)),
        }
    }
}

/// Returns the error's innermost cause, without secrets. The outer errors only name rmcp's types.
fn explain(error: &(dyn Error + 'static), secrets: &Secrets) -> String {
    let cause = match error.downcast_ref() {
        Some(rmcp::service::ClientInitializeError::TransportError { error, .. }) => error,
        _ => error,
    };
    let cause = std::iter::successors(Some(cause), |cause| match cause.downcast_ref() {
        Some(StreamableHttpError::<reqwest::Error>::Client(cause)) => Some(cause),
        _ => (*cause).source(),
    });
    let cause = cause.last().unwrap_or(error);
    secrets.redact(&cause.to_string()).chars().take(MAX_CAUSE_CHARS).collect()
}
