//! `ax approve` and `ax deny`.

use anyhow::{Context, Result};
use ax_core::resource::Kind;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::interrupt::{Finish, Interrupts};
use crate::output::{note, say};
use crate::reference::One;
use crate::text;
use crate::turn::{self, Turn, TurnStop, Verdict};
use crate::view::approval::CLIENT_GONE;

#[derive(clap::Args)]
struct Answer {
    #[command(flatten)]
    run: One,
    /// Answer only the approval with this status.pendingApproval.id [default: whichever is pending]
    #[arg(long)]
    id: Option<String>,
    /// Return once the decision is recorded, and do not follow the turn
    #[arg(short, long)]
    detach: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "Prints what was answered. For a conversation it then follows the rest of the turn, and exits 0 \
    if the turn completes or asks again, and 1 if the turn fails. For a Task it returns at once."
)]
pub(super) struct Args {
    #[command(flatten)]
    answer: Answer,
    /// Also approve every later call of this tool in this conversation
    #[arg(long)]
    always: bool,
}

#[derive(clap::Args)]
pub(super) struct DenyArgs {
    #[command(flatten)]
    answer: Answer,
    /// The reason, which the agent is told
    #[arg(long, value_name = "TEXT")]
    comment: Option<String>,
}

impl DenyArgs {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        self.answer.give(client, Verdict::No(self.comment.unwrap_or_default())).await
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        self.answer.give(client, if self.always { Verdict::Always } else { Verdict::Yes }).await
    }
}

impl Answer {
    async fn give(self, client: &Client, verdict: Verdict) -> Result<Code> {
        let approved = !matches!(verdict, Verdict::No(_));
        let document = self.run.parse()?.get_run(client).await?;
        let (run, status) = (document.pinned(), document.run()?.status);
        let pending = status.pending_approval.filter(|pending| self.id.as_ref().is_none_or(|id| *id == pending.id));
        let id = (self.id.or(pending.as_ref().map(|pending| pending.id.clone())))
            .with_context(|| format!("{} has no pending approval: it is {}", document.reference(), status.phase))?;
        let decided = turn::decide(client, &run, &id, pending.as_ref(), verdict).await?;
        let done = format!("{} {}", document.title(), if approved { "approved" } else { "denied" });
        let mut question = text::exact(&decided.question).trim_end_matches('\n').to_owned();
        if pending.is_some_and(|pending| pending.client_gone) {
            question = format!("{question}\n{CLIENT_GONE}");
        }
        if self.detach || document.kind != Kind::Conversation {
            say!("{done}")?;
            if !decided.question.is_empty() {
                note!("{question}");
            }
            return Ok(exit::DONE);
        }

        let mut interrupts = Interrupts::catch()?;
        note!("{done}:\n{question}");
        let mut turn = Turn::new(client, run.clone(), document.last_seq, document.last_seq);
        Ok(match interrupts.cancelling(client, async { &run }, turn.follow()).await? {
            Finish::Done(stop @ TurnStop::Asks(_)) => {
                note!("The agent asks again.");
                turn.report(&stop);
                exit::DONE
            }
            Finish::Done(stop) => turn.report(&stop),
            Finish::Cancelled | Finish::Abandoned => exit::INTERRUPTED,
        })
    }
}
