//! `ax wait`.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use ax_core::event::ConversationEvent::TurnEnded;
use ax_core::event::{Event, Reason};
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_core::summary::{Phase, Status, Summary};
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{ListRequest, Ref};
use futures::TryStreamExt;
use indicatif::ProgressBar;

use crate::batch;
use crate::client::{self, Change, Client, Document, Follower};
use crate::exit::{self, Code};
use crate::output::{Structured, note, say};
use crate::reference::{Many, Selection};
use crate::status::is_missing;
use crate::text;
use crate::view::columns::cell;
use crate::view::{cause, progress};

const SLOW: Duration = Duration::from_millis(200);
/// How many runs are listed by name for each outcome.
const EXAMPLES: usize = 5;

#[derive(clap::Args)]
#[command(
    after_help = "Waits until each Task or Sandbox, or each conversation's current turn, has ended or asks for an \
    approval. A run that is suspended for another reason is waited for. -l and --all choose from the \
    runs that exist when the command starts, and a selector that matches none is an error.\n\n\
    Exits 0 if all completed, 3 if one waits for an approval, and otherwise 1."
)]
pub(super) struct Args {
    #[command(flatten)]
    runs: Many,
    /// Give up after this long, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
    /// Print the runs as they were last seen [default: counts and reasons]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum WaitState {
    Completed,
    Failed,
    Deleted,
    AwaitingApproval,
    Unfinished,
}

impl WaitState {
    fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Deleted => "deleted",
            Self::AwaitingApproval => "waiting for an approval",
            Self::Unfinished => "unfinished",
        }
    }
}

struct Run {
    document: Document,
    status: Status,
    deleted: bool,
}

impl Run {
    fn new(document: Document) -> Result<Self> {
        Ok(Self { status: document.run()?.status, document, deleted: false })
    }

    fn state(&self) -> WaitState {
        match self.status.phase {
            _ if self.deleted => WaitState::Deleted,
            Phase::Completed => WaitState::Completed,
            Phase::Failed => WaitState::Failed,
            _ if self.status.pending_approval.is_some() => WaitState::AwaitingApproval,
            _ => WaitState::Unfinished,
        }
    }

    fn is_open(&self) -> bool {
        self.state() == WaitState::Unfinished
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let selection = self.runs.explicit()?.of_runs()?;
        let (mut batch, mut timeout) = (None, self.timeout);
        if let Selection::Matching { kind: Kind::Task, selector, .. } = &selection {
            batch = batch::unfinished(client, selector).await?;
        }
        if let Some(batch) = &batch {
            let (began, limit) = (Instant::now(), timeout.as_ref().map_or(Duration::MAX, Span::duration));
            let Ok(waited) = tokio::time::timeout(limit, until_all_exist(client, batch, &selection)).await else {
                bail!("timed out after {}, and {} has not ended", cell(timeout), batch.reference());
            };
            waited?;
            timeout = timeout.map(|_| limit.saturating_sub(began.elapsed()).into());
        }
        let documents = selection.get(client).await?;
        if let Selection::Matching { selector, kind, .. } = &selection
            && documents.is_empty()
            && !selector.is_empty()
        {
            bail!("no {kind} matches {selector:?}");
        }
        let output = self.output.map(|form| (form, &selection));
        let lists = selection.lists(client, &documents);
        until_ended(client, documents, lists, timeout, output).await
    }
}

/// Waits until a batch has made all of its Tasks, which it does as their turn comes, or until one needs an approval.
async fn until_all_exist(client: &Client, batch: &Document, selection: &Selection) -> Result<()> {
    let asks = |change: &Change| match change {
        Change::Seen(task) => task.run().is_ok_and(|run| run.status.pending_approval.is_some()),
        Change::Deleted(_) => false,
    };
    let mut asking = std::pin::pin!(
        client::watch(client, selection.lists(client, &[]), &[]).try_filter(|change| std::future::ready(asks(change)))
    );
    tokio::select! {
        ended = batch::follow(client, batch, Until::Ended) => ended,
        asked = asking.try_next() => asked.map(drop),
    }
}

/// Waits for runs that are all in `lists`, and reports how they ended.
pub(super) async fn until_ended(
    client: &Client,
    documents: Vec<Document>,
    lists: Vec<ListRequest>,
    timeout: Option<Span>,
    output: Option<(Structured, &Selection)>,
) -> Result<Code> {
    let mut runs = documents.into_iter().map(Run::new).collect::<Result<Vec<_>>>()?;
    let bar = ProgressBar::hidden();
    let waiting = async {
        match runs.as_mut_slice() {
            [run] => wait_for_one(client, run).await,
            runs => wait_for_many(client, lists, runs, &bar).await,
        }
    };
    let limit = timeout.as_ref().map_or(Duration::MAX, Span::duration);
    let waited = progress::when_slow(&bar, SLOW, "Waiting".into(), tokio::time::timeout(limit, waiting)).await;

    let timed_out = waited.map_or(Ok(true), |result| result.map(|()| false))?;
    match output {
        Some((form, selection)) => {
            let documents: Vec<_> = runs.iter().map(|run| run.document.clone()).collect();
            super::get::print_structured(form, selection, &documents)?;
        }
        None => summarise(&runs)?,
    }
    if let Some(timeout) = timeout.filter(|_| timed_out) {
        note!("Error: timed out after {timeout}");
    }
    Ok(match runs.iter().map(Run::state).collect::<Vec<_>>() {
        all if all.contains(&WaitState::AwaitingApproval) => exit::AWAITING_APPROVAL,
        all if all.iter().all(|&state| state == WaitState::Completed) => exit::DONE,
        _ => exit::FAILED,
    })
}

