//! What a sandbox cannot see or do.

use std::fs;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use ax_sandbox::{Command, Error, Spec, Stdio};

use crate::fixture::{Host, command, finish, is_gvisor, output, python, sh, shell};

tests![
    the_hosts_files_are_absent,
    only_private_folders_are_writable,
    nothing_is_inherited_from_the_server,
    the_user_has_no_privileges,
    every_namespace_is_new,
    the_hosts_listeners_are_out_of_reach,
    pid_1_cannot_be_killed_or_inspected,
    risky_system_calls_are_refused,
    sandboxes_share_nothing,
    a_command_cannot_start_in_a_descriptor_of_pid_1,
];

async fn the_hosts_files_are_absent() {
    let host = Host::new();
    let private = host.folder(&[("secret", "x")]);
    let sandbox = host.sandbox().await;
    sh(&sandbox, &format!("test ! -e '{}'", private.display())).await;
    assert_eq!(sh(&sandbox, "find /home /tmp /run").await, "/home\n/home/agent\n/tmp\n/run");
    let top = sh(&sandbox, "ls -A / | grep -v '^lib' | xargs").await;
    // What gVisor adds is its own, and nothing of the host's.
    let top = if is_gvisor() { top.replace(".ax ", "") } else { top };
    assert_eq!(top, "bin dev etc home proc run sbin sys tmp usr var");
    let dev = sh(&sandbox, "ls /dev | xargs").await;
    let dev = if is_gvisor() { dev.replace("fuse net ", "") } else { dev };
    assert_eq!(dev, "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero");
    assert_eq!(sh(&sandbox, "test ! -e /etc/shadow; cut -d: -f1 /etc/passwd | xargs").await, "agent root nobody");
}

async fn only_private_folders_are_writable() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let script = "for folder in / /usr /etc /run /.ax /dev/shm /home /home/agent /tmp; do
        if touch $folder/new 2>/dev/null; then echo $folder; fi; done | xargs";
    assert_eq!(sh(&sandbox, script).await, "/dev/shm /home/agent /tmp");
    // gVisor shows the whole tree as one mount.
    if !is_gvisor() {
        let script = "awk '$6 ~ /^rw/ { print $5 }' /proc/self/mountinfo | sort | xargs
            grep -c ' /proc/sys proc ro,' /proc/mounts";
        assert_eq!(sh(&sandbox, script).await, "/dev/pts /dev/shm /home/agent /proc /tmp\n1");
    }
}

async fn nothing_is_inherited_from_the_server() {
    let host = Host::new();
    let (_inheritable, _too) = rustix::pipe::pipe().unwrap();
    let sandbox = host.sandbox().await;
    let env = vec![("LANG".into(), "C".into()), ("A".into(), "b=c".into())];
    let variables = output(&sandbox, Command { env, ..command(&["env"]) }).await;
    let is_ours = |line: &str| line.starts_with("PATH=/usr/") || (is_gvisor() && line == "LD_PRELOAD=/dev/.statx.so");
    let variables: Vec<_> = variables.lines().filter(|line| !is_ours(line)).collect();
    assert_eq!(variables, ["A=b=c", "HOME=/home/agent", "LANG=C", "USER=agent"]);
    assert_eq!(sh(&sandbox, "ls /proc/$$/fd; :").await, "0\n1\n2");
    assert_eq!(output(&sandbox, command(&["env", "--list-signal-handling", "true"])).await, "");
    assert_eq!(sh(&sandbox, "cd /proc; set -- [0-9]*; echo $#").await, "2");
}

async fn the_user_has_no_privileges() {
    let host = Host::new();
    let spec = host.spec();
    let sandbox = host.start(spec.clone()).await;
    assert!(sh(&sandbox, "id").await.starts_with("uid=1000(agent) gid=1000(agent)"));
    let script = "awk '/^(Cap|NoNewPrivs|Seccomp:)/ { print $2 }' /proc/self/status | xargs";
    let (sets, rest) = if is_gvisor() { (4, "2") } else { (5, "1 2") };
    let none = "0000000000000000 ".repeat(sets) + rest;
    assert_eq!(sh(&sandbox, script).await, none);
    // PID 1 keeps CAP_WAKE_ALARM, which only stops commands from changing its priority.
    assert_eq!(sh(&sandbox, &script.replace("self", "1")).await.replace("0000000800000000", "0000000000000000"), none);
    if !is_gvisor() {
        assert_eq!(sh(&sandbox, "cat /proc/sys/user/max_user_namespaces").await, "0");
    }
    sh(&sandbox, "touch made").await;
    let made = fs::metadata(spec.dir.join("home/made")).unwrap();
    assert!(made.uid() != 0 && made.uid() == ax_sandbox::host_owner().0);
}

