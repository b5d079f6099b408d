//! Compares two batches case by case.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ax_core::batch::{Totals, mean_and_error};
use ax_proto::v1::Ref;
use serde::Serialize;
use serde_json::json;

use super::{Format, as_text, print_csv};
use crate::client::Client;
use crate::output::{self, Structured, say};
use crate::view::results::{number, with_error};
use crate::view::table::{Table, row};

struct Case {
    index: u64,
    id: Option<String>,
    digest: String,
    scores: Vec<f64>,
}

#[derive(Serialize)]
struct Change {
    index: u64,
    id: Option<String>,
    before: f64,
    after: f64,
}

/// The cases that have a score.
async fn cases_of(client: &Client, batch: &Ref) -> Result<(Vec<Case>, Totals)> {
    let mut cases: Vec<Case> = Vec::new();
    let totals = client.results(batch, |row| {
        if cases.last().is_none_or(|case| case.index != row.index) {
            cases.push(Case { index: row.index, id: row.id, digest: row.digest, scores: Vec::new() });
        }
        cases.last_mut().into_iter().for_each(|case| case.scores.extend(row.score));
        Ok(())
    });
    let totals = totals.await?;
    cases.retain(|case| !case.scores.is_empty());
    ensure!(!cases.is_empty(), "{} has no scores; grade it with `ax verify`", batch.name);
    Ok((cases, totals))
}

pub(super) async fn print(client: &Client, first: &Ref, second: &Ref, format: Option<Format>) -> Result<()> {
    let ((earlier, totals_before), (later, totals_after)) =
        (cases_of(client, first).await?, cases_of(client, second).await?);
    // Cases are the same if their ids are or, where a batch has no ids, if their records are.
    let by_id = earlier[0].id.is_some() && later[0].id.is_some();
    let key = |case: &Case| case.id.clone().filter(|_| by_id).unwrap_or_else(|| case.digest.clone());
    let mean = |case: &Case| case.scores.iter().sum::<f64>() / case.scores.len() as f64;
    let mut means: HashMap<String, Vec<f64>> = HashMap::new();
    earlier.iter().rev().for_each(|case| means.entry(key(case)).or_default().push(mean(case)));
    let pair = |case: &Case| {
        Some(Change {
            index: case.index,
            id: case.id.clone(),
            before: means.get_mut(&key(case))?.pop()?,
            after: mean(case),
        })
    };
    let pairs = Vec::from_iter(later.iter().filter_map(pair));
    ensure!(!pairs.is_empty(), "no case has a score in both {} and {}; match cases with --id", first.name, second.name);

    let (difference, error) = mean_and_error(pairs.iter().map(|pair| pair.after - pair.before));
    // The same scores in another order may have a sum that differs in its last bit.
    let moved = |sign: f64| Vec::from_iter(pairs.iter().filter(|pair| sign * (pair.after - pair.before) > 1e-12));
    let (gained, lost, unmatched) = (moved(1.0), moved(-1.0), earlier.len() + later.len() - 2 * pairs.len());
    let unchanged = pairs.len() - gained.len() - lost.len();
    let changes = gained.iter().map(|pair| ("gained", *pair)).chain(lost.iter().map(|pair| ("lost", *pair)));
    match format {
        Some(Format::Json) => Structured::Json.print(&json!({
            "gained": gained, "lost": lost, "unchanged": unchanged, "unmatched": unmatched,
            "difference": difference, "standardError": error, "before": totals_before, "after": totals_after,
        })),
        Some(Format::Csv) => {
            say!("change,index,id,before,after")?;
            changes.into_iter().try_for_each(|(change, Change { index, id, before, after })| {
                let id = as_text(id.clone().unwrap_or_default());
                print_csv(vec![change.into(), index.to_string(), id, before.to_string(), after.to_string()])
            })
        }
        None => {
            let mut rows = vec![row(&["CHANGE", "CASE", &first.name, &second.name])];
            rows.extend(changes.map(|(change, Change { index, id, before, after })| {
                vec![change.into(), id.clone().unwrap_or_else(|| index.to_string()), number(*before), number(*after)]
            }));
            if rows.len() > 1 {
                output::stdout(Table::default().render(&rows) + "\n")?;
            }
            say!(
                "{} gained, {} lost, {unchanged} unchanged, {unmatched} scored in only one",
                gained.len(),
                lost.len()
            )?;
            say!("{}: mean {}", first.name, with_error(totals_before.mean, totals_before.standard_error))?;
            say!("{}: mean {}", second.name, with_error(totals_after.mean, totals_after.standard_error))?;
            say!("difference over the cases of both: {}", with_error(difference, error))
        }
    }
}
