//! Prints a conversation's events as readable text.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use ax_core::conversation::{READ, Tool};
use ax_core::egress::Verdict;
use ax_core::event::ConversationEvent::{
    AgentOutput, ApprovedAlways, CallFailed, ChildOutput, Compacted, ContextExceeded, ContextReduced, ModelCalled,
    ModelReplied, SkillsFound, SleepStarted, ToolFinished, ToolsListed, TurnEnded, TurnStarted,
};
use ax_core::event::{CallOutcome, Entry, Event, Reason, SkillList, ToolList};
use ax_core::message::{Content, Message};
use ax_proto::v1::{self, delta};

use super::cause;
use super::draft::{Addition, Draft};
use crate::output;
use crate::text;

/// How much of a tool's result is shown while a turn runs.
const LIVE_LINES: usize = 20;
const LIVE_LINE_LENGTH: usize = 300;
/// How much of a change to a file is shown with its call.
const PREVIEW_LINES: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Style {
    /// The agent's text goes to standard output, and everything else to standard error.
    Live,
    /// Everything goes to standard output, including the user's messages.
    Record,
}

#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    Answer,
    Thought,
    Notice,
}

pub(crate) struct Transcript {
    style: Style,
    /// The kind of text on the current line, if that line has not ended.
    open: Option<TextKind>,
    answer: Draft,
    thought: Draft,
    /// Whether tokens belong to a call that was seen from its start.
    streaming: bool,
    /// The full output of each tool call whose result was shortened for the model.
    long_outputs: HashMap<String, Vec<u8>>,
    /// The sub-agent calls whose text was shown. Their result is the same text, so it is not shown again.
    quoted: HashSet<String>,
}

impl Transcript {
    pub(crate) fn new(style: Style) -> Self {
        let (answer, thought, long_outputs, quoted) = Default::default();
        Self { style, open: None, answer, thought, streaming: false, long_outputs, quoted }
    }

    pub(crate) fn delta(&mut self, delta: &v1::Delta) -> Result<()> {
        let piece = String::from_utf8_lossy(&delta.data);
        match delta.kind() {
            delta::Kind::Text if self.streaming => {
                let addition = self.answer.push(&piece);
                self.add(TextKind::Answer, addition)
            }
            delta::Kind::Thought if self.streaming => {
                let addition = self.thought.push(&piece);
                self.add(TextKind::Thought, addition)
            }
            delta::Kind::Progress => self.notice(piece.trim_end()),
            _ => Ok(()),
        }
    }

    /// Records that tokens were missed, so that the rest of the reply is taken from the log.
    pub(crate) fn gap(&mut self) {
        self.streaming = false;
    }

