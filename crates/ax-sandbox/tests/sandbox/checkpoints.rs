//! Memory that outlasts its sandbox, under gVisor.

use std::fs;
use std::net::TcpListener;

use ax_sandbox::{Afterwards, Command, HOME, Process, Sandbox, Spec, Stdio, Volume};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{Host, command, finish, read_all, read_until, sh};

tests![
    a_counter_goes_on_with_its_streams_files_and_listener,
    output_that_nobody_had_read_arrives_once,
    connections_past_the_proxy_do_not_break_a_restore,
    a_checkpoint_of_other_programs_or_a_damaged_one_is_refused,
    a_checkpoint_is_refused_once_a_program_in_a_mount_has_changed,
    every_command_goes_on_in_the_sandbox_and_in_a_copy_of_it,
    a_sandbox_runs_on_after_a_checkpoint_that_failed,
];

fn spec(host: &Host) -> Spec {
    let volumes = [HOME, "/tmp"].map(|path| Volume { path: path.into(), lowers: Vec::new(), upper: host.folder(&[]) });
    Spec { volumes: volumes.into(), memory: Some(host.folder(&[])), network: true, ..host.spec() }
}

fn program(text: &str) -> Command {
    Command { stdio: Stdio::Pipes { stdin: true, merge_stderr: true }, ..command(&["python3", "-uc", text]) }
}

/// Returns what the command had written until then, too.
async fn move_on(host: &Host, spec: &Spec, sandbox: Sandbox, mut process: Process) -> (Sandbox, Process, String) {
    process.handle.keep_as("main");
    sandbox.checkpoint(Afterwards::End).await.unwrap();
    sandbox.stop().await;
    let sandbox = host.start(Spec { restores: true, dir: host.folder(&[]), ..spec.clone() }).await;
    for entry in fs::read_dir(spec.memory.as_ref().unwrap()).unwrap() {
        fs::remove_file(entry.unwrap().path()).unwrap();
    }
    let resumed = sandbox.reattach("main").await.unwrap();
    sandbox.resume().await.unwrap();
    (sandbox, resumed, read_all(&mut process.stdout).await)
}

async fn a_counter_goes_on_with_its_streams_files_and_listener() {
    let host = Host::new();
    let spec = spec(&host);
    let mut sandbox = host.start(spec.clone()).await;
    let counter = "import socket, sys
listener, log = socket.create_server(('', 80)), open('/tmp/log', 'w')
for count, _ in enumerate(sys.stdin):
    print(count, file=log, flush=True); print('at', count); listener.accept()[0].send(b'%d' % count)
sys.exit(7)";
    let mut process = sandbox.spawn(program(counter)).await.unwrap();
    for count in 0..3 {
        process.stdin.as_mut().unwrap().write_all(b"\n").await.unwrap();
        read_until(&mut process.stdout, &format!("at {count}\n")).await;
        let mut answer = String::new();
        sandbox.connect(80).await.unwrap().read_to_string(&mut answer).await.unwrap();
        assert_eq!(answer, count.to_string());
        (sandbox, process, _) = move_on(&host, &spec, sandbox, process).await;
    }
    assert_eq!(sh(&sandbox, "cat /tmp/log").await, "0\n1\n2");
    process.stdin = None;
    assert_eq!(finish(process).await, (7, String::new()));
}

async fn output_that_nobody_had_read_arrives_once() {
    let host = Host::new();
    let spec = spec(&host);
    let sandbox = host.start(spec.clone()).await;
    let mut process = sandbox.spawn(command(&["seq", "0", "300000"])).await.unwrap();
    read_until(&mut process.stdout, "0\n").await;
    let (_sandbox, process, before) = move_on(&host, &spec, sandbox, process).await;
    let (code, after) = finish(process).await;
    assert!(code == 0 && !before.is_empty() && !after.is_empty());
    assert!(before + &after == (1..=300_000).map(|number| format!("{number}\n")).collect::<String>());
}

/// The address is for documentation, and the sandbox's network has no way out.
async fn connections_past_the_proxy_do_not_break_a_restore() {
    let host = Host::new();
    let spec = spec(&host);
    let mut sandbox = host.start(spec.clone()).await;
    let listener = TcpListener::from(sandbox.take_egress().unwrap().redirected.remove(0));
    let client = "import socket as s
ended = s.create_connection(('192.0.2.1', 22)); ended.shutdown(s.SHUT_WR); ended.recv(1); ended.close()
held = s.create_connection(('192.0.2.1', 22)); print('up'); input()
try: held.recv(1)
except ConnectionResetError: print('reset')
s.create_connection(('192.0.2.1', 22))";
    let mut process = sandbox.spawn(program(client)).await.unwrap();
    let serving = tokio::task::spawn_blocking(move || {
        drop(listener.accept().unwrap());
        listener.accept().unwrap()
    });
    let _held = serving.await.unwrap();
    read_until(&mut process.stdout, "up\n").await;
    let (_sandbox, mut process, _) = move_on(&host, &spec, sandbox, process).await;
    process.stdin.take().unwrap().write_all(b"\n").await.unwrap();
    assert_eq!(finish(process).await, (0, "reset\n".into()));
}

