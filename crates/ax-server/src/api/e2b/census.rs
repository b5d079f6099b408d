//! Lists the Sandboxes that have not ended, for callers who are not authenticated yet.
//!
//! That reads the ended ones too. So callers who wait together share one reading, and the store rests between two.

use std::sync::Arc;

use ax_core::id::RunId;
use ax_core::resource::Kind;
use ax_engine::error::Result;
use ax_engine::run::Runs;
use ax_store::Filter;
use futures::TryStreamExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

/// How many times as long as a reading the rest after it is.
const REST: u32 = 4;

#[derive(Default)]
pub(super) struct Census(Mutex<Option<Reading>>);

struct Reading {
    began: Instant,
    rests_until: Instant,
    living: Arc<[RunId]>,
}

impl Census {
    /// The list is from a reading that began after this call did.
    pub(super) async fn living(&self, runs: &Runs) -> Result<Arc<[RunId]>> {
        let asked = Instant::now();
        let mut latest = self.0.lock().await;
        if let Some(reading) = latest.as_ref() {
            if reading.began > asked {
                return Ok(reading.living.clone());
            }
            sleep_until(reading.rests_until).await;
        }
        let (began, mut living) = (Instant::now(), Vec::new());
        let mut records = runs.records(Filter::Kind(Kind::Sandbox, None));
        while let Some(record) = records.try_next().await? {
            if !record.summary.status.phase.is_ended() {
                living.push(record.id);
            }
        }
        let living: Arc<[RunId]> = living.into();
        *latest = Some(Reading { began, rests_until: Instant::now() + began.elapsed() * REST, living: living.clone() });
        Ok(living)
    }
}
