//! A batch's results, as a table of attempts and the totals below it.

use std::collections::BTreeMap;

use anyhow::Result;
use ax_core::batch::{Row, Totals};
use ax_core::budget::Spend;

use super::columns::{cell, dollars};
use super::table::{Table, row};
use crate::output::{self, say};
use crate::text;

/// How many attempts are listed by name for each reason of failure.
const EXAMPLES: usize = 5;
/// How many rows are gathered before they are printed, so that their columns line up.
const PAGE: usize = 1000;

pub(crate) struct Report {
    /// None if only the totals are printed.
    table: Option<Table>,
    rows: Vec<Vec<String>>,
    examples: BTreeMap<String, Vec<String>>,
}

/// Formats a score with no more than three decimals.
pub(crate) fn number(value: f64) -> String {
    format!("{value:.3}").trim_end_matches('0').trim_end_matches('.').into()
}

pub(crate) fn with_error(mean: Option<f64>, error: Option<f64>) -> String {
    let error = cell(error.map(|error| format!(" ± {error:.3} (standard error)")));
    cell(mean.map(|mean| format!("{mean:.3}{error}")))
}

impl Report {
    pub(crate) fn new(has_table: bool) -> Self {
        let headings = row(&["CASE", "ATTEMPT", "TASK", "OUTCOME", "SCORE", "TIME", "TOKENS", "COST"]);
        Self { table: has_table.then(Table::default), rows: vec![headings], examples: BTreeMap::new() }
    }

    pub(crate) fn add(&mut self, row: Row) -> Result<()> {
        let failure = row.failure();
        if let Some(examples) = failure.map(|reason| self.examples.entry(reason).or_default())
            && examples.len() < EXAMPLES
        {
            let detail = match (
                row.error.as_ref().filter(|_| row.verifier.is_some() || row.message.is_empty()),
                row.exit_code,
            ) {
                (None, Some(code)) if row.message.is_empty() => format!("exit code {code}"),
                (error, _) => Vec::from_iter(error.unwrap_or(&row.message).lines().map(str::trim)).join("; "),
            };
            let task = row.verifier.as_ref().filter(|_| row.error.is_some()).or(row.task.as_ref());
            let name = task.map_or_else(|| format!("case {}", row.index), |task| format!("task/{task}"));
            examples.push(format!("  {name}   {}", text::excerpt(&detail, 200)).trim_end().into());
        }
        if self.table.is_some() {
            let tokens = row.prompt_tokens + row.completion_tokens;
            self.rows.push(vec![
                row.id.map_or_else(|| row.index.to_string(), |id| text::excerpt(&id, 60)),
                row.attempt.to_string(),
                cell(row.task),
                row.reason.map_or_else(|| row.phase.to_string(), |reason| reason.to_string()),
                if row.error.is_some() { "error".into() } else { cell(row.score.map(number)) },
                cell(row.seconds.map(|seconds| format!("{seconds:.1}s"))),
                cell((tokens > 0).then_some(tokens)),
                dollars(Spend { cost_usd: row.cost_usd, ..Spend::default() }),
            ]);
        }
        if self.rows.len() >= PAGE { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        self.table.iter_mut().try_for_each(|table| output::stdout(table.render(&rows)))
    }

    pub(crate) fn finish(mut self, totals: &Totals) -> Result<()> {
        self.flush()?;
        self.table.iter().try_for_each(|_| say!(""))?;
        let others = [(totals.failed, "failed"), (totals.unfinished, "unfinished"), (totals.errors, "with no score")];
        let others = others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}"));
        say!("{} completed{}", totals.completed, String::from_iter(others))?;
        for (reason, count) in &totals.failures {
            let examples = self.examples.remove(reason).unwrap_or_default();
            say!("{reason} ({count}):\n{}", examples.join("\n"))?;
            if *count > examples.len() as u64 {
                say!("  and {} more", count - examples.len() as u64)?;
            }
        }
        if totals.mean.is_some() {
            say!("mean {}, from {} scores", with_error(totals.mean, totals.standard_error), totals.scored)?;
            let most = totals.pass_at.len();
            let is_usual = |k: u32| k <= 5 || [8, 10, 16, 32, 64, 100].contains(&k) || k as usize == most;
            let shown = totals.pass_at.iter().filter(|(k, _)| is_usual(**k));
            say!("{}", Vec::from_iter(shown.map(|(k, chance)| format!("pass@{k} {chance:.3}"))).join("   "))?;
        }
        if totals.spend.model_calls > 0 && (self.table.is_some() || totals.mean.is_some()) {
            let spent = format!(
                "{} model calls   {} tokens   {}",
                totals.spend.model_calls,
                totals.spend.tokens(),
                dollars(totals.spend)
            );
            say!("{}", spent.trim_end())?;
        }
        Ok(())
    }
}
