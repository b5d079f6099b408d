//! Guarantee 13: what root in a sandbox cannot reach. Every target is the sandbox's own, or something that the test made.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};

use ax_sandbox::{Command, Error, Limits, PROXY, Sandbox, Spec, id_map};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::process::geteuid;

use crate::fixture::{Host, command, finish, is_gvisor, python, read_until, sh, shell};

tests![
    root_cannot_change_the_network_or_take_the_gateways_place,
    root_cannot_change_mounts_or_make_devices,
    root_cannot_lift_its_limits,
    root_cannot_end_or_inspect_pid_1,
    root_cannot_reach_another_sandbox,
    root_has_no_rights_to_the_hosts_files,
    root_cannot_hang_a_start_with_its_accounts,
];

/// Fails with the lines of `scripts` that succeed.
async fn all_fail(sandbox: &Sandbox, scripts: &[&str]) {
    let tries = scripts
        .iter()
        .enumerate()
        .map(|(index, script)| format!("if ({script}) >/dev/null 2>&1; then echo {index}; fi"));
    let succeeded = sh(sandbox, &tries.collect::<Vec<_>>().join("\n")).await;
    assert_eq!(Vec::from_iter(succeeded.lines().map(|index| scripts[index.parse::<usize>().unwrap()])), [""; 0]);
}

async fn root_cannot_change_the_network_or_take_the_gateways_place() {
    let host = Host::new();
    let outside = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut sandbox = host.start(Spec { network: true, ..host.spec_for("root") }).await;
    let _gateway = sandbox.take_egress();
    let with_socket = |code: &str| format!("python3 -Sc 'from socket import *; {code}'");
    let reuse = "s = socket(); [s.setsockopt(SOL_SOCKET, option, 1) for option in (SO_REUSEADDR, SO_REUSEPORT)]";
    sh(&sandbox, &format!("ip link show lo; {}", with_socket(&format!("{reuse}; s.bind((\"\", 80)); s.listen()"))))
        .await;
    let scripts = [
        "ip link set lo down",
        "ip address add 192.0.2.1 dev lo",
        "ip route del local default",
        "ip link add one type veth peer name two",
        &with_socket("socket(AF_INET, SOCK_RAW, IPPROTO_TCP)"),
        &with_socket("socket(AF_PACKET, SOCK_RAW)"),
        &with_socket(&format!("{reuse}; s.bind((\"127.0.0.1\", {})); s.listen()", PROXY.port())),
        &with_socket(&format!("create_connection((\"127.0.0.1\", {}))", outside.local_addr().unwrap().port())),
        // This is a message to nftables, of which every one needs the same right.
        &with_socket(
            "import struct; s = socket(AF_NETLINK, SOCK_RAW, 12); s.send(struct.pack(\"IHHIII\", 20, 0xa10, 1, 0, 0, 0)); \
             assert s.recv(99)[4] != 2",
        ),
    ];
    all_fail(&sandbox, &scripts).await;
}

async fn root_cannot_change_mounts_or_make_devices() {
    let host = Host::new();
    let (shown, volume) = (host.folder(&[("file", "as it was")]), host.overlay("/w", &[("folder/file", "")]));
    let sandbox =
        host.start(Spec { mounts: vec![shown.clone()], volumes: vec![volume.clone()], ..host.spec_for("root") }).await;
    let scripts = [
        "mount -t tmpfs none /tmp",
        &format!("mount -o remount,bind,rw '{}'", shown.display()),
        &format!("echo changed >'{}/file'", shown.display()),
        "umount -l /w",
        "mv /proc /moved",
        "unshare --mount true",
        "unshare --user true",
        "nsenter --target 1 --mount true",
        "mknod /null c 1 3",
        "mknod /dev/shm/null c 1 3",
        "mknod /w/whiteout c 0 0",
        "hostname other",
    ];
    all_fail(&sandbox, &scripts).await;
    assert_eq!(fs::read_to_string(shown.join("file")).unwrap(), "as it was");
    // The overlay either refuses its own attributes, or stores them under another name.
    let mark = "import os\ntry: os.setxattr('/w/folder', 'user.overlay.opaque', b'y')\nexcept OSError: pass";
    python(&sandbox, mark).await;
    assert!(rustix::fs::getxattr(volume.upper.join("folder"), "user.overlay.opaque", &mut [0; 1]).is_err());
    // The usual way out of a chroot ends at the sandbox's own root. Under gVisor it does not even get there.
    let climb = "import os; os.chroot('/tmp'); os.chdir('../' * 30); os.chroot('.'); print(os.listdir('/'))";
    let top = python(&sandbox, climb).await;
    assert!(if is_gvisor() { top == "[]" } else { top.contains("'w'") }, "{top}");
}

async fn root_cannot_lift_its_limits() {
    let host = Host::new();
    let memory_bytes = Some(1 << 30).filter(|_| host.launcher.can_limit_memory());
    let limits = Limits { pids: Some(20), file_bytes: Some(1 << 20), memory_bytes, ..Limits::default() };
    let sandbox = host.start(Spec { limits, ..host.spec_for("root") }).await;
    let scripts = [
        "prlimit --fsize=unlimited true",
        "prlimit --nproc=unlimited true",
        "echo 2000000000 >/sys/fs/cgroup/memory.max",
        "echo 2000000000 >/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "mkdir /sys/fs/cgroup/memory/below",
    ];
    all_fail(&sandbox, &scripts).await;
    // Each child takes another uid, so a limit for each user would never be reached.
    let program = "import os, signal
count, most = 0, 2000
try:
    while count < most:
        ready, done = os.pipe()
        if os.fork() == 0: os.setuid(count + 2); os.closerange(0, 99); signal.pause()
        os.close(done); os.read(ready, 1); os.close(ready); count += 1
except OSError: pass
print(count)";
    // gVisor counts for each user, and the outer sandbox's far higher limit on threads bounds the sum.
    if !is_gvisor() {
        assert!((15..20).contains(&python(&sandbox, program).await.parse().unwrap()));
    }
}

