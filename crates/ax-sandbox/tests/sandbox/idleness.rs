//! What the processes of a quiet sandbox wait for.

use ax_sandbox::{Command, Process, Sandbox, Stdio};
use tokio::io::AsyncWriteExt;

use crate::fixture::{Host, command, finish, is_gvisor, read_until, until};

tests![
    every_kind_of_timer_is_found,
    a_wait_without_a_timer_is_told_apart_and_not_disturbed,
    an_alarm_fires_however_often_it_is_looked_for,
];

/// Runs `setup` and then `wait` in Python, and returns once the process sleeps.
async fn waiting(sandbox: &Sandbox, setup: &str, wait: &str) -> Process {
    let program = format!(
        "import ctypes, os, select, signal, socket, struct
libc, later = ctypes.CDLL(None), struct.pack('4l', 0, 0, 1000, 0)
{setup}
print('ready', flush=True)
{wait}"
    );
    let stdio = Stdio::Pipes { stdin: true, merge_stderr: true };
    let mut process = sandbox.spawn(Command { stdio, ..command(&["python3", "-Sc", &program]) }).await.unwrap();
    read_until(&mut process.stdout, "ready\n").await;
    until(async || {
        let load = sandbox.load().await.unwrap();
        load.is_quiet_since(&load, Default::default())
    })
    .await;
    process
}

async fn every_kind_of_timer_is_found() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    for (setup, wait) in [
        ("signal.alarm(1000)", "signal.pause()"),
        ("signal.signal(signal.SIGALRM, print); signal.setitimer(signal.ITIMER_REAL, 1000)", "input()"),
        ("signal.alarm(1000)", "os.execvp('cat', ['cat'])"),
        (
            "t = ctypes.c_void_p(); libc.timer_create(1, None, ctypes.byref(t)); libc.timer_settime(t, 0, later, None)",
            "input()",
        ),
        ("t = libc.timerfd_create(1, 0); libc.timerfd_settime(t, 0, later, None)", "os.read(t, 8)"),
        ("t = libc.timerfd_create(1, 0); libc.timerfd_settime(t, 0, later, None)", "select.select([t], [], [])"),
        ("a, b = socket.socketpair(); a.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, later[16:])", "a.recv(1)"),
    ] {
        let process = waiting(&sandbox, setup, wait).await;
        assert!(sandbox.waits().await.unwrap().has_timer, "{setup}; {wait}");
        process.handle.kill_all();
        assert_eq!(finish(process).await.0, 128 + libc::SIGKILL, "{setup}; {wait}");
    }
}

/// These call libc directly, because Python would repeat a call that was interrupted.
async fn a_wait_without_a_timer_is_told_apart_and_not_disturbed() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let buffer = "ctypes.create_string_buffer(struct.pack('ihh', 0, 1, 0), 64)";
    for (setup, wait) in [
        ("signal.signal(signal.SIGALRM, print); signal.alarm(1000); signal.alarm(0)", format!("read(0, {buffer}, 1)")),
        ("libc.timerfd_create(1, 0)", format!("poll({buffer}, 1, -1)")),
        ("e = select.epoll(); e.register(0, select.EPOLLIN)", format!("epoll_wait(e.fileno(), {buffer}, 1, -1)")),
    ] {
        let mut process = waiting(&sandbox, setup, &format!("print(libc.{wait})")).await;
        let before = sandbox.load().await.unwrap();
        for _ in 0..3 {
            // gVisor does not show what a process waits for.
            assert_eq!(sandbox.waits().await.unwrap().has_timer, is_gvisor(), "{wait}");
        }
        until(async || sandbox.load().await.unwrap().is_quiet_since(&before, Default::default())).await;
        process.stdin.as_mut().unwrap().write_all(b"x").await.unwrap();
        assert_eq!(finish(process).await, (0, "1\n".into()), "{wait}");
    }
}

async fn an_alarm_fires_however_often_it_is_looked_for() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let setup =
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])";
    let wait = "for _ in range(200): signal.setitimer(signal.ITIMER_REAL, 0.002); libc.sigsuspend(bytes(128))";
    let process = waiting(&sandbox, setup, wait).await;
    let looking = async {
        loop {
            sandbox.waits().await.unwrap();
        }
    };
    tokio::select! {
        end = finish(process) => assert_eq!(end, (0, String::new())),
        () = looking => {}
    }
}
