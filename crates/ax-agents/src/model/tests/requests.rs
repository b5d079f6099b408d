use ax_core::endpoint::ExtraHeader;
use ax_core::message::{Blob, Media, MediaKind};

use super::*;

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
        "model": "m", "stream": true, "system": [{"type": "text", "text": "Be brief"}], "temperature": 0.5, "max_tokens": 99,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "tools": [{"name": "bash", "description": "Runs", "input_schema": schema}],
    });
    let openai = json!({
        "model": "m", "stream": true, "stream_options": {"include_usage": true}, "temperature": 0.5, "max_tokens": 99,
        "messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}],
        "tools": [{"type": "function", "function": {"name": "bash", "description": "Runs", "parameters": schema}}],
    });
    let responses = json!({
        "model": "m", "stream": true, "store": false, "include": ["reasoning.encrypted_content"],
        "instructions": "Be brief", "temperature": 0.5, "max_output_tokens": 99,
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]}],
        "tools": [{"type": "function", "name": "bash", "description": "Runs", "parameters": schema, "strict": false}],
    });
    for (provider, body) in APIS.into_iter().zip([google, anthropic, openai, responses]) {
        let mut fixture = Fixture::new(provider, Answer::text("Hi"));
        fixture.base_url.push('/');
        fixture.access = key(&format!("{KEY}\r\n"));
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
        [("gpt-6.2-sol", "max_completion_tokens"), ("o4-mini", "max_completion_tokens"), ("gpt-oss", "max_tokens")]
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
    send(Request { access: &Access::default(), ..fixture.request() }).await.unwrap();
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
        assert!(failure.diagnosis.transient.is_none() && failure.message.contains(tool), "{failure}");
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
        ("/input/0/content/0/image_url", json!("data:image/png;base64,YWJj")),
    ];
    let texts = ["[Attached: document, text/csv]\nabc", "[Attached, but not shown to this model: video, video/mp4]"];
    for (provider, (pointer, image)) in APIS.into_iter().zip(images) {
        let seen = sent(provider, &history).await;
        assert_eq!(seen.body.pointer(pointer), Some(&image));
        assert_eq!(seen.user_texts, texts[..if provider.0 == Provider::Google { 1 } else { 2 }]);
    }
}

#[tokio::test]
async fn claude_is_told_of_an_image_that_is_too_large_for_it() {
    let png = |height| Message::new(USER, Content::Media(Media::inline("image/png", ax_scripted::png(10, height))));
    let seen = sent(Provider::Anthropic, &[png(8000), png(8001)]).await;
    assert_eq!(seen.body["messages"][0]["content"][0]["type"], "image");
    assert!(matches!(&seen.user_texts[..], [note] if note.contains("10 by 8001 pixels")), "{:?}", seen.user_texts);
}

#[tokio::test]
async fn claude_is_asked_to_cache_only_what_will_be_sent_again() {
    let mut fixture = Fixture::new(Provider::Anthropic, Answer::bash("ls"));
    fixture.call_model().await;
    fixture.call_model().await;
    let reply = send(Request { system: "Be brief", is_continued: true, ..fixture.request() }).await.unwrap();
    let body = fixture.seen().body;
    let is_marked = |blocks: &Value| blocks[0]["cache_control"]["type"] == "ephemeral";
    let marks: Vec<_> = body["messages"].as_array().unwrap().iter().map(|one| is_marked(&one["content"])).collect();
    assert!(is_marked(&body["system"]) && marks == [false, false, true, false, true], "{body}");
    assert_eq!(reply.bill.passes[0].cache_read, 2);

    assert_eq!(send(fixture.request()).await.unwrap().bill.passes[0].cache_read, 0);
    fixture.parameters.insert("cache_control".into(), json!({"type": "ephemeral", "ttl": "1h"}));
    fixture.call_model().await;
    assert_eq!(fixture.seen().body.to_string().matches("cache_control").count(), 1);
}

#[tokio::test]
async fn a_secret_header_is_sent_and_kept_out_of_replies_and_errors() {
    const SECRET: &str = "another-secret";
    let echo = format!("{KEY} and {SECRET}");
    let server = ModelServer::script(vec![Answer::text(&echo), Answer::error(401, &echo)]);
    let mut fixture = Fixture::with_server(Provider::OpenAi, server);
    let secret = Some(Key::new(SECRET));
    fixture.access.headers.push(ExtraHeader { name: "X-Proxy".into(), text: "Token ".into(), secret });
    let mut streamed = String::new();
    let reply = MODELS.call(fixture.request(), |delta| {
        let (Delta::Text(piece) | Delta::Thought(piece)) = delta;
        streamed += piece;
    });
    assert_eq!(reply.await.unwrap().messages, [Message::text(MODEL, "[redacted] and [redacted]")]);
    assert_eq!(streamed, "[redacted] and [redacted]");
    assert_eq!(fixture.seen().header("x-proxy"), Some("Token another-secret"));
    assert!(send(fixture.request()).await.unwrap_err().message.contains(&streamed));
}
