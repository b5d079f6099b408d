//! `ax events`.

use anyhow::Result;
use ax_core::event::ConversationEvent::{AgentOutput, ChildOutput, ModelReplied, TurnEnded, TurnStarted};
use ax_core::event::Event;
use ax_core::event::JobEvent::{Ended, ModelChosen};
use ax_core::event::SandboxEvent::{CommandFinished, CommandStarted, FilesEdited, RewindRequested, Rewound};
use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested, OccurrenceEnded, RequestAnswered, RequestSent};
use ax_core::message::Message;
use ax_proto::v1::follow_request::Until;
use serde_json::{Map, Value};

use crate::client::{Client, Follower};
use crate::exit::{self, Code};
use crate::output::{Lines, say};
use crate::reference::One;
use crate::text;
use crate::view::columns::cell;
use crate::view::{cause, sandbox, transcript};

const LONGEST_DETAIL: usize = 120;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    reading: Reading,
}

// The arguments of the commands that read a log.
#[derive(clap::Args)]
pub(super) struct Reading {
    #[command(flatten)]
    pub(super) run: One,
    /// Go on until the Task or the Sandbox ends; a conversation is followed until Ctrl-C
    #[arg(short, long)]
    pub(super) follow: bool,
    /// Start after this event
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    pub(super) after: u64,
    /// The form of the output; json is one event a line [default: text]
    #[arg(short, long, value_name = "FORMAT")]
    pub(super) output: Option<Lines>,
}

impl Reading {
    pub(super) fn until(&self) -> Until {
        if self.follow { Until::Ended } else { Until::Now }
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let run = self.reading.run.parse()?.get_run(client).await?.pinned();
        let mut follower = Follower::new(client, run, self.reading.after, self.reading.until()).without_stored_output();
        let as_json = self.reading.output.is_some();
        if !as_json {
            print_row("SEQ", "TIME", "TYPE", "DETAIL")?;
        }
        while let Some((entry, json)) = follower.next_event().await? {
            if as_json {
                say!("{json}")?;
                continue;
            }
            let fields: Map<String, Value> = serde_json::from_str(&json)?;
            let kind = fields.get("type").and_then(Value::as_str).unwrap_or_default();
            let by = entry.by.as_ref().map(|by| format!("[{by}] ")).unwrap_or_default();
            let detail = text::excerpt(&(by + &detail(&entry.event, &fields)), LONGEST_DETAIL);
            print_row(&entry.seq.to_string(), &format!("{:.3}", entry.time), kind, &detail)?;
        }
        Ok(exit::DONE)
    }
}

/// Prints one row. The widths are fixed because rows are printed as they arrive.
fn print_row(seq: &str, time: &str, kind: &str, detail: &str) -> Result<()> {
    say!("{}", format!("{seq:<5}   {time:<24}   {kind:<18}   {detail}").trim_end())
}

fn detail(event: &Event, fields: &Map<String, Value>) -> String {
    let said =
        |messages: &[Message]| transcript::public(messages).map(transcript::describe).collect::<Vec<_>>().join(" ");
    match event {
        Event::Created(creation) => text::command(&creation.spec.command),
        Event::Preparing { reference, message, .. } => format!("{reference}: {message}"),
        Event::Output { data, .. } => String::from_utf8_lossy(data.bytes()).into(),
        Event::Conversation(TurnStarted(start)) => format!("{}: {}", start.agent.id(), said(&start.inputs)),
        Event::Conversation(ModelReplied { messages, .. } | AgentOutput { messages, .. }) => said(messages),
        Event::Conversation(ChildOutput { agent, messages, .. }) => format!("{agent}: {}", said(messages)),
        Event::Egress { decision, repeats: 0 } => decision.to_string(),
        Event::Egress { decision, repeats } => format!("{repeats} more: {decision}"),
        Event::Job(ModelChosen(settings)) => format!("{} at {}", settings.model, settings.base_url),
        Event::Task(ModelRequested { request, .. } | RequestSent(request)) => {
            format!("{} {} {}", request.method, request.url, request.model)
        }
        Event::Task(ModelAnswered(answer)) => {
            let (status, usage) = (cell(answer.reply.as_ref().map(|reply| reply.status)), answer.usage);
            let tokens = format!(
                "{}{}+{}",
                if answer.estimated { "about " } else { "" },
                usage.prompt_tokens,
                usage.completion_tokens
            );
            format!("request={} status={status} tokens={tokens} {}", answer.request, answer.error)
        }
        Event::Task(RequestAnswered { request, reply }) => format!("request={request} status={}", reply.status),
        Event::Sandbox(CommandStarted(command)) => sandbox::command_line(&command.argv, &command.script),
        Event::Sandbox(CommandFinished(result)) => sandbox::outcome(result),
        Event::Sandbox(FilesEdited(edit)) => sandbox::edit(edit),
        Event::Sandbox(RewindRequested(rewind) | Rewound(rewind)) => format!("to {}", rewind.to),
        Event::ApprovalRequested(asked) => asked.question.clone(),
        Event::Waiting { reason, message, .. } => cause(Some(*reason), message),
        Event::Job(Ended(outcome))
        | Event::Task(OccurrenceEnded(outcome))
        | Event::Conversation(TurnEnded(outcome)) => {
            if outcome.reason.is_none() {
                "Completed".into()
            } else {
                cause(outcome.reason, &outcome.message)
            }
        }
        _ => {
            let own = fields.iter().filter(|(key, _)| !matches!(key.as_str(), "seq" | "time" | "by" | "type"));
            let pair = |(key, value): (&String, &Value)| match value {
                Value::String(text) => format!("{key}={text}"),
                other => format!("{key}={other}"),
            };
            own.map(pair).collect::<Vec<_>>().join(" ")
        }
    }
}