async fn every_namespace_is_new() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    if is_gvisor() {
        return assert_ne!(sh(&sandbox, "uname -r").await, rustix::system::uname().release().to_str().unwrap());
    }
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let path = format!("/proc/self/ns/{kind}");
        assert_ne!(sh(&sandbox, &format!("readlink {path}")).await, fs::read_link(path).unwrap().to_str().unwrap());
    }
}

async fn the_hosts_listeners_are_out_of_reach() {
    let host = Host::new();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = tcp.local_addr().unwrap().port();
    let name = format!("ax-test-{port}");
    let _unix = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    let program = format!(
        "import socket as s
print(s.socket().connect_ex(('127.0.0.1', {port})), s.socket(s.AF_UNIX).connect_ex('\\0{name}'))"
    );
    assert_eq!(python(&host.sandbox().await, &program).await, format!("{0} {0}", libc::ECONNREFUSED));
}

async fn pid_1_cannot_be_killed_or_inspected() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    finish(sandbox.spawn(shell("for signal in $(seq 64); do kill -$signal 1 || :; done; kill -9 -1")).await.unwrap())
        .await;
    // gVisor shows its variables and descriptors, in which there is nothing of the host's.
    for name in if is_gvisor() { &["mem", "exe"][..] } else { &["mem", "exe", "environ", "fd/0"] } {
        sh(&sandbox, &format!("head -c1 /proc/1/{name} 2>&1 | grep -q denied")).await;
    }
    sh(&sandbox, "! ls -l /proc/1/fd 2>&1 | grep host:").await;
    sh(&sandbox, if is_gvisor() { ":" } else { "! renice 19 -p 1" }).await;
    let attach = format!("import ctypes; print(ctypes.CDLL(None).ptrace({}, 1, 0, 0))", libc::PTRACE_ATTACH);
    assert_eq!(python(&sandbox, &attach).await, "-1");
}

async fn risky_system_calls_are_refused() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    // Without the filter, each of these would succeed or fail in another way.
    let calls = [
        (libc::SYS_unshare, format!("{}", libc::CLONE_NEWUSER), libc::EPERM),
        (libc::SYS_clone, format!("{}", libc::CLONE_NEWUSER), libc::EPERM),
        (libc::SYS_clone3, "0, 0".into(), libc::ENOSYS),
        (libc::SYS_keyctl, "-1".into(), libc::EPERM),
        (libc::SYS_bpf, "-1, 0, 0".into(), libc::EPERM),
        (libc::SYS_io_uring_setup, "0, 0".into(), libc::ENOSYS),
        (libc::SYS_userfaultfd, "1".into(), libc::EPERM),
        (libc::SYS_perf_event_open, "0, 0, 0, 0, 0".into(), libc::EPERM),
        (libc::SYS_mount, "0, 0, 0, 0, 0".into(), libc::EPERM),
        (libc::SYS_prlimit64, "1, 0, 0, 0".into(), libc::EPERM),
        (libc::SYS_socket, format!("{}, 0xff, 0", libc::AF_VSOCK), libc::EAFNOSUPPORT),
        (libc::SYS_ioctl, format!("0, {}, 0", libc::TIOCSTI), libc::EPERM),
        (libc::SYS_ioctl, format!("0, {}, 0", libc::TIOCSTI + (1 << 32)), libc::EPERM),
        (libc::SYS_ioctl, format!("0, {}, 0", libc::TIOCLINUX), libc::EPERM),
    ];
    for (number, arguments, errno) in calls {
        let program = format!(
            "import ctypes as c
print(c.CDLL(None, use_errno=True).syscall(*map(c.c_long, [{number}, {arguments}])), c.get_errno())"
        );
        let stdio = Stdio::Terminal { rows: 24, cols: 80 };
        let result = output(&sandbox, Command { stdio, ..command(&["python3", "-Sc", &program]) }).await;
        assert_eq!(result, format!("-1 {errno}"), "system call {number}({arguments})");
    }
}

async fn sandboxes_share_nothing() {
    let host = Host::new();
    let first = host.sandbox().await;
    let second = host.start(Spec { hostname: "a b\n".repeat(30), ..host.spec() }).await;
    sh(&first, "touch /tmp/a ~/a /dev/shm/a").await;
    assert_eq!(sh(&second, "find /tmp ~ /dev/shm -type f; uname -n").await, "a-b-".repeat(16));
}

async fn a_command_cannot_start_in_a_descriptor_of_pid_1() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    for fd in 0..20 {
        let cwd = format!("/proc/self/fd/{fd}").into();
        match sandbox.spawn(Command { cwd, ..command(&["pwd"]) }).await {
            Ok(process) if is_gvisor() => assert_eq!(finish(process).await.1, "/proc\n"),
            other => assert!(matches!(other, Err(Error::BadPath { .. }))),
        }
    }
}
