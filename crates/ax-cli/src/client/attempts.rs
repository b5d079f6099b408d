//! Finds the attempts that a run stands for.

use anyhow::Result;
use ax_core::batch::Row;
use ax_core::resource::Kind;
use ax_proto::v1::Ref;
use tonic::Code::InvalidArgument;

use super::{Client, Document};
use crate::status::{has_code, is_missing};

pub(crate) enum Attempts {
    Batch(Vec<Row>),
    /// The run is no batch. It has a row if it is an attempt of one.
    Single(Option<Box<Row>>),
}

impl Client {
    pub(crate) async fn attempts(&self, run: &Document) -> Result<Attempts> {
        if run.kind != Kind::Task {
            return Ok(Attempts::Single(None));
        }
        let mut rows = Vec::new();
        let keep = |row| {
            rows.push(row);
            Ok(())
        };
        match self.results(&run.pinned(), keep).await {
            Err(error) if has_code(&error, InvalidArgument) || is_missing(&error) => Ok(Attempts::Single(None)),
            Err(error) => Err(error),
            Ok(_) => Ok(match rows.pop_if(|row| row.task.as_ref() == Some(&run.metadata.name)) {
                Some(own) => Attempts::Single(Some(own.into())),
                None => Attempts::Batch(rows),
            }),
        }
    }

    /// Returns the Task of an attempt of `batch`, or None if it has not begun.
    pub(crate) async fn task_of(&self, batch: &Document, row: &Row) -> Result<Option<Document>> {
        let Some(name) = row.task.clone() else { return Ok(None) };
        self.get(&Ref { name, uid: String::new(), ..batch.pinned() }).await.map(Some)
    }
}
