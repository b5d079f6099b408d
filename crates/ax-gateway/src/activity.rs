//! Measures a gateway's traffic, so that the server can tell when its sandbox is idle.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

#[derive(Debug, Clone, Copy)]
pub struct Activity {
    pub open_connections: usize,
    /// The number of connections on which the sandbox sent last and has had no reply yet.
    pub unanswered: usize,
    /// When a byte last passed or a connection last opened or closed. At first it is when the gateway started.
    pub last_traffic: Instant,
}

#[derive(Debug)]
pub struct ActivityMeter {
    start: Instant,
    last_micros: AtomicU64,
    open: AtomicUsize,
    unanswered: AtomicUsize,
    traffic: Notify,
}

/// Counts one connection as open until it is dropped.
pub(crate) struct ConnectionGuard {
    meter: Arc<ActivityMeter>,
    unanswered: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Out,
    In,
}

impl ActivityMeter {
    pub(crate) fn new() -> Self {
        let (last_micros, open, unanswered, traffic) = Default::default();
        Self { start: Instant::now(), last_micros, open, unanswered, traffic }
    }

    fn touch(&self) {
        self.last_micros.store(self.start.elapsed().as_micros().try_into().unwrap_or(u64::MAX), SeqCst);
        self.traffic.notify_one();
    }

    pub(crate) fn open(self: &Arc<Self>) -> ConnectionGuard {
        self.open.fetch_add(1, Relaxed);
        self.touch();
        ConnectionGuard { meter: self.clone(), unanswered: false.into() }
    }

    pub fn read(&self) -> Activity {
        let last_traffic = self.start + Duration::from_micros(self.last_micros.load(SeqCst));
        Activity { open_connections: self.open.load(Relaxed), unanswered: self.unanswered.load(Relaxed), last_traffic }
    }

    /// Returns once there has been traffic after `time`. Only one caller may wait.
    pub async fn traffic_after(&self, time: Instant) {
        while self.read().last_traffic <= time {
            self.traffic.notified().await;
        }
    }
}

impl ConnectionGuard {
    pub(crate) fn note_traffic(&self, direction: Direction) {
        match (self.unanswered.swap(direction == Direction::Out, Relaxed), direction) {
            (false, Direction::Out) => drop(self.meter.unanswered.fetch_add(1, Relaxed)),
            (true, Direction::In) => drop(self.meter.unanswered.fetch_sub(1, Relaxed)),
            _ => {}
        }
        self.meter.touch();
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.meter.open.fetch_sub(1, Relaxed);
        self.note_traffic(Direction::In);
    }
}
