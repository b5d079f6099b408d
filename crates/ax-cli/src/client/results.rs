//! Reads a batch's results.

use anyhow::Result;
use ax_core::batch::{Row, Totals};
use ax_proto::v1::{Ref, ResultsRequest};
use tonic::Status;

use super::{Client, Reconnector};
use crate::status::cut_short;

impl Client {
    /// Visits the row of each attempt of a batch, or the one row of an attempt's Task, and returns the totals.
    pub(crate) async fn results(&self, run: &Ref, mut visit: impl FnMut(Row) -> Result<()>) -> Result<Totals> {
        let (mut reconnector, mut skip) = (Reconnector::new(self), 0);
        loop {
            let mut stub = reconnector.stub().await?;
            let reading = async {
                let request = ResultsRequest { run: Some(run.clone()), skip, slots: Vec::new() };
                let mut responses = stub.results(request).await?.into_inner();
                loop {
                    let response = responses.message().await?.ok_or_else(cut_short)?;
                    skip += response.items_json.len() as u64;
                    response.items_json.iter().try_for_each(|row| visit(serde_json::from_str(row)?))?;
                    if !response.summary_json.is_empty() {
                        return anyhow::Ok(serde_json::from_str(&response.summary_json)?);
                    }
                }
            };
            match reading.await {
                Err(error) => reconnector.recover(error.downcast::<Status>()?).await?,
                totals => return totals,
            }
        }
    }
}
