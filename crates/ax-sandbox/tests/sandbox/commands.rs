//! Commands: their streams, exit codes, signals and terminals.

use ax_sandbox::{Command, Error, Stdio};
use futures::FutureExt;
use futures::future::join_all;
use tokio::io::AsyncWriteExt;

use crate::fixture::{Host, command, finish, is_gvisor, output, python, read_all, read_until, sh, shell, until};

tests![
    streams_and_exit_code_arrive,
    standard_streams_can_be_opened_by_name,
    a_command_that_cannot_start_says_why,
    long_arguments_and_variables_arrive_whole,
    commands_run_at_once,
    a_signal_reaches_the_whole_group_and_no_other,
    kill_all_ends_descendants_that_changed_their_limits_and_no_other,
    drain_returns_while_a_background_process_holds_the_pipe,
    a_terminal_controls_resizes_and_interrupts,
    writing_to_an_abandoned_terminal_fails,
    everyday_tools_work,
];

async fn streams_and_exit_code_arrive() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let stdio = Stdio::Pipes { stdin: true, merge_stderr: false };
    let mut process = sandbox.spawn(Command { stdio, ..shell("cat; echo $$ >&2; exit 42") }).await.unwrap();
    assert!(process.handle.wait().now_or_never().is_none());
    process.stdin.take().unwrap().write_all(b"hello").await.unwrap();
    let handle = process.handle.clone();
    assert_eq!(read_all(process.stderr.as_mut().unwrap()).await, format!("{}\n", handle.pid()));
    assert_eq!(finish(process).await, (42, "hello".into()));
    assert_eq!(handle.wait().await.unwrap(), 42);
}

async fn standard_streams_can_be_opened_by_name() {
    let host = Host::new();
    let script = "cat /dev/stdin; echo a >/dev/stdout; echo b >/dev/stderr";
    assert_eq!(sh(&host.sandbox().await, script).await, "a\nb");
}

async fn a_command_that_cannot_start_says_why() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    sh(&sandbox, "echo '#!/no/such' >script; chmod +x script").await;
    let error = async |command| sandbox.spawn(command).await.unwrap_err();
    assert!(matches!(error(command(&["no-such-program"])).await, Error::CommandNotFound { .. }));
    assert!(matches!(error(command(&[])).await, Error::CommandNotFound { .. }));
    assert!(matches!(error(command(&["/etc/passwd"])).await, Error::CannotExecute { .. }));
    assert!(matches!(error(command(&["echo", "a\0b"])).await, Error::CannotExecute { .. }));
    assert!(error(command(&["./script"])).await.to_string().contains("interpreter"));
    assert!(error(Command { cwd: "/nowhere".into(), ..shell("") }).await.to_string().contains("/nowhere"));
    let env = vec![("PATH".into(), "/nowhere".into())];
    assert!(matches!(error(Command { env, ..shell("") }).await, Error::CommandNotFound { .. }));
}

async fn long_arguments_and_variables_arrive_whole() {
    let host = Host::new();
    let long = "x".repeat(100_000);
    let mut command = command(&["sh", "-c", "echo ${#0} ${#1} ${#A} ${#B}", &long, &long]);
    command.env = vec![("A".into(), long.clone()), ("B".into(), long)];
    assert_eq!(output(&host.sandbox().await, command).await, "100000 100000 100000 100000");
}

async fn commands_run_at_once() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let script = |n| format!("touch {n}; until [ $(ls | wc -l) = 20 ]; do sleep 0.05; done; echo {n}; exit {n}");
    let results = join_all((0..20).map(async |n| finish(sandbox.spawn(shell(&script(n))).await.unwrap()).await)).await;
    assert_eq!(results, (0..20).map(|n| (n, format!("{n}\n"))).collect::<Vec<_>>());
}

async fn a_signal_reaches_the_whole_group_and_no_other() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let bystander = sandbox.spawn(command(&["sleep", "1000"])).await.unwrap();
    let mut process = sandbox.spawn(shell("sleep 1000 & echo ready; wait")).await.unwrap();
    read_until(&mut process.stdout, "ready\n").await;
    process.handle.signal(libc::SIGTERM);
    assert_eq!(finish(process).await.0, 128 + libc::SIGTERM);
    bystander.handle.signal(libc::SIGKILL);
    assert_eq!(finish(bystander).await.0, 128 + libc::SIGKILL);
}

