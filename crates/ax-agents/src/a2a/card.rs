//! Fetches an agent's card, and connects to the interface that it offers.

use a2a::{A2AError, TRANSPORT_PROTOCOL_HTTP_JSON, TRANSPORT_PROTOCOL_JSONRPC, error_code};
use a2a_client::jsonrpc::JsonRpcTransport;
use a2a_client::rest::RestTransport;
use a2a_client::{ServiceParams, Transport};
use ax_config::{RemoteAgent, Scheme};
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use serde_json::Value;

use super::TIMEOUT;
use crate::model::{items_of, text_of};
use crate::remote::{Code, Failure};
use crate::secrets::Secrets;
use crate::web;

const WELL_KNOWN: &str = "/.well-known/agent-card.json";
const MAX_CARD_BYTES: usize = 1 << 20;

pub(super) struct Peer {
    pub(super) transport: Box<dyn Transport>,
    pub(super) headers: ServiceParams,
    pub(super) tenant: Option<String>,
    pub(super) streams: bool,
    client: Client,
    url: Url,
}

/// Returns the agent's description for the planner: its name and description, from ax.yaml or else from its card, and
/// the card's skills.
pub async fn describe(agent: &RemoteAgent, secrets: &Secrets) -> Result<String, Failure> {
    let card = fetch(&client().await?, agent, &headers(agent, secrets)).await?;
    let either = |ours: &str, key: &str| if ours.is_empty() { text_of(&card[key]) } else { ours }.to_owned();
    let mut text = format!("{}, {}", either(&agent.name, "name"), either(&agent.description, "description"));
    for skill in items_of(&card["skills"]) {
        text += &format!("\nSkill {}: {}", text_of(&skill["name"]), text_of(&skill["description"]));
        for key in ["tags", "examples"] {
            let items: Vec<_> = items_of(&skill[key]).iter().map(text_of).collect();
            if !items.is_empty() {
                text += &format!(" ({key}: {})", items.join("; "));
            }
        }
    }
    Ok(secrets.redact(&text))
}

impl Peer {
    pub(super) async fn connect(agent: &RemoteAgent, secrets: &Secrets) -> Result<Self, Failure> {
        let (client, mut headers) = (client().await?, headers(agent, secrets));
        let card = fetch(&client, agent, &headers).await?;
        let is = |interface: &Value, name| text_of(&interface["protocolBinding"]).eq_ignore_ascii_case(name);
        let usable = |interface: &&Value| {
            (is(interface, TRANSPORT_PROTOCOL_JSONRPC) || is(interface, TRANSPORT_PROTOCOL_HTTP_JSON))
                && !text_of(&interface["protocolVersion"]).starts_with("0.")
        };
        let interface = items_of(&card["supportedInterfaces"]).iter().find(usable).ok_or_else(|| unsupported(&card))?;
        let named = text_of(&interface["url"]);
        let address =
            Url::parse(&agent.address).map_err(|error| misconfigured(format!("has no valid address: {error}")))?;
        let url =
            address.join(named).map_err(|_| misconfigured(format!("names {named:?} in its card, which is no URL")))?;
        if !secrets.0.is_empty() && url.origin() != address.origin() {
            return Err(misconfigured(format!(
                "names {url} in its card, and credentials go only to the address in ax.yaml; make the two agree"
            )));
        }
        if let Some((Scheme::ApiKey, variable)) = &agent.access.auth {
            let schemes = card["securitySchemes"].as_object().into_iter().flat_map(|schemes| schemes.values());
            let mut schemes = schemes.map(|scheme| &scheme["apiKeySecurityScheme"]);
            let scheme = schemes.find(|scheme| scheme["location"] == "header").ok_or_else(|| {
                misconfigured(
                    "names no header for an API key in its card; name one under headers.env in place of auth".into(),
                )
            })?;
            headers.insert(text_of(&scheme["name"]).to_ascii_lowercase(), vec![secrets.value(variable).into()]);
        }
        let transport: Box<dyn Transport> = if is(interface, TRANSPORT_PROTOCOL_JSONRPC) {
            Box::new(JsonRpcTransport::new(client.clone(), url.to_string()))
        } else {
            Box::new(RestTransport::new(client.clone(), url.to_string()))
        };
        let tenant = interface["tenant"].as_str().filter(|tenant| !tenant.is_empty()).map(Into::into);
        Ok(Self { transport, headers, tenant, streams: card["capabilities"]["streaming"] == true, client, url })
    }

    pub(super) async fn ask<T>(&self, request: impl Future<Output = Result<T, A2AError>>) -> Result<T, Failure> {
        let answer = tokio::time::timeout(TIMEOUT, request).await.map_err(|elapsed| Failure::unreachable(&elapsed))?;
        self.to_failure(answer).await
    }

