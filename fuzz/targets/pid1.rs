//! What the server reads from a sandbox's PID 1: the frames of gVisor's link, and the messages in them.
#![no_main]

#[path = "../../crates/ax-sandbox/src/error.rs"]
mod error;
#[path = "../../crates/ax-sandbox/src/link/mod.rs"]
mod link;
#[path = "../../crates/ax-sandbox/src/load.rs"]
mod load;
#[path = "../../crates/ax-sandbox/src/spec.rs"]
mod spec;

use std::time::Duration;

use futures::FutureExt;
use link::messages::GuestRequest;
use link::{Link, Side};
use load::{Load, Waits};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read_message(bytes);
    let ((link, mut frames), mut accepted) = (Link::new(Side::Server), Vec::new());
    let own: [_; 2] = link.open(&());
    let accept = |_: GuestRequest, substreams: Vec<link::Substream>| accepted.extend(substreams);
    let ended = link.run(&mut frames, &mut &*bytes, &mut Vec::new(), accept).now_or_never();
    assert!(ended.is_some(), "the link waits, though its input has ended");
    for (_, mut receiver) in accepted.into_iter().chain(own) {
        read_message(&receiver.drain());
    }
});

fn read_message(bytes: &[u8]) {
    let _ = serde_json::from_slice::<Result<Waits, error::Error>>(bytes);
    match serde_json::from_slice::<Result<Load, error::Error>>(bytes) {
        Ok(Ok(load)) => drop((load.cpu_time(), load.is_quiet_since(&Load::default(), Duration::from_secs(1)))),
        Ok(Err(error)) => drop(error.to_string()),
        Err(_) => {}
    }
}
