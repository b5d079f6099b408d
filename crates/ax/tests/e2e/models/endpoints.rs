//! Models at other addresses than their providers' own: Azure, Bedrock, Vertex AI, and proxies that want headers.

use ax_scripted::{Answer, KEY, ModelServer};
use serde_json::{Value, json};

use super::{agent, apply, holds, words};
use crate::rig::Rig;

/// Posts to `path` below the sandbox's base URL, as the provider's SDK would.
const POST: &str = r#"
import urllib.request
def post(variable, path, **body):
    headers = {"anthropic-version": "2023-06-01", "x-team": "the sandbox's own"}
    print(urllib.request.urlopen(urllib.request.Request(os.environ[variable] + path, json.dumps(body).encode(), headers)).read())
messages = [{"role": "user", "content": "hi"}]
"#;
const HEADER_SECRET: &str = "secret-of-the-header";

fn rig_with_secrets() -> Rig {
    let rig = Rig::new();
    rig.write(
        "secret.yaml",
        format!("kind: Secret\nmetadata: {{name: s}}\nstringData: {{key: {KEY}, header: {HEADER_SECRET}}}"),
    );
    rig.ax(&["apply", "-f", "secret.yaml"]);
    std::fs::remove_file(rig.work().join("secret.yaml")).unwrap();
    rig
}

fn spec(provider: &str, model: &str, base_url: &str) -> Value {
    let secret = json!({"name": "s", "key": "header"});
    let headers =
        json!([{"name": "X-Team", "value": "red"}, {"name": "X-Pass", "prefix": "P ", "secretKeyRef": secret}]);
    json!({
        "provider": provider, "model": model, "baseUrl": base_url, "secretKey": {"name": "s", "key": "key"},
        "headers": headers,
    })
}

#[test]
fn conversations_and_tasks_reach_azure_bedrock_and_vertex_with_a_models_headers() {
    let model = ModelServer::start(|_| Answer::text(format!("Hello, {HEADER_SECRET}")));
    let rig = rig_with_secrets();
    for (provider, name, base, call, uri) in [
        (
            "openai",
            "m",
            "/openai/deployments/d?api-version=2024-10-21",
            "'OPENAI_BASE_URL', '/chat/completions', model='m', messages=messages",
            "/openai/deployments/d/chat/completions?api-version=2024-10-21",
        ),
        (
            "anthropic",
            "global.anthropic.claude-opus-5",
            "/anthropic",
            "'ANTHROPIC_BASE_URL', '/v1/messages', model='m', max_tokens=9, messages=messages",
            "/anthropic/v1/messages",
        ),
        (
            "google",
            "m",
            "/v1/publishers/google",
            "'GOOGLE_GEMINI_BASE_URL', '/v1beta/models/m:streamGenerateContent?alt=sse', \
             contents=[{'role': 'user', 'parts': [{'text': 'hi'}]}]",
            "/v1/publishers/google/models/m:streamGenerateContent?alt=sse",
        ),
    ] {
        apply(&rig, "Model", provider, spec(provider, name, &model.url(base)));
        assert_eq!(rig.ax(&["exec", "--model", provider, "--input", "hi"]), "Hello, [redacted]");
        let answer = rig.ax(&words(&agent(provider, &format!("--model {provider}"), &format!("{POST}post({call})"))));
        assert!(answer.contains("Hell") && !answer.contains(HEADER_SECRET), "{answer}");
        for seen in model.requests().iter().rev().take(2) {
            assert_eq!((seen.uri.to_string().as_str(), seen.key.as_deref()), (uri, Some(KEY)));
            assert_eq!([seen.header("x-team"), seen.header("x-pass")], [Some("red"), Some("P secret-of-the-header")]);
        }
    }
    assert!(!holds(&rig.home(), HEADER_SECRET));
}

#[test]
fn a_model_that_takes_tools_only_in_the_responses_api_says_how_to_choose_that() {
    let model = ModelServer::script(vec![Answer::bash("true"), Answer::text("Done.")]);
    let rig = rig_with_secrets();
    let mut spec = spec("openai", "gpt-6.2-sol", &model.url("/openai/v1"));
    apply(&rig, "Model", "azure", spec.clone());
    let exec = ["exec", "--model", "azure", "--input", "hi", "--yes"];
    assert!(rig.refused(&exec).contains("set `api: responses`"));
    spec["api"] = "responses".into();
    apply(&rig, "Model", "azure", spec);
    assert_eq!(rig.ax(&exec), "Done.");
}

#[test]
fn a_key_in_a_base_url_a_reserved_header_and_a_headers_missing_secret_are_refused() {
    let model = ModelServer::start(|_| Answer::text("Hello"));
    let mut rig = Rig::new();
    let exec = ["exec", "--model", "m", "--input", "hi"];
    rig.env.push(("OPENAI_BASE_URL", model.url("/v1?api-key=hunter2")));
    apply(&rig, "Model", "m", json!({"provider": "openai"}));
    assert!(rig.refused(&exec).contains("holds a password or a key"));

    let header = json!({"name": "X-Pass", "secretKeyRef": {"name": "absent", "key": "k"}});
    apply(&rig, "Model", "m", json!({"provider": "openai", "baseUrl": model.url("/v1"), "headers": [header]}));
    assert!(rig.refused(&exec).contains("absent"));

    rig.write("host.yaml", "kind: Model\nmetadata: {name: m}\nspec: {headers: [{name: Host, value: elsewhere}]}");
    assert!(rig.refused(&["apply", "-f", "host.yaml"]).contains("not a header that a Model can set"));
    assert!(model.requests().is_empty());
}
