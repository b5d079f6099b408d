//! The client's side of a batch: reading its data set, filling in each case's fields, sending it, and following it.

mod dataset;
pub(crate) mod fields;
mod hidden;
pub(crate) mod manifest;
mod submit;
mod table;

use anyhow::{Result, bail};
use ax_core::batch::LABEL;
use ax_core::event::Reason;
use ax_core::summary::{Phase, Progress};
use ax_proto::v1::Ref;
use ax_proto::v1::follow_request::Until;
use indicatif::ProgressBar;
use tokio::sync::SetOnce;

pub(crate) use self::dataset::Record;
pub(crate) use self::hidden::{VerifierFlags, upload_for_regrading};
pub(crate) use self::submit::{Definition, Sandbox};
use crate::client::{Client, Document, Follower};
use crate::exit::{self, Code};
use crate::interrupt::{Finish, Interrupts};
use crate::output::{note, say};
use crate::text;
use crate::view::results::Report;
use crate::view::{cause, progress};

/// The most attempts whose scores are listed when a batch ends.
const LISTED: u64 = 100;

/// Awaits the request `start`, and then follows its batch unless `detach` is set. Ctrl-C cancels the batch.
pub(crate) async fn start_and_follow(
    client: &Client,
    start: impl Future<Output = Result<Document>>,
    detach: bool,
) -> Result<Code> {
    if detach {
        say!("{}", start.await?.metadata.name)?;
        return Ok(exit::DONE);
    }
    client.stub().await?;
    let (mut interrupts, pinned) = (Interrupts::catch()?, SetOnce::<Ref>::new());
    let work = async {
        let batch = start.await?;
        pinned.set(batch.pinned())?;
        let (name, attempts) = (&batch.metadata.name, batch.run()?.status.progress.unwrap_or_default().attempts);
        note!(
            "Batch {name}: {attempts} attempts. See `{}`, or select them with -l {LABEL}={name}",
            client.hint(&["results", name])
        );
        follow(client, &batch, Until::Settled).await?;
        report(client, &batch).await
    };
    match interrupts.cancelling(client, pinned.wait(), work).await? {
        Finish::Done(code) => Ok(code),
        Finish::Cancelled | Finish::Abandoned => Ok(exit::INTERRUPTED),
    }
}

/// Shows a bar with the score so far, until the batch has ended or is settled.
pub(crate) async fn follow(client: &Client, batch: &Document, until: Until) -> Result<()> {
    let (bar, mut so_far) = (ProgressBar::hidden(), batch.run()?.status.progress.unwrap_or_default());
    let following = async {
        let mut follower = Follower::new(client, batch.pinned(), batch.last_seq, until);
        progress::count(&bar, 0);
        loop {
            bar.set_length(so_far.attempts);
            bar.set_position(so_far.ended);
            bar.set_message(caption(&so_far));
            let Some((entry, _)) = follower.next_event().await? else { return Ok(()) };
            so_far.apply(&entry.event);
        }
    };
    progress::when_slow(&bar, std::time::Duration::from_millis(200), String::new(), following).await
}

fn caption(Progress { failed, scored, score_sum, .. }: &Progress) -> String {
    let score = match scored {
        0 => "Waiting".into(),
        count => format!("Score {:.3}", score_sum / *count as f64),
    };
    if *failed == 0 { score } else { format!("{score}, {failed} failed") }
}

/// Prints how a batch went. A low score is no failure, but an attempt with no score is.
async fn report(client: &Client, batch: &Document) -> Result<Code> {
    let status = client.get(&batch.pinned()).await?.run()?.status;
    let why = text::prose(&cause(status.reason, &status.message)).to_string();
    match (status.phase, status.reason) {
        (Phase::Suspended, _) => bail!("{} is suspended: {why}", batch.reference()),
        (_, None | Some(Reason::Error | Reason::Cancelled)) => {}
        _ => bail!("{}: {why}", batch.reference()),
    }
    let so_far = status.progress.unwrap_or_default();
    let mut report = Report::new(so_far.scored > 0 && so_far.attempts <= LISTED);
    let totals = client.results(&batch.pinned(), |row| report.add(row)).await?;
    report.finish(&totals)?;
    Ok(if status.phase == Phase::Completed { exit::DONE } else { exit::FAILED })
}

/// The batch that `selector` has the label of, if it has not ended. It will make more Tasks that match.
pub(crate) async fn unfinished(client: &Client, selector: &str) -> Result<Option<Document>> {
    let named = |term: &str| {
        Some(term.trim().strip_prefix(LABEL)?.trim_start().strip_prefix('=')?.trim_matches(['=', ' ']).to_owned())
    };
    let Some(name) = selector.split(',').find_map(named) else { return Ok(None) };
    let task = Ref { atespace: client.atespace(), kind: "task".into(), name, ..Ref::default() };
    let is_unfinished =
        |batch: &Document| batch.run().is_ok_and(|run| run.status.progress.is_some() && !run.status.phase.is_ended());
    // The label may be one of the user's own, and need not be a Task's name at all.
    Ok(client.get(&task).await.ok().filter(is_unfinished))
}
