//! Who a run is to other systems.

use serde::{Deserialize, Serialize};

use crate::id::{Atespace, RunId};
use crate::resource::{Kind, Name};
use crate::summary::Summary;

/// What a run's token says of it, besides the audience and the times.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    #[serde(rename = "sub")]
    pub spiffe_id: String,
    pub atespace: Atespace,
    pub kind: Kind,
    pub name: String,
    pub uid: RunId,
    pub by_owner: bool,
}

impl Subject {
    /// A child's ID lies below its parent's, so no Task can make one that passes for another Task.
    pub fn of(trust_domain: &str, name: &Name, uid: RunId, summary: &Summary) -> Self {
        let Name { atespace, kind, name } = name.clone();
        let path = match summary.parent_task() {
            Some(parent) => parent.lineage.join("/child/"),
            None if kind.is_job() => name.clone(),
            // A conversation's id may be any text, which a SPIFFE ID cannot hold.
            None => uid.to_string(),
        };
        let spiffe_id = format!("spiffe://{trust_domain}/atespace/{atespace}/{kind}/{path}");
        Self { spiffe_id, atespace, kind, name, uid, by_owner: summary.by_owner }
    }
}
