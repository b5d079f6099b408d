//! `ax run --each`: one Task for each line of a file.

use std::io::Read;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ax_core::batch;
use ax_core::event::Reason;
use ax_core::message::MAX_MESSAGE_BYTES;
use ax_core::resource::Kind;
use ax_core::summary::Phase;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{CreateTaskRequest, Ref, StartBatchRequest};
use tokio::sync::SetOnce;

use crate::client::{Client, Document, Follower};
use crate::commands::wait;
use crate::exit::{self, Code, usage};
use crate::interrupt::{Finish, Interrupts};
use crate::output::{note, say};
use crate::reference::Selection;
use crate::text;
use crate::view::cause;

#[derive(clap::Args)]
pub(super) struct Flags {
    /// Run one Task for each line of this file, or of -, with AX_INPUT and AX_INDEX. Under the same --name again, it
    /// does only what has not completed
    #[arg(long, value_name = "FILE")]
    each: Option<PathBuf>,
    /// With --each: how many run at once
    #[arg(long, value_name = "N", requires = "each", default_value = "8")]
    parallel: NonZeroU32,
}

impl Flags {
    /// Reads the file of `--each`. Returns `None` if that flag is not set.
    pub(super) fn read(&self) -> Result<Option<StartBatchRequest>> {
        let Some(path) = &self.each else { return Ok(None) };
        let text = read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        let inputs: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).map(String::from).collect();
        batch::check_inputs(&inputs).map_err(|why| usage(format!("{}: {why}", path.display())))?;
        Ok(Some(StartBatchRequest { task: None, inputs, parallel: self.parallel.get() }))
    }
}

fn read_text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let text = std::io::read_to_string(source.take(MAX_MESSAGE_BYTES as u64 + 1))?;
    if text.len() > MAX_MESSAGE_BYTES {
        bail!("it is over {} MiB, the limit of one message", MAX_MESSAGE_BYTES >> 20);
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub(super) async fn run(
    client: &Client,
    batch: StartBatchRequest,
    task: CreateTaskRequest,
    detach: bool,
) -> Result<Code> {
    let request = StartBatchRequest { task: Some(task), ..batch };
    let start = async { Document::try_from(client.call(async |ax| ax.start_batch(request.clone()).await).await?) };
    if detach {
        say!("{}", start.await?.metadata.name)?;
        return Ok(exit::DONE);
    }
    client.stub().await?;
    let (mut interrupts, pinned) = (Interrupts::catch()?, SetOnce::<Ref>::new());
    let work = async {
        let batch = start.await?;
        pinned.set(batch.pinned())?;
        follow(client, &batch).await
    };
    match interrupts.cancelling(client, pinned.wait(), work).await? {
        Finish::Done(code) => Ok(code),
        Finish::Cancelled | Finish::Abandoned => Ok(exit::INTERRUPTED),
    }
}

async fn follow(client: &Client, batch: &Document) -> Result<Code> {
    let selector = format!("{}={}", batch::LABEL, batch.metadata.name);
    let selection = Selection::Matching { kind: Kind::Task, selector: selector.clone(), all_atespaces: false };
    let cases = selection.get(client).await?;
    let done = cases.iter().filter(|case| case.run().is_ok_and(|run| run.status.phase == Phase::Completed)).count();
    note!(
        "Batch {}: {} cases, {done} of them completed. Select them with -l {selector}",
        batch.metadata.name,
        cases.len()
    );

    let settled = async {
        let mut follower = Follower::new(client, batch.pinned(), batch.last_seq, Until::Settled);
        while follower.next_event().await?.is_some() {}
        let status = client.get(&batch.pinned()).await?.run()?.status;
        let why = text::prose(&cause(status.reason, &status.message)).to_string();
        match (status.phase, status.reason) {
            (Phase::Suspended, _) => bail!("{} is suspended: {why}", batch.reference()),
            (_, None | Some(Reason::Error | Reason::Cancelled)) => Ok(()),
            _ => bail!("{}: {why}", batch.reference()),
        }
    };
    let ended = wait::until_ended(client, cases, selection.lists(client, &[]), None, None);
    tokio::try_join!(ended, settled).map(|(code, ())| code)
}