    /// Converts the SDK's error to a [`Failure`]. The SDK reports every HTTP error as an internal error without its
    /// status, so an empty request is sent to learn the status.
    pub(super) async fn to_failure<T>(&self, result: Result<T, A2AError>) -> Result<T, Failure> {
        let A2AError { code, message, .. } = match result {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let message: String = message.chars().take(500).collect();
        match code {
            error_code::TASK_NOT_FOUND => Err(Failure::fatal(
                Code::NOT_FOUND,
                "no longer knows its task, whose outcome is unknown; start another turn",
            )),
            error_code::INTERNAL_ERROR => {
                let probe = with_headers(self.client.post(self.url.clone()), &self.headers).json(&Value::Null);
                let status = probe.send().await.map_err(|error| Failure::unreachable(&error))?.status();
                let cut_off = ["HTTP request failed", "SSE stream error", "stream ended with"];
                let retryable = cut_off.iter().any(|start| message.starts_with(start));
                let failure = Failure { message: format!("failed: {message:?}"), code: Code::INTERNAL, retryable };
                Err(refusal(status).unwrap_or(failure))
            }
            _ => Err(misconfigured(format!("refused the request: {message:?}"))),
        }
    }
}

/// Returns the error for a card that offers no interface which the Rust A2A SDK speaks.
fn unsupported(card: &Value) -> Failure {
    let interfaces = items_of(&card["supportedInterfaces"]);
    // Before 1.0, a card had one version for all its interfaces.
    let versions = || interfaces.iter().chain([card]).map(|part| text_of(&part["protocolVersion"]));
    let has_current = versions().any(|version| !version.is_empty() && !version.starts_with("0."));
    misconfigured(match versions().find(|version| version.starts_with("0.")) {
        Some(old) if !has_current => format!(
            "speaks A2A {old}, and ax speaks only 1.0, whose messages differ; upgrade the agent's A2A SDK to 1.0 or \
             later, which can serve both versions"
        ),
        _ => "offers A2A 1.0 over neither JSON-RPC nor HTTP+JSON; add one of them to its card".into(),
    })
}

async fn client() -> Result<Client, Failure> {
    web::shared().await.map_err(|error| Failure::unreachable(&error))
}

fn headers(agent: &RemoteAgent, secrets: &Secrets) -> ServiceParams {
    let version = (a2a::SVC_PARAM_VERSION.to_ascii_lowercase(), a2a::VERSION.into());
    [version].into_iter().chain(secrets.headers(&agent.access)).map(|(name, value)| (name, vec![value])).collect()
}

fn with_headers(request: RequestBuilder, headers: &ServiceParams) -> RequestBuilder {
    headers.iter().fold(request.timeout(TIMEOUT), |request, (name, values)| request.header(name, values.concat()))
}

/// Fetches the card as plain JSON, because the SDK's type rejects a card that leaves out an empty list.
async fn fetch(client: &Client, agent: &RemoteAgent, headers: &ServiceParams) -> Result<Value, Failure> {
    let base = agent.address.trim_end_matches('/');
    let url = if base.ends_with(".json") { base.into() } else { format!("{base}{WELL_KNOWN}") };
    let unreachable = |error: reqwest::Error| match std::error::Error::source(&error) {
        Some(why) if error.is_redirect() => misconfigured(format!("has no agent card at {url}: {why}")),
        _ => Failure::unreachable(&error),
    };
    let mut response = with_headers(client.get(&url), headers).send().await.map_err(unreachable)?;
    let (status, mut body) = (response.status(), Vec::new());
    let lacking =
        |why: &str| misconfigured(format!("has no agent card at {url} ({why}); check its address and protocol"));
    if !status.is_success() {
        return Err(refusal(status).unwrap_or_else(|| lacking(status.as_str())));
    }
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_CARD_BYTES {
            return Err(lacking("it is over 1 MiB"));
        }
    }
    serde_json::from_slice(&body).map_err(|_| lacking("it is not JSON"))
}

fn refusal(status: StatusCode) -> Option<Failure> {
    match status.as_u16() {
        401 | 403 => Some(Failure::fatal(
            Code::UNAUTHENTICATED,
            format!("answered {status}; check its auth and headers in ax.yaml"),
        )),
        429 | 502..=504 => {
            Some(Failure { message: format!("answered {status}"), code: Code::UNAVAILABLE, retryable: true })
        }
        _ => None,
    }
}

fn misconfigured(message: String) -> Failure {
    Failure::fatal(Code::FAILED_PRECONDITION, message)
}