async fn kill_all_ends_descendants_that_changed_their_limits_and_no_other() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let stdio = Stdio::Pipes { stdin: true, merge_stderr: true };
    // Each daemon leaves its session and its parent, after it has set both limits as a login would.
    let daemons = |limits: &str| {
        let script = format!(
            "read; for limit in {limits}; do for flag in -m -x; do
                (ulimit $flag $limit; setsid sleep 1000 &) >/dev/null 2>&1
            done; done; echo started; exec sleep 1000"
        );
        Command { stdio, ..command(&["bash", "-c", &script]) }
    };
    let mut older = sandbox.spawn(daemons("100")).await.unwrap();
    let mut killed = sandbox.spawn(daemons("0 100 unlimited")).await.unwrap();
    let mut newer = sandbox.spawn(daemons("100")).await.unwrap();
    for process in [&mut killed, &mut older, &mut newer] {
        process.stdin.take().unwrap().write_all(b"\n").await.unwrap();
        read_until(&mut process.stdout, "started\n").await;
    }
    until(async || sandbox.process_count().await.unwrap() == 13).await;
    killed.handle.kill_all();
    assert_eq!(killed.handle.wait().await.unwrap(), 128 + libc::SIGKILL);
    assert_eq!(sandbox.process_count().await.unwrap(), 6);
    assert_eq!(sh(&sandbox, "bash -ec 'ulimit -m unlimited; ulimit -n 99; ulimit -n'").await, "99");
}

async fn drain_returns_while_a_background_process_holds_the_pipe() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let mut process = sandbox.spawn(shell("sleep 1000 & echo done")).await.unwrap();
    assert_eq!(process.handle.wait().await.unwrap(), 0);
    assert_eq!(process.stdout.drain(), b"done\n");
    assert_eq!(process.stdout.drain(), b"");
    assert_eq!(sandbox.process_count().await.unwrap(), 1);
    process.handle.signal(libc::SIGKILL);
    until(async || sandbox.process_count().await.unwrap() == 0).await;
}

async fn a_terminal_controls_resizes_and_interrupts() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let stdio = Stdio::Terminal { rows: 24, cols: 80 };
    let script = "tty >/dev/stdout; stty size </dev/tty; read line; stty size; exec sleep 1000";
    let script = if is_gvisor() { &script.replace("</dev/tty", "") } else { script };
    let mut process = sandbox.spawn(Command { stdio, ..shell(script) }).await.unwrap();
    let mut stdin = process.stdin.take().unwrap();
    read_until(&mut process.stdout, "/dev/pts/0\r\n24 80\r\n").await;
    process.handle.resize(50, 132);
    stdin.write_all(b"\n").await.unwrap();
    read_until(&mut process.stdout, "50 132\r\n").await;
    stdin.write_all(b"\x03").await.unwrap();
    assert_eq!(finish(process).await.0, 128 + libc::SIGINT);
}

async fn writing_to_an_abandoned_terminal_fails() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let stdio = Stdio::Terminal { rows: 24, cols: 80 };
    let mut process = sandbox.spawn(Command { stdio, ..shell("") }).await.unwrap();
    let mut stdin = process.stdin.take().unwrap();
    assert_eq!(finish(process).await.0, 0);
    assert!(stdin.write_all("line\n".repeat(1 << 20).as_bytes()).await.is_err());
}

async fn everyday_tools_work() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    let pool = "import multiprocessing as m; print(m.get_context('fork').Pool(2).map(abs, [-1, -2]))";
    assert_eq!(python(&sandbox, pool).await, "[1, 2]");
    let network = "import socket as s; l = s.create_server(('localhost', 80)); s.create_connection(('localhost', 80))
print(s.gethostbyname(s.gethostname()))";
    assert_eq!(python(&sandbox, network).await, "127.0.1.1");
    let git = "git init -q; git -c user.name=a -c user.email=a@b commit -qm first --allow-empty; git log --format=%s";
    assert_eq!(sh(&sandbox, git).await.lines().last(), Some("first"));
    let gcc = "echo 'int main() { return 7; }' >a.c; cc a.c; ./a.out || echo $?";
    assert_eq!(sh(&sandbox, gcc).await, "7");
    let node = "node -e 'fs.promises.readFile(`/etc/hostname`, `utf8`).then(t => console.log(t.trim(), os.userInfo().username))'";
    assert_eq!(sh(&sandbox, node).await, "box agent");
    assert_eq!(sh(&sandbox, "echo a b | awk '{ print $2 }'").await, "b");
}
