//! Reads a Task's model calls as the messages of its agent, as `ax export --format atif` does. The log has only their
//! bytes, in any provider's format.

use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested};
use ax_core::event::{Entry, Event};
use ax_core::summary::RunDocument;
use ax_proto::v1::Update;
use ax_proto::v1::update::Update::{End, Event as Logged};
use serde_json::{Value, json};
use tonic::{Status, Streaming};

/// `updates` is the Task's whole log. The `trajectory` of the reply is null if the Task has called no model.
pub(crate) async fn read(mut updates: Streaming<Update>) -> Result<Value, Status> {
    let mut log = Vec::new();
    let run: RunDocument = loop {
        match updates.message().await?.ok_or_else(|| Status::unavailable("the log broke off"))?.update {
            Some(Logged(event)) => {
                let entry: Entry = serde_json::from_str(&event.json).map_err(internal)?;
                if let Event::Job(_) | Event::Task(ModelRequested { .. } | ModelAnswered(_)) = entry.event {
                    log.push(entry);
                }
            }
            Some(End(run)) => break serde_json::from_str(&run.json).map_err(internal)?,
            _ => {}
        }
    };
    let reading = move || json!({"trajectory": ax_trajectory::of_task(&run, log)});
    tokio::task::spawn_blocking(reading).await.map_err(internal)
}

fn internal(error: impl std::fmt::Display) -> Status {
    Status::internal(error.to_string())
}