/// Follows the run's own log, because a watch would first send every other run.
async fn wait_for_one(client: &Client, run: &mut Run) -> Result<()> {
    let pinned = run.document.pinned();
    let mut follower =
        Follower::new(client, pinned.clone(), run.document.last_seq, Until::Ended).without_stored_output();
    let follow = async {
        let mut reported = None;
        while run.is_open() {
            let Status { phase, reason, message, .. } = &run.status;
            if run.status.is_settled() && reported.replace(*reason) != Some(*reason) {
                note!("{} is {phase}: {}", run.document.reference(), text::line(&cause(*reason, message)));
            }
            let event = follower.next_event().await?.map(|(entry, _)| entry.event);
            if event.as_ref().is_none_or(Summary::is_affected_by) {
                *run = Run::new(client.get(&pinned).await?)?;
            }
            match event {
                // The next turn may have started already.
                Some(Event::Conversation(TurnEnded(outcome))) => {
                    let phase = if outcome.reason.is_some() { Phase::Failed } else { Phase::Completed };
                    run.status =
                        Status { phase, reason: outcome.reason, message: outcome.message, ..Status::default() };
                }
                None => run.deleted = run.is_open(),
                Some(_) => {}
            }
        }
        Ok(())
    };
    match follow.await {
        Err(error) if is_missing(&error) => run.deleted = true,
        result => result?,
    }
    Ok(())
}

async fn wait_for_many(client: &Client, lists: Vec<ListRequest>, runs: &mut [Run], bar: &ProgressBar) -> Result<()> {
    let total = runs.len();
    progress::count(bar, total);
    let mut open: HashMap<Ref, &mut Run> =
        runs.iter_mut().filter(|run| run.is_open()).map(|run| (run.document.pinned(), run)).collect();
    let known: Vec<_> = open.values().map(|run| run.document.clone()).collect();
    let mut changes = client::watch(client, lists, &known);
    loop {
        bar.set_position((total - open.len()) as u64);
        let change = if open.is_empty() { None } else { changes.try_next().await? };
        let (document, deleted) = match change {
            Some(Change::Seen(document)) => (document, false),
            Some(Change::Deleted(document)) => (document, true),
            None => return Ok(()),
        };
        let key = document.pinned();
        if let Some(run) = open.remove(&key) {
            *run = Run { deleted, ..Run::new(document)? };
            if run.is_open() {
                open.insert(key, run);
            }
        }
    }
}

fn summarise(runs: &[Run]) -> Result<()> {
    let mut counts = BTreeMap::from([(WaitState::Completed, 0)]);
    let mut groups: BTreeMap<(WaitState, Option<Reason>), Vec<&Run>> = BTreeMap::new();
    for run in runs {
        *counts.entry(run.state()).or_default() += 1;
        if run.state() != WaitState::Completed {
            groups.entry((run.state(), run.status.reason.filter(|_| !run.deleted))).or_default().push(run);
        }
    }
    let counts: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {}", state.name())).collect();
    say!("{}", counts.join(", "))?;
    for ((state, reason), group) in groups {
        say!("{} ({}):", reason.map_or(state.name().into(), |reason| reason.to_string()), group.len())?;
        for Run { document, status, .. } in group.iter().take(EXAMPLES) {
            let detail = match status.exit_code {
                Some(code) if status.message.is_empty() => format!("exit code {code}"),
                None if document.kind == Kind::Sandbox && state == WaitState::Unfinished => match status.expires_at {
                    Some(time) => format!("it ends at {time:.0}"),
                    None => "it has no ttl, so it never ends by itself".into(),
                },
                None if status.phase == Phase::Running && status.message.is_empty() => match document.run()?.spec {
                    spec if document.kind == Kind::Task && spec.command.is_empty() && spec.profile.image.is_empty() => {
                        "it has no command, so it never ends by itself".into()
                    }
                    _ => "still running".into(),
                },
                _ => text::excerpt(&Vec::from_iter(status.message.lines().map(str::trim)).join("; "), 200),
            };
            say!("{}", format!("  {}   {detail}", document.reference()).trim_end())?;
        }
        if group.len() > EXAMPLES {
            say!("  and {} more", group.len() - EXAMPLES)?;
        }
    }
    Ok(())
}
