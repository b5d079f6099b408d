//! The RPCs about batches.

use std::sync::Arc;

use ax_core::batch::Tally;
use ax_core::resource::Kind;
use ax_engine::batches::Batches;
use ax_engine::caller::Caller;
use ax_engine::requests::{NewBatch, NewCases, NewVerifier, Requests};
use ax_proto::v1::{
    self, PeerMessage, ReadCasesResponse, Ref, Resource, ResultsRequest, ResultsResponse, StartBatchRequest,
    VerifyBatchRequest,
};
use futures::TryStreamExt;

use super::runs::RunsApi;
use super::{optional, resource, run_of};
use crate::error::{Result, invalid};
use crate::replies::Outbox;

const DEFAULT_VERIFIER_TIMEOUT: &str = "1h";
const ROWS_IN_RESPONSE: usize = 256;
const RECORD_BYTES_IN_RESPONSE: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct BatchesApi {
    pub(super) requests: Arc<Requests>,
    pub(super) batches: Arc<Batches>,
}

fn new_verifier(v1::Verifier { command, timeout }: v1::Verifier) -> Result<NewVerifier> {
    let timeout = if timeout.is_empty() { DEFAULT_VERIFIER_TIMEOUT } else { &timeout };
    Ok(NewVerifier { command, timeout: timeout.parse()? })
}

impl BatchesApi {
    pub(super) async fn start(&self, caller: Caller, request: StartBatchRequest) -> Result<Resource> {
        let task = request.task.filter(|task| !task.stdin && task.terminal.is_none());
        let task = task.ok_or_else(|| invalid("a batch needs a task, without stdin or a terminal"))?;
        let cases = match optional(&request.cases)? {
            None => NewCases::Lines(request.inputs),
            Some(snapshot) if request.inputs.is_empty() => NewCases::Uploaded(snapshot),
            Some(_) => return Err(invalid("give either inputs or cases")),
        };
        let verifier = request.verifier.map(new_verifier).transpose()?;
        let batch = NewBatch { cases, parallel: request.parallel, attempts: request.attempts.max(1), verifier };
        let (task, _pins) = RunsApi { requests: self.requests.clone() }.new_task(caller, Kind::Task, task).await?;
        resource(&self.requests.start_batch(caller, task, batch).await?)
    }

    pub(super) async fn verify(&self, caller: Caller, request: VerifyBatchRequest) -> Result<Resource> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        let verifier = new_verifier(request.verifier.unwrap_or_default())?;
        let (cases, parallel) = (optional(&request.cases)?.map(NewCases::Uploaded), Some(request.parallel));
        let parallel = parallel.filter(|parallel| *parallel > 0);
        resource(&self.requests.verify_batch(caller, &record, verifier, cases, parallel).await?)
    }

    pub(super) async fn results(
        self,
        caller: Caller,
        request: ResultsRequest,
        out: Outbox<ResultsResponse>,
    ) -> Result<()> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        let (mut rows, mut tally) = (self.batches.results(caller, record, request.slots).await?, Tally::default());
        let (mut response, mut to_skip) = (ResultsResponse::default(), request.skip);
        while let Some(row) = rows.try_next().await? {
            tally.add(&row);
            match to_skip.checked_sub(1) {
                Some(left) => to_skip = left,
                None => response.items_json.push(serde_json::to_string(&row)?),
            }
            if response.items_json.len() == ROWS_IN_RESPONSE {
                out.send(std::mem::take(&mut response)).await?;
            }
        }
        out.send(ResultsResponse { summary_json: serde_json::to_string(&tally.finish())?, ..response }).await
    }

    pub(super) async fn read_cases(self, caller: Caller, run: Ref, out: Outbox<ReadCasesResponse>) -> Result<()> {
        let (_, mut cases) = self.batches.cases(&run_of(&self.requests, caller, Some(&run)).await?).await?;
        let (mut records, mut bytes) = (Vec::new(), 0);
        for position in 0..cases.count {
            let record = cases.at(position).await?.record().to_owned();
            bytes += record.len() + 1;
            records.push(record);
            if bytes >= RECORD_BYTES_IN_RESPONSE || position + 1 == cases.count {
                out.send(ReadCasesResponse { records: std::mem::take(&mut records) }).await?;
                bytes = 0;
            }
        }
        Ok(())
    }

    pub(super) async fn ask_peer(&self, caller: Caller, question: PeerMessage) -> Result<PeerMessage> {
        caller.require_owner("speak for another server")?;
        let question = serde_json::from_str(&question.json).map_err(|why| invalid(format!("json: {why}")))?;
        Ok(PeerMessage { json: serde_json::to_string(&self.batches.answer(question).await?)? })
    }
}
