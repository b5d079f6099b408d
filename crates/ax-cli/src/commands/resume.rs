//! `ax resume`.

use anyhow::{Result, bail};
use ax_core::event::Reason;
use ax_core::spec::Budget;
use ax_core::summary::Phase;

use crate::client::Client;
use crate::exit::Code;
use crate::reference::Many;
use crate::view::cause;

#[derive(clap::Args)]
#[command(
    after_help = "A suspended Task's command starts again on its files. Any other suspended run goes on from where \
    it waits."
)]
pub(super) struct Args {
    #[command(flatten)]
    runs: Many,
    /// A new limit on tokens, modelCalls, costUSD or timeout. It includes what is already spent
    #[arg(long, value_name = "K=V", value_parser = Budget::parse, value_delimiter = ',')]
    budget: Vec<Budget>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let selection = self.runs.explicit()?.of_runs()?;
        let budget = budget_json(&self.budget)?;
        client.add_model_keys().await?;
        super::act_on_each(client, &selection, async |run| {
            let resumed = client.resume_with(&run.pinned(), budget.clone()).await?;
            let (before, status) = (run.run()?.status, resumed.run()?.status);
            let is_waiting = before.phase == Phase::Suspended && before.reason != Some(Reason::Scheduled);
            match status.phase {
                _ if !budget.is_empty() && !is_waiting => Ok("budget set".into()),
                _ if before.reason == Some(Reason::Scheduled) => {
                    Ok("unchanged (it waits for its next occurrence)".into())
                }
                _ if resumed.last_seq > run.last_seq && before.phase != Phase::Running => Ok("resumed".into()),
                Phase::Suspended => bail!("{} still waits: {}", run.reference(), cause(status.reason, &status.message)),
                phase => Ok(format!("unchanged ({phase})")),
            }
        })
        .await
    }
}

/// Returns the values of `--budget` as a request's `budget_json`.
pub(super) fn budget_json(limits: &[Budget]) -> Result<String> {
    let budget = limits.iter().fold(Budget::default(), Budget::changed);
    Ok(if limits.is_empty() { String::new() } else { serde_json::to_string(&budget)? })
}
