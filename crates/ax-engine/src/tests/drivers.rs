//! What drivers do as time passes, and when the store fails them.

use std::time::Duration;

use ax_core::conversation::StepRequest;
use ax_core::event::Reason;
use ax_core::summary::Phase;
use ax_store::Error;
use serde_json::json;
use tokio::time::sleep;

use super::{Rig, sleeping};
use crate::control;

#[tokio::test(start_paused = true)]
async fn a_task_past_its_timeout_gets_sigterm_and_ten_seconds_later_sigkill() {
    let rig = Rig::new("").await;
    let task = rig.task("t", json!({"command": ["stubborn"], "budget": {"timeout": "2m"}})).await;
    assert_eq!(rig.until_ended(&task).await.reason, Some(Reason::DeadlineExceeded));
    assert_eq!((rig.seconds(), rig.backend.signals(), rig.backend.live()), (130, vec![15, 9], 0));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_fails_is_retried_after_growing_pauses() {
    let rig = Rig::new("").await;
    let retry = json!({"maxRetries": 3, "initialBackoff": "10s"});
    let status = rig.until_ended(&rig.task("t", json!({"command": ["exit", "3"], "retry": retry})).await).await;
    assert_eq!((status.reason, status.attempts, rig.seconds()), (Some(Reason::Error), 4, 10 + 20 + 40));
}

#[tokio::test(start_paused = true)]
async fn a_task_without_a_command_gives_up_its_sandbox_after_ten_seconds() {
    let rig = Rig::new("").await;
    let status = rig.until(&rig.task("t", json!({})).await, |status| status.phase == Phase::Suspended).await;
    assert_eq!((status.reason, rig.backend.live()), (Some(Reason::Idle), 0));
    assert!((10..=11).contains(&rig.seconds()));
}

#[tokio::test(start_paused = true)]
async fn a_conversation_gives_up_its_sandbox_five_seconds_after_its_turn() {
    let rig = Rig::new("").await;
    let (conversation, mut agent) = rig.conversation("c", json!({})).await;
    agent.command(sleeping(1)).await.unwrap();
    agent.answer(StepRequest::Finish.into()).await.unwrap();
    drop(agent);
    assert_eq!(rig.until_ended(&conversation).await.phase, Phase::Completed);
    sleep(Duration::from_secs(4)).await;
    assert_eq!(rig.backend.live(), 1);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(rig.backend.live(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_waits_for_no_command() {
    let rig = Rig::new("").await;
    let task = rig.task("t", json!({"command": ["sleep", "1000"]})).await;
    sleep(Duration::from_secs(30)).await;
    let cancelled = control::cancel(&rig.engine.runs, &task).await.unwrap();
    assert_eq!((cancelled.summary.status.reason, rig.seconds()), (Some(Reason::Cancelled), 30));
}

#[tokio::test(start_paused = true)]
async fn a_driver_waits_out_a_store_that_is_away() {
    let rig = Rig::new("").await;
    rig.store.fail("started", 12, Error::Unreachable("it is down".into()));
    let status = rig.until_ended(&rig.task("t", json!({"command": ["exit", "0"]})).await).await;
    assert_eq!((status.phase, rig.backend.commands(), rig.store.failures_left()), (Phase::Completed, 1, 0));
    assert!(rig.seconds() > 120, "the pauses did not grow");
}

#[tokio::test(start_paused = true)]
async fn an_error_that_will_not_pass_fails_the_run_with_its_cause() {
    let rig = Rig::new("").await;
    rig.store.fail("started", usize::MAX, Error::Corrupt("a row is damaged".into()));
    let status = rig.until_ended(&rig.task("t", json!({"command": ["exit", "0"]})).await).await;
    assert_eq!((status.reason, rig.backend.commands(), rig.backend.live()), (Some(Reason::InternalError), 0, 0));
    assert!(status.message.contains("a row is damaged"), "{}", status.message);
}

#[tokio::test(start_paused = true)]
async fn a_driver_that_misses_something_else_does_not_take_its_run_for_deleted() {
    let rig = Rig::new("").await;
    rig.store.fail("started", 1, Error::NotFound);
    let status = rig.until_ended(&rig.task("t", json!({"command": ["exit", "0"]})).await).await;
    assert_eq!((status.phase, rig.store.failures_left()), (Phase::Completed, 0));
}
