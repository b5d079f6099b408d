//! Decodes reply frames so that agents built against any revision of AX's schema are understood.

use ax_core::message::Message;
use ax_proto::executor::{AgentEnd, AgentOutputs, Error, HarnessOutputs, State};
use prost::Message as _;

use super::{Code, Failure};

pub(super) enum Frame {
    Outputs(Vec<Message>),
    End,
}

/// A reply of `AgentService`. AX v0.1.0 has `outputs = 4` and `end = 5`, and later revisions renumber them to 3 and 4.
#[derive(prost::Message)]
pub(super) struct AgentReply {
    #[prost(string, tag = "1")]
    conversation_id: String,
    #[prost(string, tag = "2")]
    exec_id: String,
    /// This field is kept as bytes, because v0.1.0 has `start` here, which deserves a clearer error than the decoder's.
    #[prost(bytes = "vec", optional, tag = "3")]
    renumbered_outputs: Option<Vec<u8>>,
    #[prost(message, optional, tag = "4")]
    outputs_or_renumbered_end: Option<AgentOutputs>,
    #[prost(message, optional, tag = "5")]
    end: Option<AgentEnd>,
}

impl AgentReply {
    /// Decodes the frame. `renumbered` records that the agent has used the later layout. Before that, an empty field 4
    /// could be an empty batch or the end. It is read as an empty batch, which is safe because the stream closes after
    /// a real end.
    pub(super) fn read(self, conversation: &str, exec_id: &str, renumbered: &mut bool) -> Result<Frame, Failure> {
        check_echo("conversation_id", &self.conversation_id, conversation)?;
        check_echo("exec_id", &self.exec_id, exec_id)?;
        match (self.renumbered_outputs, self.outputs_or_renumbered_end, self.end) {
            (Some(bytes), None, None) => {
                *renumbered = true;
                let batch = AgentOutputs::decode(&*bytes)
                    .map_err(|_| Failure::violation("it replied with a `start` frame, or with unreadable outputs"))?;
                outputs(batch.messages)
            }
            (None, Some(batch), None) if *renumbered && batch.messages.is_empty() => Ok(Frame::End),
            (None, Some(batch), None) => outputs(batch.messages),
            (None, None, Some(_)) => Ok(Frame::End),
            _ => Err(neither()),
        }
    }
}

#[derive(prost::Message)]
pub(super) struct HarnessReply {
    #[prost(string, tag = "1")]
    conversation_id: String,
    #[prost(message, optional, tag = "2")]
    outputs: Option<HarnessOutputs>,
    #[prost(message, optional, tag = "3")]
    end: Option<HarnessEnd>,
}

#[derive(prost::Message)]
struct HarnessEnd {
    #[prost(enumeration = "State", tag = "1")]
    state: i32,
    /// This is an encoded `Error` from AX v0.2.0 on, and a string before that.
    #[prost(bytes = "vec", tag = "2")]
    error: Vec<u8>,
}

impl HarnessReply {
    pub(super) fn read(self, conversation: &str) -> Result<Frame, Failure> {
        // AX does not require a harness to repeat the id.
        if !self.conversation_id.is_empty() {
            check_echo("conversation_id", &self.conversation_id, conversation)?;
        }
        match (self.outputs, self.end) {
            (Some(batch), None) => outputs(batch.messages),
            (None, Some(end)) => match end.state() {
                State::Failed => Err(end.failure("failed", Code::UNKNOWN)),
                State::Canceled => Err(end.failure("cancelled its turn", Code::CANCELLED)),
                _ => Ok(Frame::End),
            },
            _ => Err(neither()),
        }
    }
}

impl HarnessEnd {
    fn failure(&self, verb: &str, default: Code) -> Failure {
        // Some plain strings happen to decode as unknown fields. Those do not encode to the same length again, which
        // tells them from a real `Error`.
        let error = Error::decode(&*self.error).ok().filter(|error| error.encoded_len() == self.error.len());
        let Error { code, description } =
            error.unwrap_or_else(|| Error { code: 0, description: String::from_utf8_lossy(&self.error).into() });
        let code = if code == 0 { default } else { Code(tonic::Code::from(code).into()) };
        match description.as_str() {
            "" => Failure::fatal(code, format!("{verb} and gave no reason")),
            _ => Failure::fatal(code, format!("{verb}: {description:?}")),
        }
    }
}

fn outputs(messages: Vec<ax_proto::executor::Message>) -> Result<Frame, Failure> {
    let messages: Result<_, _> = messages.into_iter().map(Message::try_from).collect();
    messages.map(Frame::Outputs).map_err(Failure::violation)
}

fn check_echo(field: &str, got: &str, sent: &str) -> Result<(), Failure> {
    if got == sent {
        return Ok(());
    }
    Err(Failure::violation(format_args!("a reply has the {field} {got:?}, and must repeat the request's {sent:?}")))
}

fn neither() -> Failure {
    Failure::violation("a reply must hold either `outputs` or `end`")
}
