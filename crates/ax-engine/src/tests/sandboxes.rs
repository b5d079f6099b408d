//! A Sandbox's commands, while the store keeps their results waiting.

use std::time::Duration;

use ax_core::event::Command;
use ax_core::id::Seq;
use ax_core::resource::Kind;
use ax_store::Error;
use rustix::process::Signal;
use serde_json::json;
use tokio::time::sleep;

use super::Rig;
use crate::sandboxes::{self, CommandFollower, Control, Exec, Update};

#[tokio::test(start_paused = true)]
async fn a_signal_to_a_command_that_has_exited_spares_what_it_left_running() {
    let rig = Rig::new("").await;
    let run = rig.engine.runs.open(&rig.job(Kind::Sandbox, "box", json!({})).await);
    rig.store.fail("command_finished", usize::MAX, Error::Full);
    let command = Command { id: "c".into(), argv: vec!["exit".into(), "0".into()], ..Command::default() };
    let exec = Exec { command, env: [].into(), input: Vec::new(), keeps_input_open: false, terminal: None };
    sandboxes::exec(&run, exec).await.unwrap();
    while rig.store.failures_left() == usize::MAX {
        sleep(Duration::from_millis(10)).await;
    }

    for signal in [Signal::HUP, Signal::KILL] {
        sandboxes::control(&run, "c", format!("{}", signal.as_raw()), Control::Signal(signal.as_raw())).await.unwrap();
    }
    rig.store.fail("command_finished", 0, Error::Full);
    let mut follower = CommandFollower::new(&run, rig.engine.file_store.clone(), "c", Seq(0)).await.unwrap();
    while !matches!(follower.next().await.unwrap().1, Update::Finished(_)) {}
    assert_eq!(rig.backend.signals(), [0; 0]);
}
