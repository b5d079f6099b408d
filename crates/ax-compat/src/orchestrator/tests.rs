use ax_config::manifest::{Source, load};
use ax_core::manifest::Body;
use ax_proto::orchestrator::{ObjectMeta, TaskSpec, UsageStats, WorkspaceRef};

use super::*;

const EVERY_KEY: &str = include_str!("../../../ax-config/src/manifest/every-key.yaml");

fn sent<M: ManifestMessage>(manifest: &Manifest) -> Manifest {
    M::decode(&*M::from_manifest(manifest).unwrap().encode_to_vec()).unwrap().to_manifest().unwrap()
}

#[test]
fn what_a_get_returns_updates_to_the_same_manifest() {
    for loaded in load([Source::stream("f.yaml", EVERY_KEY.as_bytes())], None).unwrap().manifests {
        let manifest = loaded.manifest;
        let back = match manifest.body {
            Body::Task(_) => sent::<Task>(&manifest),
            Body::Workspace(_) => sent::<Workspace>(&manifest),
            Body::Gateway(_) => sent::<Gateway>(&manifest),
            Body::Model(_) => sent::<Model>(&manifest),
            Body::Secret(_) | Body::Snapshot(_) | Body::Image(_) | Body::Sandbox(_) => continue,
        };
        assert_eq!(back, manifest);
    }
}

#[test]
fn a_task_in_axs_bytes_is_read_by_field_number() {
    // metadata (3) {name (1)}, spec (4) {suspend (2), image (3), command (4), workspaces (7) {name (1)}, debug (10)}
    let bytes = b"\x1a\x03\x0a\x01t\x22\x0f\x10\x01\x1a\x01i\x22\x01c\x3a\x03\x0a\x01w\x50\x01";
    let manifest = Task::decode(&bytes[..]).unwrap().to_manifest().unwrap();
    let spec = json!({"suspend": true, "image": "i", "command": ["c"], "workspaces": [{"name": "w"}], "debug": true});
    assert_eq!(json!(manifest)["spec"], spec);
}

#[test]
fn a_bad_task_is_refused_in_axs_words() {
    let workspaces = vec![WorkspaceRef { name: "a".into(), path: "rel".into(), ..WorkspaceRef::default() }];
    let metadata = Some(ObjectMeta { name: "t".into(), ..ObjectMeta::default() });
    let task = Task { metadata, spec: Some(TaskSpec { workspaces, ..TaskSpec::default() }), ..Task::default() };
    assert_eq!(task.to_manifest().unwrap_err().0, r#"spec.workspaces[0]: path "rel" must be absolute"#);
    assert_eq!(Task::default().to_manifest().unwrap_err().0, "metadata.name: name is required");
}

#[test]
fn a_runs_status_reaches_axs_fields() {
    let time = "2026-01-01T00:00:00.5Z";
    let run: RunDocument = serde_json::from_value(json!({
        "apiVersion": "ax.io/v1alpha1", "kind": "Task", "spec": {"retry": {"maxRetries": 2}},
        "metadata": {"name": "t", "creationTimestamp": time, "uid": "0193f5a0-0000-7000-8000-000000000000"},
        "status": {
            "phase": "Completed", "exitCode": 0, "attempts": 1, "startedAt": time,
            "usage": {"promptTokens": 1_u64 << 40, "completionTokens": 7},
            "pendingApproval": {"id": "1", "action": "POST", "requestedAt": time},
            "forkedFrom": {"name": "s", "seq": 3},
            "conditions": [{"type": "Ready", "status": "False", "reason": "TaskCompleted", "lastTransitionTime": time}],
        },
    }))
    .unwrap();
    let task = task(&run).unwrap();
    let status = task.status.clone().unwrap();
    assert_eq!((&*status.phase, &*status.id, &*status.actor), ("Completed", "task-t-1767225600", "t"));
    assert_eq!(status.exit_code, Some(0));
    assert_eq!(status.usage, Some(UsageStats { prompt_tokens: i32::MAX, completion_tokens: 7 }));
    assert_eq!(status.pending_approval.unwrap().requested_at.unwrap().nanos, 500_000_000);
    assert_eq!(status.conditions[0].r#type, "Ready");
    assert_eq!(task.to_manifest().unwrap().body, Body::Task(run.spec));
}