async fn a_checkpoint_of_other_programs_or_a_damaged_one_is_refused() {
    let host = Host::new();
    let spec = spec(&host);
    let sandbox = host.start(spec.clone()).await;
    let _process = sandbox.spawn(command(&["sleep", "1000"])).await.unwrap();
    sandbox.checkpoint(Afterwards::End).await.unwrap();
    for (file, cause) in [("checkpoint.img", "cannot restore the sandbox"), ("made-with", "have changed")] {
        fs::write(spec.memory.as_ref().unwrap().join(file), "other").unwrap();
        let restored = host.launcher.start(Spec { restores: true, dir: host.folder(&[]), ..spec.clone() }).await;
        assert!(restored.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{restored:?}");
    }
}

async fn a_checkpoint_is_refused_once_a_program_in_a_mount_has_changed() {
    let host = Host::new();
    let mount = host.folder(&[("unused", "")]);
    let tool = mount.join("tool");
    fs::copy("/usr/bin/sleep", &tool).unwrap();
    let spec = Spec { mounts: vec![mount.clone()], ..spec(&host) };
    let sandbox = host.start(spec.clone()).await;
    let process = sandbox.spawn(command(&[tool.to_str().unwrap(), "1000"])).await.unwrap();
    fs::write(mount.join("unused"), "changed").unwrap();
    let (sandbox, _process, _) = move_on(&host, &spec, sandbox, process).await;
    sandbox.checkpoint(Afterwards::End).await.unwrap();
    sandbox.stop().await;
    fs::copy("/usr/bin/cat", &tool).unwrap();
    let restored = host.launcher.start(Spec { restores: true, dir: host.folder(&[]), ..spec }).await;
    assert!(
        restored.as_ref().is_err_and(|error| error.to_string().contains("tool\", which a process uses")),
        "{restored:?}"
    );
}

async fn say(process: &mut Process, line: &str, answer: &str) {
    process.stdin.as_mut().unwrap().write_all(line.as_bytes()).await.unwrap();
    read_until(&mut process.stdout, answer).await;
}

async fn every_command_goes_on_in_the_sandbox_and_in_a_copy_of_it() {
    const NAMES: [&str; 3] = ["piped", "terminal", "unread"];
    let host = Host::new();
    let spec = spec(&host);
    let parent = host.start(spec.clone()).await;
    let adder = program("total = 0\nwhile True: total += int(input()); print(f'={total};')");
    let on_terminal = Command { stdio: Stdio::Terminal { rows: 24, cols: 80 }, ..adder.clone() };
    let late_reader =
        program("import os, sys, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint(len(sys.stdin.read()))");
    let mut own = Vec::new();
    for (name, command) in NAMES.into_iter().zip([adder, on_terminal, late_reader]) {
        own.push(parent.spawn(command).await.unwrap());
        own.last().unwrap().handle.keep_as(name);
    }
    own[2].stdin.take().unwrap().write_all(&vec![b'x'; 100_000]).await.unwrap();
    // What a command has left behind prints to a pipe that a copy never hears of.
    let leaver = "(until [ -e go ]; do sleep 0.01; done; echo noise && touch printed) &";
    let left = parent.spawn(command(&["sh", "-c", leaver])).await.unwrap();
    left.handle.keep_as("left");
    assert_eq!(left.handle.wait().await.unwrap(), 0);
    for adder in &mut own[..2] {
        say(adder, "5\n", "=5;").await;
    }

    let mut kept = parent.checkpoint(Afterwards::RunOn).await.unwrap().commands;
    kept.sort();
    assert_eq!(kept, NAMES);
    let copy = Spec { restores: true, memory: spec.memory.clone(), hostname: "copy".into(), ..self::spec(&host) };
    let (copy, mut copied) = (host.start(copy).await, Vec::new());
    for name in NAMES {
        copied.push(copy.reattach(name).await.unwrap());
    }
    assert!(copy.reattach("left").await.is_err_and(|error| error.to_string().contains("no running command")));
    copy.resume().await.unwrap();

    for (sandbox, mut processes, name, line, total) in
        [(parent, own, "box", "1\n", "=6;"), (copy, copied, "copy", "2\n", "=7;")]
    {
        assert_eq!(sh(&sandbox, "ls; touch go; until [ -e printed ]; do sleep 0.01; done; uname -n").await, name);
        assert_eq!(finish(processes.pop().unwrap()).await, (0, "100000\n".into()));
        for adder in &mut processes {
            say(adder, line, total).await;
            adder.handle.signal(libc::SIGTERM);
            assert_eq!(adder.handle.wait().await.unwrap(), 128 + libc::SIGTERM);
        }
    }
}

async fn a_sandbox_runs_on_after_a_checkpoint_that_failed() {
    let host = Host::new();
    let sandbox = host.start(spec(&host)).await;
    let holder = "import tempfile\nheld = tempfile.TemporaryFile()\nwhile True: print(input())";
    let mut process = sandbox.spawn(program(holder)).await.unwrap();
    say(&mut process, "before\n", "before\n").await;
    let error = sandbox.checkpoint(Afterwards::RunOn).await.unwrap_err().to_string();
    assert!(error.contains("holds a deleted file open"), "{error}");
    say(&mut process, "after\n", "after\n").await;
}
