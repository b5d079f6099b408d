//! Every kind of sandbox waits for the same room.

use std::time::Duration;

use ax_core::event::Reason;
use ax_core::id::Seq;
use ax_core::summary::Phase;
use serde_json::json;
use tokio::time::sleep;

use super::{Rig, sleeping};
use crate::control;
use crate::error::Error;

const ONE_SLOT: &str = "sandbox: {max_tasks: 1}";

async fn occupied(yaml: &str, seconds: u64) -> (Rig, ax_store::Record) {
    let rig = Rig::new(yaml).await;
    let spec = json!({"command": ["sleep", seconds.to_string()], "resources": {"requests": {"memory": "64Mi"}}});
    let task = rig.task("first", spec).await;
    rig.until(&task, |status| status.phase == Phase::Running).await;
    (rig, task)
}

#[tokio::test(start_paused = true)]
async fn a_conversations_sandbox_waits_for_room_and_goes_before_queued_tasks() {
    let (rig, _) = occupied(ONE_SLOT, 100).await;
    let queued = rig.task("queued", json!({"command": ["sleep", "20"]})).await;
    let (_, mut agent) = rig.conversation("c", json!({})).await;
    agent.command(sleeping(10)).await.unwrap();
    assert_eq!(rig.seconds(), 110);
    rig.until_ended(&queued).await;
    assert_eq!(rig.seconds(), 130);
}

#[tokio::test(start_paused = true)]
async fn a_conversations_sandbox_counts_against_its_quota() {
    let (rig, _) = occupied("quotas: {default: {memory: 100Mi}}", 100).await;
    let (_, mut agent) = rig.conversation("c", json!({"resources": {"requests": {"memory": "64Mi"}}})).await;
    agent.command(sleeping(0)).await.unwrap();
    assert!((100..=101).contains(&rig.seconds()));
    assert_eq!(rig.backend.most_at_once(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_look_at_the_past_waits_a_minute_for_room() {
    let (rig, task) = occupied(ONE_SLOT, 100).await;
    assert!(matches!(rig.engine.ingress.visit(&task, Seq(1)).await, Err(Error::Exhausted(_))));
    assert_eq!(rig.seconds(), 60);
    let _visit = rig.engine.ingress.visit(&task, Seq(1)).await.unwrap();
    assert_eq!((rig.seconds(), rig.backend.most_at_once()), (100, 1));
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_waits_for_room_is_cancelled_at_once() {
    let (rig, _) = occupied(ONE_SLOT, 1000).await;
    let (conversation, mut agent) = rig.conversation("c", json!({})).await;
    let cancelling = async {
        sleep(Duration::from_secs(5)).await;
        control::cancel(&rig.engine.runs, &conversation).await.unwrap()
    };
    let (step, cancelled) = tokio::join!(agent.command(sleeping(0)), cancelling);
    assert!(matches!(step, Err(Error::Conflict(_))));
    assert_eq!((cancelled.summary.status.reason, rig.seconds()), (Some(Reason::Cancelled), 5));
}
