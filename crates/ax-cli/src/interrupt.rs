//! Ctrl-C, for commands that answer it by cancelling their run.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use ax_proto::v1::Ref;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::client::Client;
use crate::output::note;

/// How long a cancelled run's last output may take to be shown.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// From its creation on, SIGINT no longer ends the process.
pub(crate) struct Interrupts(Signal);

pub(crate) enum Finish<T> {
    Undisturbed(T),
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

    /// Does `work`. An interrupt cancels the run, as soon as `run` says which it is.
    pub(crate) async fn cancelling<T>(
        &mut self,
        client: &Client,
        run: impl Future<Output = &Ref>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Finish<T>> {
        tokio::pin!(work, run);
        tokio::select! {
            result = &mut work => return result.map(Finish::Undisturbed),
            () = self.next() => {}
        }
        // A terminal has just echoed ^C.
        let fresh_line = if io::stderr().is_terminal() { "\n" } else { "" };
        note!("{fresh_line}Cancelling; interrupt again to leave at once.");
        let stop = async {
            let run = tokio::select! {
                biased;
                run = &mut run => run,
                // The work ended before there was a run, so its error is all there is to tell.
                result = &mut work => return result.map(|_| Finish::Cancelled),
            };
            let cancel = client.cancel(run);
            tokio::pin!(cancel);
            tokio::select! {
                // Whatever ended the work, such as a reader that the same Ctrl-C killed, the run must still stop.
                _ = &mut work => drop(cancel.await?),
                cancelled = &mut cancel => {
                    cancelled?;
                    let _ = tokio::time::timeout(LAST_WORDS, work).await;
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
