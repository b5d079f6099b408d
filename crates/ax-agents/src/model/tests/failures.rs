use std::time::SystemTime;

use ax_core::conversation::{Diagnosis, Suspect, Transient};
use ax_core::message::MAX_MESSAGE_BYTES;
use ax_scripted::Hold;

use super::*;

async fn failure(provider: impl Into<ProviderApi>, answer: Answer) -> Failure {
    outcome(provider, answer).await.unwrap_err()
}

fn is_transient(failure: &Failure) -> bool {
    failure.diagnosis.transient.is_some()
}

#[tokio::test]
async fn only_transient_statuses_are_retryable() {
    for provider in Provider::ALL {
        for (statuses, retryable) in [([408, 429, 500, 503, 529], true), ([400, 401, 403, 404, 413], false)] {
            for status in statuses {
                let failure = failure(provider, Answer::error(status, "no luck")).await;
                assert_eq!(is_transient(&failure), retryable, "{failure}");
                assert!(failure.message.starts_with(&format!("{provider}/m: HTTP {status}: no luck")), "{failure}");
                assert_eq!(failure.message.contains(provider.key_variables()[0]), matches!(status, 401 | 403));
            }
        }
    }
}

#[tokio::test]
async fn an_error_in_the_stream_is_retryable_only_when_transient() {
    for provider in APIS {
        for (status, retryable) in [(529, true), (500, true), (429, true), (400, false)] {
            let failure = failure(provider, Answer::text("So").then(Answer::error(status, "no luck"))).await;
            assert!(
                is_transient(&failure) == retryable && failure.message.ends_with("no luck"),
                "{status}: {failure:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_stream_that_ends_early_is_retryable() {
    for provider in APIS {
        for ending in [Answer::cut(), Answer::reset(), Answer::raw(200, "data: {\"half")] {
            let failure = failure(provider, Answer::bash("ls").then(ending)).await;
            assert!(is_transient(&failure) && failure.message.contains("cut"), "{failure:?}");
        }
    }
}

#[tokio::test]
async fn silence_before_or_within_the_stream_is_retryable() {
    for start in [Answer::default(), Answer::text("So")] {
        let fixture = Fixture::new(Provider::Anthropic, start.then(Answer::hold(&Hold::new())));
        let failure = send(Request { timeout: Duration::from_millis(100), ..fixture.request() }).await.unwrap_err();
        assert!(is_transient(&failure) && failure.message.contains("timed out"), "{failure:?}");
    }
}

#[tokio::test]
async fn a_refused_connection_is_retryable_and_names_the_server_without_its_password() {
    // The socket is bound but does not listen, so connections are refused and nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let mut fixture = Fixture::new(Provider::OpenAi, Answer::default());
    fixture.base_url = format!("http://me:hunter2@{address}/v1");
    let failure = send(fixture.request()).await.unwrap_err();
    assert!(is_transient(&failure) && !failure.message.contains("hunter2"), "{failure:?}");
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
        assert_eq!(failure(Provider::Google, answer).await.diagnosis.retry_after, millis.map(Duration::from_millis));
    }
    let day = Duration::from_secs(86_400);
    let tomorrow = busy().header("retry-after", &httpdate::fmt_http_date(SystemTime::now() + day));
    assert!((day / 2..=day).contains(&failure(Provider::Google, tomorrow).await.diagnosis.retry_after.unwrap()));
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
    for (provider, reason) in APIS.into_iter().zip(["SAFETY", "refusal", "content_filter", "content_filter"]) {
        let failure = failure(provider, Answer::text("Well").then(Answer::refusal())).await;
        assert!(!is_transient(&failure) && failure.message.ends_with(reason), "{failure:?}");
    }
    let failure = failure(Provider::Google, events(&[json!({"promptFeedback": {"blockReason": "BLOCKLIST"}})])).await;
    assert!(!is_transient(&failure) && failure.message.contains("BLOCKLIST"), "{failure:?}");
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = ModelServer::script(vec![Answer::text("Hi")]);
    let location = elsewhere.base_url(Provider::Anthropic) + "/v1/messages";
    let failure = failure(Provider::Anthropic, Answer::raw(307, "").header("location", &location)).await;
    assert!(!is_transient(&failure) && failure.message.contains("ANTHROPIC_BASE_URL"), "{failure:?}");
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn a_server_that_is_not_a_model_fails_for_good() {
    let page = Answer::raw(200, "<h1>Welcome</h1>").header("content-type", "text/html");
    for answer in [page, Answer::raw(200, "data: Welcome\n\n")] {
        let failure = failure(Provider::OpenAi, answer).await;
        assert!(!is_transient(&failure) && failure.message.contains("Welcome"), "{failure:?}");
    }
}

#[tokio::test]
async fn an_unusable_base_url_or_key_names_its_variable() {
    let fixture = Fixture::new(Provider::OpenAi, Answer::text("Hi"));
    let (no_scheme, two_lines) = (fixture.base_url.replace("http://127.0.0.1", "localhost"), key("one\ntwo"));
    for (request, variable) in [
        (Request { base_url: &no_scheme, ..fixture.request() }, "OPENAI_BASE_URL"),
        (Request { access: &two_lines, ..fixture.request() }, "OPENAI_API_KEY"),
    ] {
        let failure = send(request).await.unwrap_err();
        assert!(!is_transient(&failure) && failure.message.contains(variable), "{failure:?}");
    }
}

#[tokio::test]
async fn a_reply_or_an_event_over_the_limit_fails_for_good() {
    let mebibyte = "a".repeat(1 << 20);
    let event = format!("data: {{\"choices\": [{{\"delta\": {{\"content\": \"{mebibyte}\"}}}}]}}\n\n");
    let count = (MAX_MESSAGE_BYTES >> 20) + 1;
    for body in [event.repeat(count), format!("data: {}\n\n", mebibyte.repeat(count))] {
        let failure = failure(Provider::OpenAi, Answer::raw(200, body)).await;
        assert!(!is_transient(&failure) && failure.message.contains("16 MiB"), "{failure:?}");
    }
}

fn openai_error(status: u16, kind: &str, code: &str, message: &str) -> Answer {
    Answer::raw(status, json!({"error": {"message": message, "type": kind, "code": code}}).to_string())
}

#[tokio::test]
async fn an_account_without_credit_is_not_waited_for() {
    for answer in [
        openai_error(429, "insufficient_quota", "insufficient_quota", "You exceeded your current quota."),
        openai_error(429, "insufficient_quota", "project_spend_limit_exceeded", "The project is over its limit."),
        Answer::error(400, "Your credit balance is too low to access the Anthropic API."),
    ] {
        let failure = failure(RESPONSES, answer).await;
        assert!(
            failure.diagnosis == Diagnosis::default() && failure.message.contains("credit and limits"),
            "{failure}"
        );
    }
}

#[tokio::test]
async fn an_overlong_context_is_known_by_its_words_or_its_code() {
    let in_stream = json!({"type": "error", "code": "context_length_exceeded", "message": "Too much."});
    for (answer, is_too_long) in [
        (Answer::error(400, "Input tokens exceed the configured limit of 922000 tokens."), true),
        (openai_error(400, "invalid_request_error", "context_length_exceeded", "Too much."), true),
        (events(&[in_stream]), true),
        (Answer::error(429, "Request too large for m on tokens per min (TPM)."), true),
        (Answer::error(429, "Quota exceeded for input token count."), false),
    ] {
        let failure = failure(RESPONSES, answer).await;
        assert_eq!((failure.is_too_long, is_transient(&failure)), (is_too_long, !is_too_long), "{failure}");
    }
}

#[tokio::test]
async fn a_refusal_blames_the_part_of_the_history_that_it_names() {
    for (status, words, suspect) in [
        (400, "Invalid `signature` in `thinking` block.", Some(Suspect::Reasoning)),
        (404, "Item with id 'rs_1' not found.", Some(Suspect::Reasoning)),
        (400, "Could not process image", Some(Suspect::Media)),
        (404, "No endpoints found that support image input", Some(Suspect::Media)),
        (400, "image dimensions exceed max allowed size for many-image requests", Some(Suspect::TooMuchMedia)),
        (400, "Invalid prompt", Some(Suspect::Content)),
        (400, "API key not valid.", None),
        (529, "Overloaded", None),
    ] {
        assert_eq!(
            failure(Provider::Anthropic, Answer::error(status, words)).await.diagnosis.suspect,
            suspect,
            "{words}"
        );
    }
}

#[tokio::test]
async fn geminis_malformed_and_empty_replies_are_tried_again_and_billed() {
    let ending = |reason: &str| {
        events(&[json!({"candidates": [{"finishReason": reason}], "usageMetadata": {"promptTokenCount": 10}})])
    };
    for answer in
        [ending("MALFORMED_FUNCTION_CALL"), ending("UNEXPECTED_TOOL_CALL"), ending("STOP"), Answer::thought("Hm")]
    {
        let failure = failure(Provider::Google, answer).await;
        assert_eq!((failure.diagnosis.transient, failure.bill.usage().prompt_tokens), (Some(Transient::BadReply), 10));
    }
}

#[tokio::test]
async fn a_model_that_is_gone_is_answered_with_those_that_the_provider_lists() {
    for provider in APIS {
        let mut fixture = Fixture::new(provider, Answer::error(404, "old-thinking is no longer available"));
        fixture.model.name = "old-thinking".into();
        let failure = send(fixture.request()).await.unwrap_err();
        assert!(failure.message.ends_with("the provider lists scripted"), "{failure}");
        assert_eq!(failure.diagnosis, Diagnosis::default());
    }
}