    pub(crate) fn event(&mut self, entry: &Entry) -> Result<()> {
        let record = self.style == Style::Record;
        match &entry.event {
            Event::Conversation(TurnStarted(start)) if record => self.quote("> ", &start.inputs),
            Event::Conversation(ModelCalled) => {
                self.answer.start_attempt();
                self.thought.start_attempt();
                self.streaming = true;
                Ok(())
            }
            Event::Conversation(ModelReplied { messages, truncated, .. }) => self.reply(messages, *truncated),
            Event::Conversation(AgentOutput { messages, .. }) => {
                public(messages).try_for_each(|content| match content {
                    Content::Text { text } => self.write(TextKind::Answer, text).and_then(|()| self.end_line()),
                    // The approval that follows shows the question.
                    Content::Confirmation { .. } => Ok(()),
                    other => self.notice(&describe(other)),
                })
            }
            Event::Conversation(CallFailed { error, retry_at, .. }) => {
                self.streaming = false;
                let seconds = retry_at.duration_since(entry.time).as_secs_f64().max(0.0);
                self.notice(&format!("[retrying in {seconds:.1}s: {error}]"))
            }
            Event::Output { call: Some(call), data, .. } if record => {
                self.long_outputs.entry(call.clone()).or_default().extend(data.bytes());
                Ok(())
            }
            // The user has the file, so its text would only push the conversation off the screen.
            Event::Conversation(ToolFinished { name, outcome: CallOutcome::Succeeded, output, .. })
                if name == READ && !record =>
            {
                let count = output.matches('\n').count();
                self.notice(&format!("  [{count} line{}]", if count == 1 { "" } else { "s" }))
            }
            Event::Conversation(ContextReduced { error, omitted }) => {
                self.streaming = false;
                self.notice(&format!("[trying again without {}: {error}]", omitted.describe()))
            }
            Event::Conversation(ContextExceeded { .. }) => self.notice("[the history is too long for the model]"),
            Event::Conversation(Compacted { summary, .. }) if record => {
                self.notice(&format!("[the history was compacted to this]\n{summary}"))
            }
            Event::Conversation(Compacted { .. }) => self.notice("[the older history was replaced by a summary]"),
            Event::Conversation(ApprovedAlways { tools }) => {
                self.notice(&format!("[always approved from here on: {}]", text::line(&tools.join(", "))))
            }
            Event::Conversation(ToolFinished { call, outcome, output, exit_code, .. }) => {
                if self.quoted.remove(call) && *outcome == CallOutcome::Succeeded {
                    return Ok(());
                }
                let whole = self.long_outputs.remove(call);
                self.result(&whole.as_deref().map_or(output.into(), String::from_utf8_lossy), *outcome, *exit_code)
            }
            Event::Conversation(ToolsListed(ToolList { problems, .. }) | SkillsFound(SkillList { problems, .. })) => {
                problems.iter().try_for_each(|problem| self.notice(&format!("[{problem}]")))
            }
            Event::Conversation(ChildOutput { call, agent, messages, .. }) => {
                self.quoted.insert(call.clone());
                self.quote(&format!("[{}] ", text::line(agent)), messages)
            }
            Event::ApprovalRequested(asked) if record => {
                self.notice(&format!("Approval needed:\n{}", text::exact(&asked.question).trim_end()))
            }
            Event::ApprovalDecided { approved, comment, .. } if record => {
                self.notice(format!("[{}] {comment}", if *approved { "approved" } else { "denied" }).trim_end())
            }
            Event::Egress { decision, repeats: 0 } if decision.verdict != Verdict::Allowed => {
                self.notice(&format!("[{}]", text::line(&decision.to_string())))
            }
            Event::Interrupted => self.notice("[the server stopped here, and the turn went on after its restart]"),
            Event::Conversation(SleepStarted { until, .. }) => self.notice(&format!("[sleeping until {until:.0}]")),
            // The agent's steps are not shown, so the event's advice to run it again would be the last line of a
            // completed turn.
            Event::Waiting { reason: Reason::AgentDetached, .. } if record => {
                self.notice("[the program that records its steps was not connected here]")
            }
            Event::Waiting { reason, message, .. } if record || *reason == Reason::PullingImage => {
                self.notice(&format!("[{}]", cause(Some(*reason), message)))
            }
            Event::Forked(fork) if record => self.notice(&format!("[forked from {}]", text::line(&fork.source))),
            Event::Conversation(TurnEnded(outcome)) => {
                (self.answer, self.thought, self.streaming) = Default::default();
                match outcome.reason {
                    Some(_) if record => self.notice(&format!("[failed: {}]", cause(outcome.reason, &outcome.message))),
                    _ => self.end_line(),
                }
            }
            _ => Ok(()),
        }
    }

    fn reply(&mut self, messages: &[Message], truncated: bool) -> Result<()> {
        let (mut thought, mut answer, mut others) = (String::new(), String::new(), Vec::new());
        for content in public(messages) {
            match content {
                Content::Text { text } => answer.push_str(text),
                Content::Thought { summary, .. } => thought.push_str(&summary.concat()),
                other => others.push(describe(other)),
            }
        }
        self.streaming = false;
        // Thoughts are not worth showing twice.
        if let more @ Addition::More(_) = self.thought.finish(&thought) {
            self.add(TextKind::Thought, more)?;
        }
        let addition = self.answer.finish(&answer);
        self.add(TextKind::Answer, addition)?;
        self.end_line()?;
        if truncated {
            others.push("[the reply was cut off at the model's output limit]".into());
        }
        others.iter().try_for_each(|line| self.notice(line))
    }