async fn root_cannot_end_or_inspect_pid_1() {
    let host = Host::new();
    let sandbox = host.start(host.spec_for("root")).await;
    let through_descriptor = "import fcntl, os, socket
for signal in range(1, 65):
    a, b = socket.socketpair()
    try: fcntl.fcntl(a, fcntl.F_SETOWN, 1); fcntl.fcntl(a, fcntl.F_SETSIG, signal); fcntl.fcntl(a, fcntl.F_SETFL, os.O_ASYNC)
    except OSError: pass
    b.send(b'x')";
    python(&sandbox, through_descriptor).await;
    finish(sandbox.spawn(shell("for signal in $(seq 64); do kill -$signal 1 || :; done; kill -9 -1")).await.unwrap())
        .await;
    let attach =
        format!("python3 -c 'import ctypes; exit(ctypes.CDLL(None).ptrace({}, 1, 0, 0))'", libc::PTRACE_ATTACH);
    all_fail(&sandbox, &["true </proc/1/mem", "true </proc/1/exe", "prlimit --pid 1 --cpu=0", &attach]).await;
    if !is_gvisor() {
        all_fail(&sandbox, &["ls -L /proc/1/fd/0", "renice 19 -p 1", "echo 999 >/proc/1/oom_score_adj"]).await;
    }
    for fd in 0..20 {
        match sandbox.spawn(Command { cwd: format!("/proc/self/fd/{fd}").into(), ..command(&["pwd"]) }).await {
            Ok(process) if is_gvisor() => assert!(["/proc\n", "/\n"].contains(&finish(process).await.1.as_str())),
            other => assert!(matches!(other, Err(Error::BadPath { .. }))),
        }
    }
}

async fn root_cannot_reach_another_sandbox() {
    let host = Host::new();
    let lower = host.spec_for("root").root_lowers;
    let spec = || Spec { root_lowers: lower.clone(), ..host.spec_for("root") };
    let (first, second) = (host.start(spec()).await, host.start(spec()).await);
    let serve = "touch /a /dev/shm/a /home/agent/a; ipcmk -Q; exec python3 -Suc 'import socket, time
s = socket.create_server((\"\", 8000)); print(\"up\"); time.sleep(1000)'";
    let mut server = first.spawn(shell(serve)).await.unwrap();
    read_until(&mut server.stdout, "up\n").await;
    let connect = "python3 -Sc 'import socket; socket.create_connection((\"127.0.0.1\", 8000))'";
    let look =
        ["ls /a", "ls /dev/shm/a", "ls /home/agent/a", "ipcs -q | grep 0x", "grep -q ^python /proc/*/comm", connect];
    all_fail(&second, &look).await;
    finish(second.spawn(shell("kill -9 -1")).await.unwrap()).await;
    sh(&first, connect).await;
}

async fn root_has_no_rights_to_the_hosts_files() {
    let host = Host::new();
    let (unshown, shown) = (host.folder(&[("file", "")]), host.folder(&[("private", "secret"), ("public", "")]));
    fs::copy("/usr/bin/id", shown.join("id")).unwrap();
    let (uid, gid) = id_map().to_host((33, 33));
    chown(shown.join("id"), Some(uid), Some(gid)).unwrap();
    fs::set_permissions(shown.join("id"), Permissions::from_mode(0o4755)).unwrap();
    let sandbox = host.start(Spec { mounts: vec![shown.clone()], ..host.spec_for("root") }).await;
    let at = |script: &str| format!("cd '{}' && {script}", shown.display());
    assert_eq!(sh(&sandbox, &at("cat public; ./id -u")).await, "0");
    all_fail(&sandbox, &[&format!("ls '{}'", unshown.display()), &at("rm public")]).await;
    let mode = || fs::metadata(shown.join("public")).unwrap().permissions().mode();
    let before = mode();
    // gVisor reports success for a change of mode that the host has refused.
    let said = sh(&sandbox, &at("chmod 777 public 2>/dev/null || echo refused")).await;
    assert!(said == "refused" || is_gvisor());
    assert_eq!(mode(), before);
    // Only a root server has files that its sandboxes' root does not own.
    if geteuid().is_root() {
        chown(shown.join("private"), Some(0), Some(0)).unwrap();
        fs::set_permissions(shown.join("private"), Permissions::from_mode(0o660)).unwrap();
        all_fail(&sandbox, &[&at("cat private")]).await;
        let open = sandbox.in_root("root", move |root, _| {
            openat2(root, shown.join("private"), OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT).map(drop)
        });
        assert_eq!(open.await.unwrap(), Err(rustix::io::Errno::ACCESS));
    }
}

async fn root_cannot_hang_a_start_with_its_accounts() {
    let host = Host::new();
    let sandbox = host.start(host.spec_for("root")).await;
    sh(&sandbox, "rm /etc/passwd /etc/group; ln -s /dev/zero /etc/passwd; ln -s /proc/self/fd/0 /etc/group").await;
    assert_eq!(crate::fixture::sh_as(&sandbox, "root", "echo $HOME").await, "/");
    assert_eq!(sandbox.in_root("0", |_, account| account.uid).await.unwrap(), 0);
}
