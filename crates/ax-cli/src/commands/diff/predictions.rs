//! `ax diff --predictions`.

use anyhow::{Context, Result, bail, ensure};
use ax_core::batch::Row;
use ax_core::resource::Kind;
use ax_proto::v1::DiffRequest;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::AT_ONCE;
use crate::changes::diff;
use crate::client::{Attempts, Client, Document};
use crate::exit::{self, Code, usage};
use crate::output::{note, say};

/// The label in which the adapter for mini-swe-agent puts an instance's id.
const INSTANCE_LABEL: &str = "instance";

/// Prints a line for each of `runs`, or for each case of one that is a batch. `attempt` chooses among a case's.
pub(super) async fn print(
    client: &Client,
    runs: &[Document],
    request: &DiffRequest,
    attempt: Option<u32>,
) -> Result<Code> {
    let mut wanted = Vec::new();
    for run in runs {
        match client.attempts(run).await? {
            Attempts::Batch(rows) => wanted.extend(choose(run, rows, attempt)?.into_iter().map(|row| (run, Some(row)))),
            Attempts::Single(_) if attempt.is_some() => return Err(usage("--attempt is for a batch")),
            Attempts::Single(row) => wanted.push((run, row.map(|row| *row))),
        }
    }
    let predict = async |(run, row): (&Document, Option<Row>)| {
        let Some(row) = row else { return prediction(client, run, None, request).await };
        let task = client.task_of(run, &row).await?;
        let task = task.with_context(|| format!("case {} of {} has not begun", row.index, run.reference()))?;
        prediction(client, &task, row.id, request).await
    };
    let (mut predictions, mut code) = (std::pin::pin!(stream::iter(wanted).map(predict).buffered(AT_ONCE)), exit::DONE);
    while let Some(prediction) = predictions.next().await {
        match prediction {
            Ok(line) => say!("{line}")?,
            Err(error) => code = exit::report(&error, exit::FAILED),
        }
    }
    Ok(code)
}

/// SWE-bench keeps one patch for each instance, so a file must have only one attempt at each.
fn choose(batch: &Document, mut rows: Vec<Row>, attempt: Option<u32>) -> Result<Vec<Row>> {
    let (name, most) = (batch.reference(), rows.iter().map(|row| row.attempt).max().unwrap_or(1));
    ensure!(rows.iter().all(|row| row.id.is_some()), "the cases of {name} have no ids; run it with --id instance_id");
    match attempt {
        Some(number) if number > most => bail!("{name} has no attempt {number}; its cases have {most} each"),
        None if most > 1 => note!("These are the first of each case's {most} attempts; --attempt chooses others."),
        _ => {}
    }
    rows.retain(|row| row.attempt == attempt.unwrap_or(1));
    Ok(rows)
}

async fn prediction(client: &Client, run: &Document, id: Option<String>, request: &DiffRequest) -> Result<Value> {
    let (name, status, mut patch) = (run.reference(), run.run()?.status, Vec::new());
    ensure!(run.kind != Kind::Task || status.phase.is_ended(), "{name} has not ended; `ax wait` waits for it");
    let gather = |piece: &[u8]| {
        patch.extend_from_slice(piece);
        Ok(())
    };
    let request = DiffRequest { run: Some(run.pinned()), ..request.clone() };
    diff::patch(client, request, None, gather).await.with_context(|| name.clone())?;
    let patch =
        String::from_utf8(patch).with_context(|| format!("{name}: JSON cannot hold a patch that is not UTF-8"))?;
    let id = id.as_ref().or(run.metadata.tags.labels.get(INSTANCE_LABEL)).unwrap_or(&run.metadata.name);
    let model = status.model.map_or_else(|| "ax".into(), |model| model.to_string());
    Ok(json!({"instance_id": id, "model_name_or_path": model, "model_patch": patch}))
}
