//! Searching a run's output.

use std::sync::Arc;

use ax_core::event::Event;
use ax_core::id::Seq;
use ax_engine::caller::Caller;
use ax_engine::output;
use ax_engine::requests::Requests;
use ax_engine::run::{Follower, Seen};
use ax_engine::search::{LONGEST_TEXT, Match, Search};
use ax_host::FileStore;
use ax_proto::v1::{OutputMatch, SearchOutputRequest};

use super::run_of;
use crate::error::{Result, invalid};
use crate::replies::Outbox;

pub(super) async fn serve(
    requests: Arc<Requests>,
    files: Arc<FileStore>,
    caller: Caller,
    request: SearchOutputRequest,
    outbox: Outbox<OutputMatch>,
) -> Result<()> {
    let SearchOutputRequest { run, text, call, first_in_event } = request;
    if !(1..=LONGEST_TEXT).contains(&text.len()) || text.contains('\n') {
        return Err(invalid(format!("the text to search for is one line of 1 to {LONGEST_TEXT} bytes")));
    }
    let record = run_of(&requests, caller, run.as_ref()).await?;
    let (mut follower, mut search) =
        (Follower::new(&requests.runs, record.id, Seq(0)).await?, Search::new(&text, call));
    let to_wire = |Match { seq, call, line, excerpt }| OutputMatch { seq: seq.0, call, line, excerpt };
    let most = if first_in_event { 1 } else { usize::MAX };
    loop {
        let mut entry = match follower.next().await? {
            Seen::Entry(entry) if entry.seq <= record.last_seq => entry,
            Seen::Delta(_) => continue,
            Seen::Entry(_) | Seen::CaughtUp(_) => break,
        };
        if search.needs_fetch(&entry.event) {
            let mut fetched = entry.clone();
            output::fetch(&files, &record, &mut fetched).await?;
            // Only the stored form of a deleted chunk says how many lines it had.
            if matches!(fetched.event, Event::Output { .. }) {
                entry = fetched;
            }
        }
        for found in search.add(&entry).into_iter().take(most) {
            outbox.send(to_wire(found)).await?;
        }
        // A page of the log may take a while to search, and other requests share this thread.
        tokio::task::yield_now().await;
    }
    for found in search.finish() {
        outbox.send(to_wire(found)).await?;
    }
    Ok(())
}
