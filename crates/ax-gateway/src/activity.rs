//! How busy a gateway is, for whoever decides that its sandbox is idle.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy)]
pub struct Activity {
    pub open_connections: usize,
    /// When a byte last passed, or else when the gateway started.
    pub last_traffic: Instant,
}

#[derive(Debug)]
pub(crate) struct Meter {
    start: Instant,
    last_micros: AtomicU64,
    open: AtomicUsize,
}

/// Counts as one open connection.
pub(crate) struct Open<'a>(&'a Meter);

impl Meter {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), last_micros: 0.into(), open: 0.into() }
    }

    pub(crate) fn touch(&self) {
        self.last_micros.store(self.start.elapsed().as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub(crate) fn open(&self) -> Open<'_> {
        self.touch();
        self.open.fetch_add(1, Relaxed);
        Open(self)
    }

    pub(crate) fn read(&self) -> Activity {
        let last_traffic = self.start + Duration::from_micros(self.last_micros.load(Relaxed));
        Activity { open_connections: self.open.load(Relaxed), last_traffic }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}
