//! Converts messages between their form on the wire and their form in the log.

use ax_core::message::{self as log, Blob, Signature, ToolCall, ToolResult};

use super::confirmation_content::Decision;
use super::content::Type;
use super::{
    ApprovalDecision, ConfirmationContent, Content, DeclineDecision, FunctionCallContent, FunctionResultContent,
    Message, TextContent, ThoughtContent, ThoughtSummaryContent, ToolCallContent, ToolResultContent,
    function_result_content, json, media, thought_summary_content, tool_call_content, tool_result_content,
};

/// The issuer of every signature that arrives on the wire.
const AGENT: &str = "agent";

/// Why a message on the wire has no form in the log.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InvalidMessage {
    #[error("a message has no content, or content of a kind that ax does not know")]
    NoContent,
    #[error("tool call {0:?} has no function_call")]
    NoFunction(String),
    #[error("a tool's arguments or response hold NaN or an infinity, which JSON cannot; send it as a string")]
    NotFinite,
    #[error("{number} is not a known {field}; send 0 to leave it unspecified")]
    UnknownValue { field: &'static str, number: i32 },
}

impl TryFrom<Message> for log::Message {
    type Error = InvalidMessage;

    fn try_from(message: Message) -> Result<Self, InvalidMessage> {
        let mut content = message.content.and_then(|content| content.r#type).ok_or(InvalidMessage::NoContent)?;
        let signature = signature_of(&mut content)
            .filter(|bytes| !bytes.is_empty())
            .map(|bytes| Signature::new(AGENT, Blob(std::mem::take(bytes)).to_string()));
        Ok(Self { role: message.role, content: from_wire(content)?, signature, internal_only: message.internal_only })
    }
}

/// A model provider's signature is left out, because it is meant only for that provider.
impl From<&log::Message> for Message {
    fn from(message: &log::Message) -> Self {
        let mut content = to_wire(&message.content);
        if let Some(bytes) = signature_of(&mut content)
            && let Some(signature) = message.signature.as_ref().filter(|signature| signature.issuer == AGENT)
            && let Ok(Blob(data)) = signature.data.parse()
        {
            *bytes = data;
        }
        Self {
            role: message.role.clone(),
            content: Some(Content { r#type: Some(content) }),
            internal_only: message.internal_only,
        }
    }
}

fn signature_of(content: &mut Type) -> Option<&mut Vec<u8>> {
    match content {
        Type::Thought(thought) => Some(&mut thought.signature),
        Type::ToolCall(call) => Some(&mut call.signature),
        Type::ToolResult(result) => Some(&mut result.signature),
        _ => None,
    }
}

fn from_wire(content: Type) -> Result<log::Content, InvalidMessage> {
    Ok(match content {
        Type::Text(TextContent { text }) => log::Content::Text { text },
        Type::Thought(thought) => {
            let parts = thought.summary.into_iter().filter_map(|part| part.r#type);
            let summary = parts.map(|thought_summary_content::Type::Text(part)| part.text).collect();
            log::Content::Thought { summary, redacted: false }
        }
        Type::ToolCall(call) => {
            let Some(tool_call_content::Type::FunctionCall(function)) = call.r#type else {
                return Err(InvalidMessage::NoFunction(call.id));
            };
            let arguments = json::from_struct(function.arguments.unwrap_or_default())?;
            log::Content::ToolCall(ToolCall { id: call.id, name: function.name, arguments })
        }
        Type::ToolResult(result) => {
            // AX answers a declined call with a result that holds nothing.
            let function = result.r#type.map(|tool_result_content::Type::FunctionResult(it)| it).unwrap_or_default();
            let response = function.result.map(|function_result_content::Result::Response(it)| it);
            let response = json::from_struct(response.unwrap_or_default())?;
            log::Content::ToolResult(ToolResult { call_id: result.call_id, name: function.name, response })
        }
        Type::Confirmation(ConfirmationContent { id, question, decision }) => {
            let approved = decision.map(|decision| decision == Decision::Approval(ApprovalDecision { approved: true }));
            log::Content::Confirmation { id, question, approved }
        }
        Type::Image(image) => log::Content::Media(media::from_image(image)?),
        Type::Audio(audio) => log::Content::Media(media::from_audio(audio)?),
        Type::Document(document) => log::Content::Media(media::from_document(document)?),
        Type::Video(video) => log::Content::Media(media::from_video(video)?),
    })
}

fn to_wire(content: &log::Content) -> Type {
    match content {
        log::Content::Text { text } => Type::Text(TextContent { text: text.clone() }),
        log::Content::Thought { summary, .. } => {
            let part = |text: &String| ThoughtSummaryContent {
                r#type: Some(thought_summary_content::Type::Text(TextContent { text: text.clone() })),
            };
            Type::Thought(ThoughtContent { signature: Vec::new(), summary: summary.iter().map(part).collect() })
        }
        log::Content::ToolCall(call) => Type::ToolCall(ToolCallContent {
            id: call.id.clone(),
            signature: Vec::new(),
            r#type: Some(tool_call_content::Type::FunctionCall(FunctionCallContent {
                name: call.name.clone(),
                arguments: Some(json::to_struct(&call.arguments, "arguments")),
            })),
        }),
        log::Content::ToolResult(result) => Type::ToolResult(ToolResultContent {
            call_id: result.call_id.clone(),
            signature: Vec::new(),
            r#type: Some(tool_result_content::Type::FunctionResult(FunctionResultContent {
                name: result.name.clone(),
                result: Some(function_result_content::Result::Response(json::to_struct(&result.response, "result"))),
            })),
        }),
        log::Content::Confirmation { id, question, approved } => Type::Confirmation(ConfirmationContent {
            id: id.clone(),
            question: question.clone(),
            decision: approved.map(|approved| match approved {
                true => Decision::Approval(ApprovalDecision { approved: true }),
                false => Decision::Decline(DeclineDecision { declined: true }),
            }),
        }),
        log::Content::Media(media) => media::to_wire(media),
    }
}
