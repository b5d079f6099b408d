//! Runs under gVisor and runc. `scripts/test-runtimes` runs the tests that need those programs.

mod live;

use std::fs;

use ax_scripted::registry::{Registry, TestImage};
use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use crate::egress::web::Web;
use crate::manifests::{apply, task};
use crate::rig::{Rig, is_running, until};
use crate::runner::python;

/// Makes a module of tests that run `$test` with the name of each runtime.
macro_rules! on_each_runtime {
    ($name:ident, $test:expr) => {
        mod $name {
            use super::*;

            const TEST: fn(&str) = $test;

            #[test]
            fn native() {
                TEST("native");
            }

            #[test]
            #[ignore = "needs runsc and runc"]
            fn other_runtimes() {
                crate::runtimes::RUNTIMES.into_iter().for_each(TEST);
            }
        }
    };
}
pub(crate) use on_each_runtime;

pub(crate) const RUNTIMES: [&str; 2] = ["gvisor", "runc"];
/// Prints the runtime that it runs under, where that is gVisor.
const KERNEL: &str = "grep -q ' 9p ' /proc/mounts && echo gvisor || echo host";

/// Counts its requests, in memory only. It holds a file in `/tmp` open.
const COUNTER: &str = "import http.server as h, itertools, os
count, held = itertools.count(1), open('/tmp/held', 'w')
if os.path.exists('loses'): os.unlink(held.name)
class Counter(h.BaseHTTPRequestHandler):
    def do_GET(self):
        number = b'%d' % next(count); print(number.decode(), file=held, flush=True); open('last', 'wb').write(number)
        self.send_response(200); self.end_headers(); self.wfile.write(number)
server = h.HTTPServer(('127.0.0.1', 8080), Counter); print('started', flush=True); server.serve_forever()";

fn start_counter(rig: &Rig, first: &str, sandbox: Value) {
    let env = json!([{"name": "COUNTER", "value": COUNTER}]);
    let script = format!("{first}; exec python3 -c \"$COUNTER\"");
    apply(rig, &[], &[task("t", &script, json!({"sandbox": sandbox, "debug": true, "env": env}))]);
    rig.until_printed("t", "started");
}

/// Wakes it, too.
fn count(rig: &Rig) -> String {
    rig.ax(&["ssh", "t", "--", "sh", "-c", "until curl -s localhost:8080; do sleep 0.1; done"])
}

fn memory_condition(rig: &Rig) -> Value {
    let conditions = rig.status("t")["conditions"].take();
    conditions
        .as_array()
        .unwrap()
        .iter()
        .find(|condition| condition["type"] == "MemoryKept")
        .cloned()
        .unwrap_or_default()
}

#[test]
fn a_runtime_that_is_unknown_missing_or_not_the_required_one_runs_nothing() {
    let mut rig = Rig::new();
    rig.configure(
        "sandbox: {runtimes: {absent: {program: /no/such, kind: runc}, broken: {program: 'false', kind: runc}},
                   required_runtimes: {strict: absent}}",
    );
    for (arguments, cause) in [
        (&["--runtime", "kata"][..], "use native, gvisor, runc, absent, broken"),
        (&["--runtime", "/bin/sh"], "give a runtime's name"),
        (&["--runtime", "broken"], "cannot start the sandbox with /usr/bin/false"),
        (&["-a", "strict"], "needs \"/no/such\""),
        (&["-a", "strict", "--runtime", "native"], "requires the runtime \"absent\""),
    ] {
        let done = rig.run(&[&["run"], arguments, &["--", "echo", "ran"]].concat());
        assert!(done.code != 0 && done.out.is_empty() && done.err.contains(cause), "{done:?}");
    }
    assert_eq!(rig.ax(&["run", "--runtime", "native", "--", "echo", "ran"]), "ran");

    let done = rig.run(&["doctor"]);
    let failed: Vec<_> = done.out.lines().filter(|line| line.starts_with("FAILED")).collect();
    assert_eq!((done.code, failed.len()), (1, 2), "{done:?}");
    assert!(failed[0].contains("needs \"/no/such\"") && failed[1].contains("with /usr/bin/false"), "{done:?}");
}

#[test]
#[ignore = "needs runsc and runc"]
fn doctor_starts_a_sandbox_under_each_runtime_that_is_named() {
    for mut rig in Rig::for_each_user() {
        rig.configure("sandbox: {runtime: runc, required_runtimes: {strict: gvisor, own: native}}");
        let report = rig.ax(&["doctor"]);
        assert_eq!(report.matches("a sandbox starts under").count(), 2, "{report}");
    }
}

