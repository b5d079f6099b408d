//! What programs read in `/sys`.

use ax_sandbox::{Limits, Spec};

use crate::fixture::{Host, is_gvisor, sh};

tests![the_processors_are_shown_and_nothing_else_of_the_host, the_jvm_finds_the_sandboxs_limits];

async fn the_processors_are_shown_and_nothing_else_of_the_host() {
    let host = Host::new();
    let count = std::fs::read_to_string("/proc/cpuinfo").unwrap().matches("processor\t").count();
    // The second sandbox is like the first, and so may come from a spare.
    for spec in [host.spec(), host.spec(), host.spec_for("root")] {
        let sandbox = host.start(spec).await;
        let script = "cd /sys/devices/system/cpu; cat possible present >/dev/null; if mkdir /sys/new 2>/dev/null; then exit 1; fi
            lscpu | awk '/^CPU.s.:/ { print $2 }'";
        let seen: usize = sh(&sandbox, script).await.parse().unwrap();
        assert!(seen == count || is_gvisor(), "{seen}");
        if !is_gvisor() {
            sh(&sandbox, "cd /sys; test -d devices/system/cpu/cpu0/topology -a ! -e class -a ! -e firmware").await;
        }
    }
}

async fn the_jvm_finds_the_sandboxs_limits() {
    let host = Host::new();
    let limits = Limits { cpu_millis: Some(1000), memory_bytes: Some(768 << 20), ..Limits::default() };
    if host.launcher.can_enforce(&limits).is_err() {
        return assert!(!rustix::process::geteuid().is_root(), "root has cgroups");
    }
    let sandbox = host.start(Spec { limits, ..host.spec_for("root") }).await;
    let script = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
    assert_eq!(sh(&sandbox, script).await, (768 << 20).to_string());
    let settings = sh(&sandbox, "java -Xlog:gc+init -version").await;
    assert!(settings.contains("Memory: 768M") && settings.contains(" 1 available"), "{settings}");
}
