//! A short history of what a host consumes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use ax_core::Timestamp;
use tokio::time::{Instant, sleep};

use super::Host;
use crate::error::Result;

const PERIOD: Duration = Duration::from_secs(5);
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);
/// An hour's worth.
const MOST: usize = 720;

#[derive(Debug, Clone, Copy)]
pub struct Sample {
    pub time: Timestamp,
    /// How many cores were busy, on average since the sample before.
    pub cores: f64,
    /// The resident memory of all processes, in bytes. Pages that they share count for each.
    pub memory: u64,
    /// The bytes that counted against the disk limit when that was last checked.
    pub disk: u64,
}

#[derive(Default)]
pub(crate) struct Samples {
    kept: VecDeque<Sample>,
    /// When the CPU time was last read, and what it was.
    cpu: Option<(Instant, Duration)>,
}

impl Host {
    /// Keeps a sample every few seconds, for as long as it is polled.
    pub async fn keep_sampling(&self) -> Infallible {
        loop {
            sleep(PERIOD).await;
            // Others report a sandbox that has ended.
            let _ = self.sample().await;
        }
    }

    /// The samples that were kept, oldest first, and one of now.
    pub async fn samples(&self) -> Result<Vec<Sample>> {
        let since = self.samples.lock().cpu.map(|(time, _)| time.elapsed());
        if since.is_none() {
            let load = self.sandbox.load().await?;
            self.samples.lock().cpu = Some((Instant::now(), load.cpu_time()));
        }
        sleep(SHORTEST_PERIOD.saturating_sub(since.unwrap_or_default())).await;
        self.sample().await?;
        Ok(self.samples.lock().kept.iter().copied().collect())
    }

    async fn sample(&self) -> Result<()> {
        let load = self.sandbox.load().await?;
        let mut samples = self.samples.lock();
        let (then, used) = samples.cpu.unwrap_or((Instant::now() - PERIOD, Duration::ZERO));
        let cores = load.cpu_time().saturating_sub(used).div_duration_f64(then.elapsed().max(SHORTEST_PERIOD));
        if samples.kept.len() == MOST {
            samples.kept.pop_front();
        }
        let sample = Sample { time: Timestamp::now(), cores, memory: load.resident_bytes, disk: self.disk.used() };
        samples.kept.push_back(sample);
        samples.cpu = Some((Instant::now(), load.cpu_time()));
        Ok(())
    }
}
