//! A Task's model calls, as they are read into threads. A zero byte parts each request and each answer from the next.
#![no_main]

#[path = "../../crates/ax-trajectory/src/calls.rs"]
mod calls;
#[path = "../../crates/ax-trajectory/src/item.rs"]
mod item;
#[path = "../../crates/ax-trajectory/src/reply.rs"]
mod reply;
#[path = "../../crates/ax-trajectory/src/request.rs"]
mod request;
#[path = "../../crates/ax-trajectory/src/wire.rs"]
mod wire;

use ax_core::event::TaskEvent::{ModelAnswered, ModelRequested};
use ax_core::event::{Entry, Event};
use ax_core::id::Seq;
use ax_core::replay::{ModelAnswer, Piece, Reply, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut calls, mut ended, mut count) = (calls::Calls::default(), 0, 0);
    for (seq, bytes) in (1..).zip(input.split(|byte| *byte == 0)) {
        let event = if seq % 2 == 1 {
            count += 1;
            let request = Request { url: "/messages".into(), model: "m".into(), ..Request::default() };
            ModelRequested { request: request.into(), body: vec![Piece::New(bytes.to_vec().into())] }
        } else {
            let reply = Reply::new(200, Vec::new(), bytes);
            ModelAnswered(Box::new(ModelAnswer { request: Seq(seq - 1), reply, ..ModelAnswer::default() }))
        };
        let entry =
            Entry { seq: Seq(seq), time: Default::default(), event: Event::Task(event), by: Default::default() };
        ended += calls.push(entry).iter().count();
    }
    assert_eq!(ended + calls.finish().len(), count);
});
