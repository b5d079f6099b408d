use ax_core::message::{Blob, Media, MediaKind};

use super::*;
use crate::model::Tool;

fn bash() -> [Tool; 1] {
    [Tool { name: "bash".into(), description: "Runs".into(), parameters: json!({"type": "object"}) }]
}

#[tokio::test]
async fn every_setting_reaches_the_provider_under_its_own_name() {
    let schema = json!({"type": "object"});
    let google = json!({
        "contents": [{"role": "user", "parts": [{"text": "Hello"}]}],
        "systemInstruction": {"parts": [{"text": "Be brief"}]},
        "tools": [{"functionDeclarations": [{"name": "bash", "description": "Runs", "parametersJsonSchema": schema}]}],
        "generationConfig": {"temperature": 0.5, "maxOutputTokens": 99},
    });
    let anthropic = json!({
        "model": "m", "stream": true, "system": "Be brief", "temperature": 0.5, "max_tokens": 99,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "tools": [{"name": "bash", "description": "Runs", "input_schema": schema}],
    });
    let openai = json!({
        "model": "m", "stream": true, "stream_options": {"include_usage": true}, "temperature": 0.5, "max_tokens": 99,
        "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}],
        "tools": [{"type": "function", "function": {"name": "bash", "description": "Runs", "parameters": schema}}],
    });
    for (provider, body) in Provider::ALL.into_iter().zip([google, anthropic, openai]) {
        let mut fixture = Fixture::new(provider, Answer::text("Hi"));
        fixture.base_url.push('/');
        fixture.key = Key::new(format!("{KEY}\r\n"));
        let (system, tools) = ("Be brief", &bash());
        send(Request { system, tools, temperature: Some(0.5), max_tokens: Some(99), ..fixture.request() })
            .await
            .unwrap();
        let seen = fixture.seen();
        assert_eq!(seen.body, body);
        assert_eq!((seen.model.as_str(), seen.key.as_deref()), ("m", Some(KEY)));
    }
}

#[tokio::test]
async fn only_openais_own_models_get_the_newer_name_for_the_token_limit() {
    for (name, field) in
        [("gpt-5", "max_completion_tokens"), ("o3", "max_completion_tokens"), ("gpt-oss", "max_tokens")]
    {
        let mut fixture = Fixture::new(Provider::OpenAi, Answer::text("Hi"));
        fixture.model.name = name.into();
        send(Request { max_tokens: Some(7), ..fixture.request() }).await.unwrap();
        assert_eq!(fixture.seen().body[field], 7, "{name}");
    }
}

#[tokio::test]
async fn parameters_are_merged_into_nested_objects() {
    let mut fixture = Fixture::new(Provider::Google, Answer::text("Hi"));
    fixture.parameters.insert("generationConfig".into(), json!({"topK": 3, "temperature": 1}));
    send(Request { temperature: Some(0.5), max_tokens: Some(9), ..fixture.request() }).await.unwrap();
    assert_eq!(fixture.seen().body["generationConfig"], json!({"temperature": 1, "maxOutputTokens": 9, "topK": 3}));
}

#[tokio::test]
async fn a_compatible_server_needs_no_key() {
    let fixture = Fixture::new(Provider::OpenAi, Answer::text("Hi"));
    send(Request { key: None, ..fixture.request() }).await.unwrap();
    assert_eq!(fixture.seen().header("authorization"), None);
}

#[tokio::test]
async fn a_models_name_cannot_change_geminis_path_or_query() {
    let mut fixture = Fixture::new(Provider::Google, Answer::text("Hi"));
    fixture.model.name = "models/../a?b#c".into();
    send(fixture.request()).await.unwrap();
    assert_eq!(fixture.seen().uri, "/v1beta/models/..%2Fa%3Fb%23c:streamGenerateContent?alt=sse");
}

#[tokio::test]
async fn gemini_gets_built_in_tools_beside_functions() {
    let fixture = Fixture::new(Provider::Google, Answer::text("Hi"));
    send(Request { builtin_tools: &["google_search".into()], tools: &bash(), ..fixture.request() }).await.unwrap();
    let seen = fixture.seen();
    assert_eq!(seen.body["tools"][0], json!({"googleSearch": {}}));
    assert_eq!(seen.body["toolConfig"]["includeServerSideToolInvocations"], true);
    assert_eq!(seen.tools, ["bash"]);
}

#[tokio::test]
async fn a_built_in_tool_that_the_provider_lacks_is_refused_before_sending() {
    for (provider, tool) in Provider::ALL.into_iter().zip(["telepathy", "google_search", "url_context"]) {
        let fixture = Fixture::new(provider, Answer::text("Hi"));
        let failure = send(Request { builtin_tools: &[tool.into()], ..fixture.request() }).await.unwrap_err();
        assert!(!failure.retryable && failure.message.contains(tool), "{failure}");
        assert!(fixture.server.requests().is_empty());
    }
}

#[tokio::test]
async fn media_is_sent_where_supported_and_described_elsewhere() {
    let media = |kind, mime_type: &str| {
        let (mime_type, data) = (mime_type.into(), Some(Blob(b"abc".into())));
        let media = Media { kind, mime_type, data, uri: None, resolution: None, channels: 0, sample_rate: 0 };
        Message::new(USER, Content::Media(media))
    };
    let history = [
        media(MediaKind::Image, "image/png"),
        media(MediaKind::Document, "text/csv"),
        media(MediaKind::Video, "video/mp4"),
    ];
    let images = [
        ("/contents/0/parts/0", json!({"inlineData": {"mimeType": "image/png", "data": "YWJj"}})),
        ("/messages/0/content/0/source", json!({"type": "base64", "media_type": "image/png", "data": "YWJj"})),
        ("/messages/0/content/0/image_url", json!({"url": "data:image/png;base64,YWJj"})),
    ];
    let texts = ["[Attached: document, text/csv]\nabc", "[Attached, but not shown to this model: video, video/mp4]"];
    for (provider, (pointer, image)) in Provider::ALL.into_iter().zip(images) {
        let seen = sent(provider, &history).await;
        assert_eq!(seen.body.pointer(pointer), Some(&image));
        assert_eq!(seen.user_texts, texts[..if provider == Provider::Google { 1 } else { 2 }]);
    }
}
