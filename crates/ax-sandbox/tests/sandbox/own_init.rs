//! A command as PID 1.

use ax_sandbox::{Error, Spec};

use crate::fixture::{Host, command, finish, is_gvisor, read_until, sh, shell};

tests![
    a_command_becomes_pid_1_and_its_end_is_the_sandboxs,
    a_pid_1_without_handlers_can_be_killed,
    pid_1_is_replaced_only_once_and_where_prepared,
];

async fn a_command_becomes_pid_1_and_its_end_is_the_sandboxs() {
    let host = Host::new();
    let sandbox = host.start(Spec { replaceable_init: true, ..host.spec() }).await;
    let script = "trap 'exit 7' TERM; awk '/^(CapEff|Seccomp):/ { print $2 }' /proc/1/status; ls /home; echo $$
        setsid sleep 1000 & wait";
    let mut init = sandbox.replace_init(shell(script)).await.unwrap();
    read_until(&mut init.stdout, "0000000000000000\n2\nagent\n1\n").await;
    assert_eq!(init.handle.pid(), 1);
    let mut other = sandbox.spawn(shell("cat /proc/1/comm; echo $$; exec sleep 1000")).await.unwrap();
    read_until(&mut other.stdout, &format!("sh\n{}\n", other.handle.pid())).await;
    init.handle.signal(libc::SIGTERM);
    assert_eq!(finish(init).await.0, 7);
    match other.handle.wait().await {
        // gVisor reports the end of a PID 1 ahead of that of the others.
        Err(Error::Stopped) if is_gvisor() => {}
        end => assert_eq!(end.unwrap(), 128 + libc::SIGKILL),
    }
    assert!(matches!(sandbox.spawn(shell("")).await, Err(Error::Stopped)));
}

async fn a_pid_1_without_handlers_can_be_killed() {
    let host = Host::new();
    let sandbox = host.start(Spec { replaceable_init: true, ..host.spec() }).await;
    assert_eq!(sh(&sandbox, "echo before").await, "before");
    let init = sandbox.replace_init(command(&["sleep", "1000"])).await.unwrap();
    init.handle.signal(libc::SIGKILL);
    assert_eq!(finish(init).await.0, 128 + libc::SIGKILL);
}

async fn pid_1_is_replaced_only_once_and_where_prepared() {
    let host = Host::new();
    let sleep = || command(&["sleep", "1000"]);
    assert!(matches!(host.sandbox().await.replace_init(sleep()).await, Err(Error::InitNotReplaceable)));
    let sandbox = host.start(Spec { replaceable_init: true, ..host.spec() }).await;
    sandbox.replace_init(sleep()).await.unwrap();
    assert!(matches!(sandbox.replace_init(sleep()).await, Err(Error::InitNotReplaceable)));
    let sandbox = host.start(Spec { replaceable_init: true, ..host.spec() }).await;
    assert!(matches!(sandbox.replace_init(command(&["no-such"])).await, Err(Error::CommandNotFound { .. })));
}
