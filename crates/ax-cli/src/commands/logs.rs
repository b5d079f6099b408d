//! `ax logs`.

mod calls;
mod many;
mod window;

use std::path::PathBuf;

use anyhow::Result;
use ax_core::event::ConversationEvent::{AgentOutput, ChildOutput, ModelReplied, ToolFinished, TurnStarted};
use ax_core::event::SandboxEvent::{CommandFinished, CommandStarted, FilesEdited, ProcessesLost, Rewound};
use ax_core::event::{Entry, Event};
use ax_core::resource::Kind;

use self::window::{Reader, Window};
use crate::client::Client;
use crate::each::Each;
use crate::exit::{self, Code, usage};
use crate::output::{self, note, say};
use crate::view::sandbox::Commentary;
use crate::view::transcript::{Style, Transcript};

#[derive(clap::Args)]
#[command(mut_arg("words", |words| words.required(false).required_unless_present("selector").conflicts_with("selector")))]
#[command(
    after_help = "A Task's output goes to the stream that the Task wrote it to. A conversation's transcript has \
    its tools' output whole. For a Sandbox, standard error also gets a line for each command, \
    failure, file edit and rewind, so `ax logs NAME 2>&1` is the whole transcript.\n\n\
    With -l, each Task's output is printed in turn, with [NAME] before each line, or with `task` in each \
    object of JSON. With -f as well, 128 Tasks are followed at once. --to writes the output byte for byte, and \
    TASK.err only where there is any."
)]
pub(super) struct Args {
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    each: Each,
    /// With -l: write TASK.out and TASK.err, or with -o json TASK.jsonl, into this folder
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
    /// Show a Task's model calls as a transcript, in place of its output
    #[arg(long, conflicts_with_all = ["selector", "tail", "output"])]
    transcript: bool,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        if self.each.is_set() {
            return many::show(client, &self.each.tasks(client).await?, &self.window, self.to.as_deref()).await;
        }
        if self.to.is_some() {
            return Err(usage("--to goes with -l; for one run, redirect the output"));
        }
        let run = self.window.reading.run.parse()?.get_run(client).await?;
        if self.transcript && run.kind != Kind::Conversation {
            return calls::show(client, &run, &self.window).await;
        }
        let (mut reader, mut transcript) =
            (Reader::open(client, &run, &self.window).await?, Transcript::new(Style::Record));
        let (mut commentary, mut is_mid_line) = (Commentary::default(), false);
        while let Some(entry) = reader.next().await? {
            match &entry.event {
                _ if self.window.is_json() => {
                    if let Some(entry) = visible_output(entry) {
                        say!("{}", serde_json::to_string(&entry)?)?;
                    }
                }
                Event::OutputDropped { bytes } => note!("[ax: {}]", crate::view::gap(*bytes)),
                _ if run.kind == Kind::Conversation => transcript.event(&entry)?,
                Event::Output { stream, data, .. } => {
                    is_mid_line = !data.bytes().ends_with(b"\n");
                    output::relay(*stream, data.bytes())?;
                }
                Event::Sandbox(event) => {
                    if let Some(line) = commentary.line(event) {
                        note!("{}{line}", if std::mem::take(&mut is_mid_line) { "\n" } else { "" });
                    }
                }
                _ => {}
            }
        }
        Ok(exit::DONE)
    }
}

/// Returns the entry without an agent's private state, or `None` if it holds no message or output.
fn visible_output(mut entry: Entry) -> Option<Entry> {
    let messages = match &mut entry.event {
        Event::Output { .. }
        | Event::OutputStored(_)
        | Event::OutputDropped { .. }
        | Event::Sandbox(CommandStarted(_) | CommandFinished(_) | FilesEdited(_) | Rewound(_) | ProcessesLost)
        | Event::Conversation(ToolFinished { .. }) => {
            return Some(entry);
        }
        Event::Conversation(TurnStarted(start)) => &mut start.inputs,
        Event::Conversation(
            ModelReplied { messages, .. } | AgentOutput { messages, .. } | ChildOutput { messages, .. },
        ) => messages,
        _ => return None,
    };
    messages.retain(|message| !message.internal_only);
    (!messages.is_empty()).then_some(entry)
}
