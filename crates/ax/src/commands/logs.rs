//! `ax logs`.

mod many;

use std::path::PathBuf;

use anyhow::Result;
use ax_core::event::{Entry, Event};
use ax_core::resource::Kind;

use super::events::Reading;
use crate::client::{Client, Follower, Update};
use crate::each::Each;
use crate::exit::{self, Code, usage};
use crate::output::{self, note, say};
use crate::view::transcript::{Style, Transcript};

#[derive(clap::Args)]
#[command(mut_arg("words", |words| words.required(false).required_unless_present("selector").conflicts_with("selector")))]
pub(super) struct Args {
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    each: Each,
    /// With -l: write TASK.out and TASK.err, or with -o json TASK.jsonl, into this folder
    #[arg(long, value_name = "FOLDER")]
    to: Option<PathBuf>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        if self.each.is_set() {
            return many::show(client, &self.each.tasks(client).await?, &self.reading, self.to.as_deref()).await;
        }
        if self.to.is_some() {
            return Err(usage("--to goes with -l; for one run, redirect the output"));
        }
        let (kind, mut follower) = self.reading.open(client).await?;
        if self.reading.output.is_some() {
            while let Some((entry, _)) = follower.next_event().await? {
                if let Some(entry) = spoken(entry) {
                    say!("{}", serde_json::to_string(&entry)?)?;
                }
            }
        } else if kind == Kind::Task {
            relay_output(follower.with_deltas()).await?;
        } else {
            let mut transcript = Transcript::new(Style::Record);
            while let Some((entry, _)) = follower.next_event().await? {
                transcript.event(&entry)?;
            }
        }
        Ok(exit::DONE)
    }
}

/// Past the log's limit output comes as deltas, which do not wait for a reader. So the end that is kept is shown too.
async fn relay_output(mut follower: Follower<'_>) -> Result<()> {
    let mut is_live = false;
    loop {
        match follower.next().await? {
            Update::Event { entry, .. } => match entry.event {
                Event::Output { stream, data, .. } => output::relay(stream, data.bytes())?,
                Event::OutputDropped { bytes } => {
                    let repeats = if std::mem::take(&mut is_live) { "; the end that it kept is repeated" } else { "" };
                    note!("[{bytes} bytes of output were past the log's limit{repeats}]");
                }
                _ => {}
            },
            Update::Delta(delta) => {
                let Some(stream) = output::stream_of(&delta) else { continue };
                if !std::mem::replace(&mut is_live, true) {
                    note!("[the log is full: output is now shown live, and has gaps if it comes too fast]");
                }
                output::relay(stream, &delta.data)?;
            }
            Update::Gap => {}
            Update::End(_) => return Ok(()),
        }
    }
}

/// The entry without an agent's private state, if it holds something that was said or printed.
fn spoken(mut entry: Entry) -> Option<Entry> {
    let messages = match &mut entry.event {
        Event::Output { .. } | Event::OutputDropped { .. } | Event::ToolFinished { .. } => return Some(entry),
        Event::TurnStarted(start) => &mut start.inputs,
        Event::ModelReplied { messages, .. }
        | Event::AgentOutput { messages, .. }
        | Event::ChildOutput { messages, .. } => messages,
        _ => return None,
    };
    messages.retain(|message| !message.internal_only);
    (!messages.is_empty()).then_some(entry)
}