    fn result(&mut self, output: &str, outcome: CallOutcome, exit_code: Option<i32>) -> Result<()> {
        let live = self.style == Style::Live;
        let mut lines = output.lines();
        for line in lines.by_ref().take(if live { LIVE_LINES } else { usize::MAX }) {
            match line.char_indices().nth(LIVE_LINE_LENGTH) {
                Some((end, _)) if live => self.notice(&format!("  {}…", &line[..end]))?,
                _ => self.notice(&format!("  {line}"))?,
            }
        }
        if let more @ 1.. = lines.count() {
            self.notice(&format!("  [{more} more lines; `ax logs` has them all]"))?;
        }
        match (outcome, exit_code) {
            (CallOutcome::Denied, _) => self.notice("  [denied]"),
            (CallOutcome::Unknown, _) => self.notice("  [outcome unknown]"),
            (_, Some(code @ 1..)) => self.notice(&format!("  [exit {code}]")),
            (CallOutcome::Failed, _) => self.notice("  [failed]"),
            (CallOutcome::Succeeded, _) => Ok(()),
        }
    }

    fn quote(&mut self, prefix: &str, messages: &[Message]) -> Result<()> {
        for content in public(messages) {
            describe(content).lines().try_for_each(|line| self.notice(&format!("{prefix}{line}")))?;
        }
        Ok(())
    }

    fn add(&mut self, kind: TextKind, addition: Addition) -> Result<()> {
        match addition {
            Addition::More(text) => self.write(kind, &text),
            Addition::Restart(text) => {
                self.notice("[the text above was a draft; the reply starts again]")?;
                self.write(kind, &text)
            }
        }
    }

    fn notice(&mut self, lines: &str) -> Result<()> {
        if lines.is_empty() { Ok(()) } else { self.write(TextKind::Notice, &format!("{lines}\n")) }
    }

    fn write(&mut self, kind: TextKind, text: &str) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if self.open != Some(kind) {
            self.end_line()?;
            if kind == TextKind::Thought {
                self.put(kind, "Thinking: ")?;
            }
        }
        self.open = (!text.ends_with('\n')).then_some(kind);
        self.put(kind, &text::prose(text))
    }

    pub(crate) fn end_line(&mut self) -> Result<()> {
        self.open.take().map_or(Ok(()), |kind| self.put(kind, "\n"))
    }

    fn put(&self, kind: TextKind, text: &str) -> Result<()> {
        if kind == TextKind::Answer || self.style == Style::Record {
            return output::stdout(text);
        }
        output::stderr(text);
        Ok(())
    }
}

/// Returns the first lines of a change, indented to follow the line that names its file.
fn preview(change: &str) -> String {
    let shown = change
        .lines()
        .take(PREVIEW_LINES)
        .map(|line| format!("\n  {}", text::excerpt(&line.replace('\t', "    "), LIVE_LINE_LENGTH)));
    let more = change.lines().count().saturating_sub(PREVIEW_LINES);
    shown.chain((more > 0).then(|| format!("\n  [{more} more lines]"))).collect()
}

/// Returns the contents of the messages that are not an agent's private state.
pub(crate) fn public(messages: &[Message]) -> impl Iterator<Item = &Content> {
    messages.iter().filter(|message| !message.internal_only).map(|message| &message.content)
}

pub(crate) fn describe(content: &Content) -> String {
    match content {
        Content::Text { text } => text.clone(),
        Content::Thought { summary, .. } if summary.is_empty() => String::new(),
        Content::Thought { summary, .. } => format!("Thinking: {}", summary.join("\n")),
        Content::ToolCall(call) => match Tool::parse(call) {
            Some(Ok(Tool::Bash(bash))) => format!("$ {}", bash.command),
            Some(Ok(Tool::Read(read))) => format!("read {}", text::line(&read.path)),
            Some(Ok(Tool::Write(write))) => format!("write {}{}", text::line(&write.path), preview(&write.preview())),
            Some(Ok(Tool::Edit(edit))) => format!("edit {}{}", text::line(&edit.path), preview(&edit.preview())),
            _ => format!("{}({})", call.name, call.arguments),
        },
        Content::ToolResult(result) => format!("{} returned {}", result.name, result.response),
        Content::Confirmation { approved: Some(true), .. } => "[approved]".into(),
        Content::Confirmation { approved: Some(false), .. } => "[denied]".into(),
        Content::Confirmation { question, .. } => question.clone(),
        Content::Media(media) => {
            let size = media.data.as_ref().map(|data| format!("{} bytes", data.0.len()));
            let kind = if media.mime_type.is_empty() { "media" } else { &media.mime_type };
            format!("[{kind}: {}]", size.or_else(|| media.uri.clone()).unwrap_or_default())
        }
    }
}
