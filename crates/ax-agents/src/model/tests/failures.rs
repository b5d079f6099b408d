use std::time::SystemTime;

use ax_core::message::MAX_MESSAGE_BYTES;
use ax_scripted::Hold;

use super::*;

async fn failure(provider: Provider, answer: Answer) -> Failure {
    outcome(provider, answer).await.unwrap_err()
}

#[tokio::test]
async fn only_transient_statuses_are_retryable() {
    for provider in Provider::ALL {
        for (statuses, retryable) in [([408, 429, 500, 503, 529], true), ([400, 401, 403, 404, 413], false)] {
            for status in statuses {
                let failure = failure(provider, Answer::error(status, "no luck")).await;
                assert_eq!(failure.retryable, retryable, "{failure}");
                assert!(failure.message.starts_with(&format!("{provider}/m: HTTP {status}: no luck")), "{failure}");
                assert_eq!(failure.message.contains(provider.key_variables()[0]), matches!(status, 401 | 403));
            }
        }
    }
}

#[tokio::test]
async fn an_error_in_the_stream_is_retryable_only_when_transient() {
    for provider in Provider::ALL {
        for (status, retryable) in [(529, true), (500, true), (429, true), (400, false)] {
            let failure = failure(provider, Answer::text("So").then(Answer::error(status, "no luck"))).await;
            assert!(failure.retryable == retryable && failure.message.ends_with("no luck"), "{status}: {failure:?}");
        }
    }
}

#[tokio::test]
async fn a_stream_that_ends_early_is_retryable() {
    for provider in Provider::ALL {
        for ending in [Answer::cut(), Answer::reset(), Answer::raw(200, "data: {\"half")] {
            let failure = failure(provider, Answer::bash("ls").then(ending)).await;
            assert!(failure.retryable && failure.message.contains("cut"), "{failure:?}");
        }
    }
}

#[tokio::test]
async fn silence_before_or_within_the_stream_is_retryable() {
    for start in [Answer::default(), Answer::text("So")] {
        let fixture = Fixture::new(Provider::Anthropic, start.then(Answer::hold(&Hold::new())));
        let failure = send(Request { timeout: Duration::from_millis(100), ..fixture.request() }).await.unwrap_err();
        assert!(failure.retryable && failure.message.contains("timed out"), "{failure:?}");
    }
}

#[tokio::test]
async fn a_refused_connection_is_retryable_and_names_the_server_without_its_password() {
    // Bound but not listening, so that nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let mut fixture = Fixture::new(Provider::OpenAi, Answer::default());
    fixture.base_url = format!("http://me:hunter2@{address}/v1");
    let failure = send(fixture.request()).await.unwrap_err();
    assert!(failure.retryable && !failure.message.contains("hunter2"), "{failure:?}");
    assert!(failure.message.contains(&format!("http://{address}: Connection refused")), "{failure}");
}

#[tokio::test]
async fn every_way_of_asking_for_a_delay_is_understood() {
    let busy = || Answer::error(429, "busy");
    let info = json!({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "2.5s"});
    for (answer, millis) in [
        (busy(), None),
        (busy().header("retry-after", "7"), Some(7000)),
        (busy().header("retry-after", "7").header("retry-after-ms", "250"), Some(250)),
        (busy().header("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(0)),
        (busy().header("retry-after", "-1"), None),
        (busy().header("retry-after", "1e99"), None),
        (Answer::raw(429, json!({"error": {"details": [{}, info]}}).to_string()), Some(2500)),
    ] {
        assert_eq!(failure(Provider::Google, answer).await.retry_after, millis.map(Duration::from_millis));
    }
    let day = Duration::from_secs(86_400);
    let tomorrow = busy().header("retry-after", &httpdate::fmt_http_date(SystemTime::now() + day));
    assert!((day / 2..=day).contains(&failure(Provider::Google, tomorrow).await.retry_after.unwrap()));
}

#[tokio::test]
async fn a_servers_words_are_bounded_and_lose_the_key_and_escape_sequences() {
    let words = format!("bad key {KEY}\x1b[2J\n{}", KEY.repeat(10_000));
    for answer in
        [Answer::raw(502, &words), Answer::error(401, &words), Answer::text("So").then(Answer::error(500, &words))]
    {
        let message = failure(Provider::OpenAi, answer).await.message;
        assert!(message.contains("bad key [redacted]") && message.len() < 1200, "{message}");
        assert!(!message.contains(&KEY[..8]) && !message.contains(char::is_control), "{message}");
    }
}

#[tokio::test]
async fn a_blocked_reply_or_prompt_fails_for_good_with_the_reason() {
    for (provider, reason) in Provider::ALL.into_iter().zip(["SAFETY", "refusal", "content_filter"]) {
        let failure = failure(provider, Answer::text("Well").then(Answer::refusal())).await;
        assert!(!failure.retryable && failure.message.ends_with(reason), "{failure:?}");
    }
    let failure = failure(Provider::Google, events(&[json!({"promptFeedback": {"blockReason": "BLOCKLIST"}})])).await;
    assert!(!failure.retryable && failure.message.contains("BLOCKLIST"), "{failure:?}");
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = ModelServer::script(vec![Answer::text("Hi")]);
    let location = elsewhere.base_url(Provider::Anthropic) + "/v1/messages";
    let failure = failure(Provider::Anthropic, Answer::raw(307, "").header("location", &location)).await;
    assert!(!failure.retryable && failure.message.contains("ANTHROPIC_BASE_URL"), "{failure:?}");
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn a_server_that_is_not_a_model_fails_for_good() {
    let page = Answer::raw(200, "<h1>Welcome</h1>").header("content-type", "text/html");
    for answer in [page, Answer::raw(200, "data: Welcome\n\n")] {
        let failure = failure(Provider::OpenAi, answer).await;
        assert!(!failure.retryable && failure.message.contains("Welcome"), "{failure:?}");
    }
}

#[tokio::test]
async fn an_unusable_base_url_or_key_names_its_variable() {
    let fixture = Fixture::new(Provider::OpenAi, Answer::text("Hi"));
    let (no_scheme, two_lines) = (fixture.base_url.replace("http://127.0.0.1", "localhost"), Key::new("one\ntwo"));
    for (request, variable) in [
        (Request { base_url: &no_scheme, ..fixture.request() }, "OPENAI_BASE_URL"),
        (Request { key: Some(&two_lines), ..fixture.request() }, "OPENAI_API_KEY"),
    ] {
        let failure = send(request).await.unwrap_err();
        assert!(!failure.retryable && failure.message.contains(variable), "{failure:?}");
    }
}

#[tokio::test]
async fn a_reply_or_an_event_over_the_limit_fails_for_good() {
    let mebibyte = "a".repeat(1 << 20);
    let event = format!("data: {{\"choices\": [{{\"delta\": {{\"content\": \"{mebibyte}\"}}}}]}}\n\n");
    let count = (MAX_MESSAGE_BYTES >> 20) + 1;
    for body in [event.repeat(count), format!("data: {}\n\n", mebibyte.repeat(count))] {
        let failure = failure(Provider::OpenAi, Answer::raw(200, body)).await;
        assert!(!failure.retryable && failure.message.contains("16 MiB"), "{failure:?}");
    }
}
