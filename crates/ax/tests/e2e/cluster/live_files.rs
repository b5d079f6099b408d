//! The files of a run whose sandbox is on another server.

use super::{Stores, start};

#[test]
fn any_server_forks_exports_and_compares_the_files_that_a_running_task_has_now() {
    let stores = Stores::new();
    let [api, _worker] = start([stores.node("api", "api"), stores.node("worker", "worker")]);
    api.ax(&["run", "--name", "ended", "--", "true"]);
    api.ax(&["run", "-d", "--debug", "--name", "t", "--", "sleep", "infinity"]);
    let inside = |run: &str, script: &str| api.ax(&["ssh", run, "--", "sh", "-ec", script]);

    inside("t", "echo for-diff > f");
    assert!(api.ax(&["diff", "t", "ended"]).contains("-for-diff"));
    inside("t", "echo for-export > f");
    api.write("t.ndjson", api.ax(&["export", "t", "--files"]));
    api.ax(&["import", "t.ndjson", "--name", "imported"]);
    assert!(api.ax(&["diff", "imported"]).contains("+for-export"));

    inside("t", "echo for-fork > f");
    let other = stores.node("other", "both").started();
    assert_eq!(inside(&other.ax(&["fork", "t"]), "cat f"), "for-fork");
    inside("t", "mkdir -p $(printf 'd/%.0s' $(seq 300))");
    assert!(other.refused(&["fork", "t"]).contains("nested more than 256 deep"));
}
