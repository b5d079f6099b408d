//! A sandbox that was begun ahead is like any other.

use std::fs;

use crate::rig::{Rig, until};

/// Every mount with its options, the files that ax made, and the privileges of the command and of PID 1.
const DESCRIBE: &str =
    "cut -d' ' -f5,6 /proc/self/mountinfo | sort
    find / /dev -xdev \\( -path /usr -o -path '/etc/*/*' -o -path '/var/lib/*' \\) -prune -o -printf '%p %M %U:%G %l\n' | sort
    cat /etc/passwd /etc/hosts /proc/sys/user/max_user_namespaces /proc/sys/net/ipv4/ip_unprivileged_port_start
    cat /proc/self/uid_map /proc/self/cgroup /proc/self/limits; touch /sys/x /dev/x 2>&1
    grep -E '^(Pid|Uid|Gid|Cap|NoNew|Seccomp)' /proc/1/status /proc/$$/status; ls /proc/$$/fd /etc/ssl; echo described";

/// The name and the parent.
fn process(pid: u32) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    Some((name.into(), rest.split(' ').nth(1)?.parse().ok()?))
}

fn spare_of(server: u32) -> Option<u32> {
    let is_spare = |pid| process(pid).filter(|(name, _)| name == "ax-spare").and_then(|(_, zygote)| process(zygote));
    let mut pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.find(|pid| is_spare(*pid).is_some_and(|(_, parent)| parent == server))
}

#[test]
fn a_spare_gives_the_same_sandbox_as_a_new_start_or_is_passed_over() {
    for rig in Rig::for_each_user() {
        let flags = [["--dir", "."], ["--user", "root"], ["--user", "1234"], ["--mount", "/etc/ssl"]];
        for (flags, suits) in flags.into_iter().zip([true, true, true, false]) {
            let script = format!("{DESCRIBE}; exec sleep 1000");
            let describe = || {
                rig.ax(&[&["run", "-d", "--name", "t"], &flags[..], &["--", "sh", "-c", &script]].concat());
                rig.until_printed("t", "described");
                rig.ax(&["logs", "t"])
            };
            rig.ax(&["daemon", "stop"]);
            let (fresh, server) = (describe(), rig.server_pid());
            let spare = until(|| spare_of(server));
            rig.ax(&["delete", "task/t"]);
            assert_eq!(describe(), fresh);
            until(|| (process(spare).map(|(name, _)| name) == suits.then(|| "ax-sandbox".into())).then_some(()));
            rig.ax(&["delete", "task/t"]);
        }
    }
}
