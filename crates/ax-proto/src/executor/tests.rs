use ax_core::message::{self as log, Signature, ToolCall};
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message as _;
use prost_types::value::Kind;
use prost_types::{ListValue, Struct};
use serde_json::json;

use super::confirmation_content::Decision;
use super::content::Type;
use super::*;

fn message(content: Type) -> Message {
    Message { role: "user".into(), content: Some(Content { r#type: Some(content) }), internal_only: false }
}

fn content(content: Type) -> Result<log::Content, InvalidMessage> {
    log::Message::try_from(message(content)).map(|message| message.content)
}

fn call(id: String, name: String, arguments: Struct, signature: Vec<u8>) -> Type {
    let function = FunctionCallContent { name, arguments: Some(arguments) };
    Type::ToolCall(ToolCallContent { id, signature, r#type: Some(tool_call_content::Type::FunctionCall(function)) })
}

fn any_struct() -> impl Strategy<Value = Struct> {
    let leaf = prop_oneof![
        Just(Kind::NullValue(0)),
        any::<bool>().prop_map(Kind::BoolValue),
        any::<i64>().prop_map(|number| Kind::NumberValue(number as f64)),
        prop::num::f64::NORMAL.prop_map(Kind::NumberValue),
        ".{0,8}".prop_map(Kind::StringValue),
    ];
    let value = leaf.prop_map(prost_types::Value::from).prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(|values| Kind::ListValue(ListValue { values }).into()),
            btree_map(".{0,4}", inner, 0..3).prop_map(|fields| Kind::StructValue(Struct { fields }).into()),
        ]
    });
    btree_map(".{0,4}", value, 0..4).prop_map(|fields| Struct { fields })
}

fn any_content() -> impl Strategy<Value = Type> {
    let (text, bytes) = (".{0,8}", || vec(any::<u8>(), 0..6));
    macro_rules! source {
        ($module:ident) => {
            option::of(prop_oneof![bytes().prop_map($module::DataOrUri::Data), text.prop_map($module::DataOrUri::Uri)])
        };
    }
    let part = text.prop_map(|text| ThoughtSummaryContent {
        r#type: Some(thought_summary_content::Type::Text(TextContent { text })),
    });
    let decision = prop_oneof![
        Just(Decision::Approval(ApprovalDecision { approved: true })),
        Just(Decision::Decline(DeclineDecision { declined: true })),
    ];
    prop_oneof![
        text.prop_map(|text| Type::Text(TextContent { text })),
        (bytes(), vec(part, 0..3))
            .prop_map(|(signature, summary)| Type::Thought(ThoughtContent { signature, summary })),
        (text, text, any_struct(), bytes()).prop_map(|(id, name, object, signature)| call(id, name, object, signature)),
        (text, text, any_struct(), bytes()).prop_map(|(call_id, name, object, signature)| {
            let result = Some(function_result_content::Result::Response(object));
            let r#type = Some(tool_result_content::Type::FunctionResult(FunctionResultContent { name, result }));
            Type::ToolResult(ToolResultContent { call_id, signature, r#type })
        }),
        (text, text, option::of(decision))
            .prop_map(|(id, question, decision)| Type::Confirmation(ConfirmationContent { id, question, decision })),
        (prop_oneof![0..6, 7..10], 0..5, source!(image_content)).prop_map(|(mime_type, resolution, data_or_uri)| {
            Type::Image(ImageContent { mime_type, resolution, data_or_uri })
        }),
        (0..14, any::<(i32, i32)>(), source!(audio_content)).prop_map(|(mime_type, (channels, rate), data_or_uri)| {
            Type::Audio(AudioContent { mime_type, channels, sample_rate: rate, data_or_uri })
        }),
        (0..4, source!(document_content))
            .prop_map(|(mime_type, data_or_uri)| Type::Document(DocumentContent { mime_type, data_or_uri })),
        (0..10, 0..5, source!(video_content)).prop_map(|(mime_type, resolution, data_or_uri)| {
            Type::Video(VideoContent { mime_type, resolution, data_or_uri })
        }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_message_comes_back_from_the_log_as_it_was_sent(
        role in ".{0,8}", internal_only in any::<bool>(), content in any_content(),
    ) {
        let sent = Message { role, internal_only, ..message(content) };
        let logged = log::Message::try_from(sent.clone()).unwrap();
        let read: log::Message = serde_json::from_str(&serde_json::to_string(&logged).unwrap()).unwrap();
        prop_assert_eq!(&read, &logged);
        prop_assert_eq!(Message::from(&read), sent);
    }
}

#[test]
fn a_text_message_has_the_bytes_that_ax_sends() {
    let bytes = Message::from(&log::Message::text("user", "hi")).encode_to_vec();
    assert_eq!(bytes, b"\x0a\x04user\x12\x06\x52\x04\x1a\x02hi");
}

#[test]
fn only_an_approval_that_says_true_approves() {
    for (decision, expected) in [
        (Decision::Approval(ApprovalDecision { approved: true }), true),
        (Decision::Approval(ApprovalDecision { approved: false }), false),
        (Decision::Decline(DeclineDecision { declined: true }), false),
        (Decision::Decline(DeclineDecision { declined: false }), false),
    ] {
        let got = content(Type::Confirmation(ConfirmationContent { decision: Some(decision), ..Default::default() }));
        assert!(matches!(got, Ok(log::Content::Confirmation { approved, .. }) if approved == Some(expected)));
    }
}

#[test]
fn whole_numbers_become_integers_and_nan_is_refused() {
    let with = |number: f64| {
        content(call("1".into(), "f".into(), Struct { fields: [("n".into(), number.into())].into() }, Vec::new()))
    };
    for (number, expected) in [(3.0, r#"{"n":3}"#), (-2.0, r#"{"n":-2}"#), (0.5, r#"{"n":0.5}"#)] {
        assert!(matches!(with(number), Ok(log::Content::ToolCall(call)) if format!("{}", call.arguments) == expected));
    }
    assert_eq!(with(f64::NAN), Err(InvalidMessage::NotFinite));
}

#[test]
fn missing_or_unknown_content_is_refused() {
    assert_eq!(log::Message::try_from(Message::default()), Err(InvalidMessage::NoContent));
    assert_eq!(content(Type::ToolCall(ToolCallContent::default())), Err(InvalidMessage::NoFunction(String::new())));
    let reserved = content(Type::Image(ImageContent { mime_type: 6, ..Default::default() }));
    assert_eq!(reserved, Err(InvalidMessage::UnknownValue { field: "ImageContent.mime_type", number: 6 }));
}

#[test]
fn mime_types_follow_the_names_in_the_schema() {
    let check = |prefix: &str, name: &str, wire: Type| {
        let expected = format!("{prefix}/{}", name["TYPE_".len()..].to_lowercase().replace('_', "-"));
        assert!(matches!(content(wire), Ok(log::Content::Media(media)) if media.mime_type == expected), "{expected}");
    };
    for mime_type in 1..20 {
        if let Ok(known) = image_content::MimeType::try_from(mime_type) {
            check("image", known.as_str_name(), Type::Image(ImageContent { mime_type, ..Default::default() }));
        }
        if let Ok(known) = audio_content::MimeType::try_from(mime_type) {
            check("audio", known.as_str_name(), Type::Audio(AudioContent { mime_type, ..Default::default() }));
        }
        if let Ok(known) = video_content::MimeType::try_from(mime_type) {
            check("video", known.as_str_name(), Type::Video(VideoContent { mime_type, ..Default::default() }));
        }
    }
}

#[test]
fn a_models_malformed_call_goes_out_with_its_text_and_without_its_signature() {
    let content = log::Content::ToolCall(ToolCall { id: "1".into(), name: "f".into(), arguments: json!("{oops") });
    let signature = Some(Signature::new("google", "c2ln"));
    let sent = Message::from(&log::Message { signature, ..log::Message::new("user", content) });
    let arguments = Struct { fields: [("arguments".into(), "{oops".into())].into() };
    assert_eq!(sent, message(call("1".into(), "f".into(), arguments, Vec::new())));
}
