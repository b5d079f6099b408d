//! Network namespaces for servers, inside one of the test's own.
//!
//! Each server has two links. The inner one leads to the other servers, the database and the bucket. The outer one
//! leads to what agents talk to, which a server that is cut off could still reach.

use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};

use crate::rig::until;

pub(super) const INNER: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 254);
pub(super) const OUTER: Ipv4Addr = Ipv4Addr::new(10, 78, 0, 254);
const IS_INSIDE: &str = "AX_TEST_OWN_NETWORK";

fn sh(script: &str) {
    let done = Command::new("sh").args(["-ec", &format!("PATH=$PATH:/usr/sbin\n{script}")]).output().unwrap();
    assert!(done.status.success(), "{script}: {}", String::from_utf8_lossy(&done.stderr));
}

/// Runs the calling test again in a network of its own, where `test` is called.
pub(super) fn in_own_network(test: impl FnOnce()) {
    if std::env::var_os(IS_INSIDE).is_some() {
        sh(&format!(
            "ip link set lo up
             ip link add name inner up type bridge; ip address add {INNER}/24 dev inner
             ip link add name outer up type bridge; ip address add {OUTER}/24 dev outer
             ip link set inner address 02:00:00:00:77:fe; ip link set outer address 02:00:00:00:78:fe"
        ));
        return test();
    }
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.args(["--map-current-user", "--keep-caps"]);
    }
    unshare.arg("--net").arg(std::env::current_exe().unwrap()).env(IS_INSIDE, "1");
    let name = std::thread::current().name().unwrap().to_owned();
    let done = unshare.args([&name, "--exact", "--include-ignored", "--nocapture"]).output().unwrap();
    let out = String::from_utf8_lossy(&done.stdout);
    println!("{out}{}", String::from_utf8_lossy(&done.stderr));
    assert!(done.status.success() && out.contains("1 passed"));
}

pub(super) struct Machine {
    /// Keeps the namespace until its input closes.
    keeper: Child,
    number: usize,
}

impl Machine {
    pub(super) fn new(number: usize) -> Self {
        let keeper = Command::new("unshare").args(["--net", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
        let (pid, network) =
            (keeper.id(), |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap());
        until(|| (network(&pid.to_string()) != network("self")).then_some(()));
        for (link, subnet) in [("inner", "10.77.0"), ("outer", "10.78.0")] {
            sh(&format!(
                "ip link add name {link}{number} up master {link} type veth peer name {link} netns {pid}
                 nsenter --net=/proc/{pid}/ns/net sh -ec \
                     'ip link set lo up; ip link set {link} up; ip address add {subnet}.{number}/24 dev {link}'"
            ));
        }
        Self { keeper, number }
    }

    pub(super) fn pid(&self) -> u32 {
        self.keeper.id()
    }

    pub(super) fn address(&self) -> String {
        format!("10.77.0.{}", self.number)
    }

    /// While it is cut off, packets on its inner link vanish.
    pub(super) fn set_cut_off(&self, is_cut_off: bool) {
        sh(&format!("ip link set inner{} {}", self.number, if is_cut_off { "nomaster" } else { "master inner" }));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.keeper.wait().unwrap();
    }
}