#[test]
fn an_ax_yaml_that_was_only_found_names_no_program_and_a_misspelt_runtime_is_refused() {
    let rig = Rig::on_sqlite();
    rig.write("ax.yaml", "sandbox: {required_runtimes: {default: gvsior}}");
    assert!(rig.refused(&["run", "--", "true"]).contains("one of native, gvisor, runc"));
    rig.write("ax.yaml", "sandbox: {runtime: own, runtimes: {own: {program: 'true', kind: runc}}}");
    assert!(rig.refused(&["run", "--", "true"]).contains("name the file with --config"));
    assert!(rig.run(&["doctor"]).out.contains("name the file with --config"));
}

#[test]
#[ignore = "needs runsc and runc"]
fn a_workspace_is_changed_copied_and_suspended() {
    for (rig, runtime) in
        RUNTIMES.into_iter().flat_map(|runtime| Rig::for_each_user().into_iter().map(move |rig| (rig, runtime)))
    {
        rig.write("src/a", "a\n");
        let marker = format!("held-{}", rig.folder.path().display());
        let script =
            format!("python3 -c 'import os; os.rename(\"src\", \"lib\")'; id -un >> lib/a; ls; sleep 1000 # {marker}");
        rig.ax(&["run", "-d", "--debug", "--name", "t", "--runtime", runtime, "--dir", ".", "--", "sh", "-c", &script]);
        rig.until_printed("t", "lib");
        rig.ax(&["cp", rig.write("b", "copied").to_str().unwrap(), "task/t:lib"]);
        rig.ax(&["suspend", "t"]);
        until(|| {
            (!is_running(&marker) && fs::read_dir(rig.home().join("scratch")).unwrap().count() <= 1).then_some(())
        });
        assert!(rig.ax(&["diff", "t"]).contains("+agent"));
        assert_eq!(rig.ax(&["ssh", "t", "--", "sh", "-c", "head -2 lib/a; cat lib/b"]), "a\nagent\ncopied");
        rig.ax(&["delete", "t"]);
    }
}

#[test]
#[ignore = "needs runsc and runc"]
fn the_gateway_allows_and_denies_with_and_without_the_proxy() {
    let Web { rig, a, b, .. } = &Web::new();
    for (runtime, flags) in RUNTIMES.into_iter().flat_map(|runtime| [(runtime, ""), (runtime, "--noproxy '*'")]) {
        let script = format!(
            "curl -fsS {flags} https://{a}/; curl -fsS $AX_METADATA_URL/healthz; curl -fsS {flags} https://{b}/"
        );
        let done = rig.run(&["run", "--runtime", runtime, "--allow", a, "--", "sh", "-c", &script]);
        assert_eq!(done.out.replace('\n', ""), "hellook", "{runtime}: {done:?}");
        assert!(done.code != 0 && done.err.contains("add --allow b.site.test"), "{runtime}: {done:?}");
    }
}

#[test]
#[ignore = "needs runsc and runc"]
fn a_shell_has_a_terminal_and_input_flows_whole() {
    for runtime in RUNTIMES {
        let rig = Rig::new();
        rig.ax(&["run", "-d", "--debug", "--name", "t", "--runtime", runtime, "--", "sh", "-c", "echo up; sleep 1000"]);
        rig.until_printed("t", "up");
        python(&rig, "ssh_terminal.py", &[&format!("unix:{}", rig.server_folder().join("ax.sock").display())]);
        let input = "0123456789".repeat(300_000);
        assert!(rig.run_with_input(&["ssh", "t", "--", "cat"], input.clone()).out == input);
    }
}

#[test]
#[ignore = "needs runsc and runc"]
fn an_image_without_a_c_library_runs_and_running_out_of_memory_is_named() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let image = registry.push("agent:1", &TestImage::busybox());
    for runtime in RUNTIMES {
        let script = "test ! -e /lib/x86_64-linux-gnu && echo a > /new && echo b > /tmp/b && cat /new /tmp/b";
        assert_eq!(rig.ax(&["run", "--runtime", runtime, "--image", &image, "--", "sh", "-c", script]), "a\nb");
        if rustix::process::geteuid().is_root() {
            let hog = ["--memory", "200Mi", "--", "python3", "-c", "b'x' * (1 << 30)"];
            rig.refused(&[&["run", "--name", runtime, "--runtime", runtime], &hog[..]].concat());
            assert_eq!(rig.status(runtime)["reason"], "OOMKilled");
        }
    }
}

