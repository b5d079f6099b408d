//! Handles Ctrl-C for the commands that respond to it by cancelling their run.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use ax_proto::v1::Ref;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::client::Client;
use crate::output::note;

/// How long to wait for a cancelled run's last output.
const FINAL_OUTPUT_WAIT: Duration = Duration::from_secs(2);

/// Catches SIGINT. Once this has been created, SIGINT no longer ends the process.
pub(crate) struct Interrupts(Signal);

pub(crate) enum Finish<T> {
    Done(T),
    Cancelled,
    /// A second interrupt came before the run had stopped.
    Abandoned,
}

impl Interrupts {
    pub(crate) fn catch() -> Result<Self> {
        Ok(Self(signal(SignalKind::interrupt())?))
    }

    pub(crate) async fn next(&mut self) {
        self.0.recv().await;
    }

    /// Awaits `work`. On Ctrl-C, it waits for `run` to identify the run, and then cancels that run.
    pub(crate) async fn cancelling<T>(
        &mut self,
        client: &Client,
        run: impl Future<Output = &Ref>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Finish<T>> {
        tokio::pin!(work, run);
        tokio::select! {
            result = &mut work => return result.map(Finish::Done),
            () = self.next() => {}
        }
        // A terminal has just echoed ^C.
        let fresh_line = if io::stderr().is_terminal() { "\n" } else { "" };
        note!("{fresh_line}Cancelling; interrupt again to leave at once.");
        let stop = async {
            let run = tokio::select! {
                biased;
                run = &mut run => run,
                // The work ended before a run was created, so there is nothing to cancel.
                result = &mut work => return result.map(|_| Finish::Cancelled),
            };
            let cancel = client.cancel(run);
            tokio::pin!(cancel);
            tokio::select! {
                // The run must still be cancelled if the work ends first, as when the same Ctrl-C kills the reader of a
                // pipe.
                _ = &mut work => drop(cancel.await?),
                cancelled = &mut cancel => {
                    cancelled?;
                    let _ = tokio::time::timeout(FINAL_OUTPUT_WAIT, work).await;
                }
            }
            Ok(Finish::Cancelled)
        };
        tokio::select! {
            finish = stop => finish,
            () = self.next() => Ok(Finish::Abandoned),
        }
    }
}
