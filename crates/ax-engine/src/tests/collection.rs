//! Collections beside other work, and across failures.

use std::time::Duration;

use ax_core::id::{Atespace, SnapshotId};
use ax_core::summary::Phase;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Rig;

/// Stores a snapshot that nothing names.
fn garbage(rig: &Rig, text: &str) -> SnapshotId {
    let space = rig.engine.file_store.space(&Atespace::default());
    space.from_files(ax_snapshot::empty(), &[("file".into(), text.into())]).unwrap()
}

fn is_stored(rig: &Rig, snapshot: SnapshotId) -> bool {
    rig.engine.file_store.space(&Atespace::default()).contains(snapshot).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_collection_that_waits_for_slow_work_holds_up_no_run() {
    let rig = Rig::new("").await;
    let (slow_work, unused, atespaces) = (rig.engine.file_store.hold(), garbage(&rig, "unused"), [Atespace::default()]);
    let mut collecting = std::pin::pin!(rig.engine.collector.collect_now(&atespaces));
    assert!(timeout(Duration::from_secs(5), &mut collecting).await.is_err());
    let status = rig.until_ended(&rig.task("t", json!({"command": ["exit", "0"]})).await).await;
    assert!(status.phase == Phase::Completed && is_stored(&rig, unused));
    drop(slow_work);
    collecting.await.unwrap();
    assert!(!is_stored(&rig, unused));
}

#[tokio::test(start_paused = true)]
async fn a_pin_holds_up_no_collection_and_what_it_kept_goes_after_it() {
    let (rig, atespace) = (Rig::new("").await, Atespace::default());
    let (pinned, unused) = (garbage(&rig, "pinned"), garbage(&rig, "unused"));
    let pin = rig.engine.file_store.pin(&atespace, pinned);
    rig.engine.collector.collect_now(&[atespace]).await.unwrap();
    assert!(is_stored(&rig, pinned) && !is_stored(&rig, unused));
    drop(pin);
    sleep(Duration::from_secs(1)).await;
    assert!(!is_stored(&rig, pinned));
}

#[tokio::test(start_paused = true)]
async fn garbage_stays_marked_until_a_collection_has_removed_it() {
    let rig = Rig::new("").await;
    let unused = garbage(&rig, "unused");
    rig.store.fail("snapshots", usize::MAX, ax_store::Error::Unreachable("it is down".into()));
    assert!(rig.engine.collector.collect_now(&[Atespace::default()]).await.is_err());
    sleep(Duration::from_secs(1)).await;
    assert!(is_stored(&rig, unused));
    rig.store.fail("snapshots", 0, ax_store::Error::NotFound);
    rig.engine.close().await;
    assert!(!is_stored(&rig, unused));
}