#[test]
#[ignore = "needs runsc"]
fn a_required_runtime_holds_for_tasks_and_conversations() {
    let (mut rig, model) =
        (Rig::new(), ModelServer::script(vec![Answer::bash(KERNEL), Answer::bash(KERNEL), Answer::text("done")]));
    rig.env.extend(model.env(Provider::Anthropic));
    rig.configure("sandbox: {required_runtimes: {'*': gvisor, trusted: native}}");
    assert_eq!(rig.ax(&["run", "--", "sh", "-c", KERNEL]), "gvisor");
    assert_eq!(rig.ax(&["run", "-a", "trusted", "--", "sh", "-c", KERNEL]), "host");
    assert!(rig.refused(&["exec", "--yes", "--runtime", "runc", "--input", "go"]).contains("requires the runtime"));
    rig.ax(&["exec", "--yes", "--input", "go"]);
    assert_eq!(model.requests().pop().unwrap().tool_results[0].text.trim(), "gvisor");
}

#[test]
#[ignore = "needs runsc"]
fn a_counter_in_memory_survives_suspensions_a_collection_and_a_restart_of_the_server() {
    for rig in Rig::for_each_user() {
        start_counter(&rig, "true", json!({"runtime": "gvisor"}));
        for expected in ["1", "2", "3"] {
            assert_eq!(count(&rig), expected);
            rig.ax(&["suspend", "t"]);
            assert_eq!(memory_condition(&rig)["status"], "True", "{}", memory_condition(&rig));
            rig.ax(&["gc", "--older-than", "1h"]);
            rig.crash();
        }
        assert_eq!(rig.ax(&["ssh", "t", "--", "cat", "/tmp/held", "last"]), "1\n2\n3\n3");
        assert_eq!(rig.ax(&["logs", "t"]).matches("started").count(), 1);
        assert_eq!(rig.events("t", "memory_kept").len(), 3);

        rig.ax(&["suspend", "t"]);
        rig.ax(&["fork", "task/t", "--name", "copy"]);
        rig.ax(&["resume", "copy"]);
        until(|| (rig.ax(&["logs", "copy"]).matches("started").count() == 2).then_some(()));

        // A clean stop while it runs keeps the memory, and a crash loses it.
        assert_eq!(count(&rig), "4");
        rig.ax(&["daemon", "stop"]);
        assert_eq!((count(&rig).as_str(), rig.events("t", "interrupted").len()), ("5", 0));
        rig.crash();
        assert_eq!((count(&rig).as_str(), memory_condition(&rig)), ("1", Value::Null));
    }
}

#[test]
#[ignore = "needs runsc"]
fn a_command_that_sleeps_goes_on_in_the_middle_of_its_script() {
    let script = "for round in 1 2; do curl -fsS -X POST \"$AX_METADATA_URL/metadata/v1alpha1/ax/sleep?for=1s\"; echo $round; done";
    let rig = Rig::new();
    rig.ax(&["run", "-d", "--name", "t", "--runtime", "gvisor", "--", "sh", "-ec", script]);
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "slept\n1\nslept\n2");
    assert_eq!(rig.events("t", "memory_kept").len(), 2);
}

#[test]
#[ignore = "needs runsc"]
fn a_failed_checkpoint_falls_back_to_files_and_says_so() {
    for (first, sandbox, is_lost) in [
        // gVisor cannot keep a file that is open and deleted.
        ("touch loses", json!({"runtime": "gvisor"}), true),
        ("true", json!({"runtime": "gvisor", "filesOnly": true}), false),
    ] {
        let rig = Rig::new();
        start_counter(&rig, first, sandbox);
        assert_eq!([count(&rig), count(&rig)], ["1", "2"]);
        rig.ax(&["suspend", "t"]);
        assert_eq!(rig.ax(&["ssh", "t", "--", "cat", "last"]), "2");
        assert_eq!(count(&rig), "1");
        assert_eq!(rig.ax(&["describe", "t"]).contains("only its files were kept"), is_lost);
    }
}

#[test]
#[ignore = "needs runsc"]
fn memory_is_not_restored_by_an_import_or_under_another_runtime() {
    let (mut rig, other) = (Rig::new(), Rig::new());
    rig.configure("sandbox: {runtime: gvisor}");
    start_counter(&rig, "true", json!({}));
    assert_eq!(count(&rig), "1");
    rig.ax(&["suspend", "t"]);
    other.ax(&["import", other.write("export", rig.ax(&["export", "task/t", "--files"]) + "\n").to_str().unwrap()]);
    assert_eq!(memory_condition(&other), Value::Null);

    rig.ax(&["daemon", "stop"]);
    rig.configure("sandbox: {runtime: native}");
    assert_eq!(count(&rig), "1");
    assert!(memory_condition(&rig)["message"].as_str().unwrap().contains("only a sandbox under gVisor"));
}
