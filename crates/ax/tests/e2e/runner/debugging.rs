//! `ax ssh` and the guest services.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use rustix::process::Signal;

use super::python;
use crate::rig::{Rig, finish, is_running, repository, signal, until};

fn start(rig: &Rig) {
    rig.ax(&["run", "-d", "--name", "t", "--debug", "--env", "A=task", "--", "sleep", "1000"]);
}

#[test]
fn ssh_passes_input_output_and_exit_codes() {
    let rig = Rig::new();
    start(&rig);
    let script = "wc -c; echo $A $(pwd) >&2; sleep 1000 & exit 7";
    let done = rig.run_with_input(&["ssh", "t", "--", "sh", "-c", script], vec![0; 3 << 20]);
    assert_eq!((done.code, done.out.as_str(), done.err.as_str()), (7, "3145728", "task /workspace"));
    assert_eq!(rig.run_with_input(&["ssh", "t"], "echo from a shell").out, "from a shell");
    assert_eq!(rig.run(&["ssh", "t", "--", "no-such"]).code, 127);

    rig.ax(&["run", "-d", "--name", "closed", "--", "sleep", "1000"]);
    rig.ax(&["cancel", "t"]);
    for (task, why) in [("closed", "debug: true"), ("t", "Failed"), ("absent", "not found")] {
        let done = rig.run(&["ssh", task, "--", "true"]);
        assert!(done.code == 125 && done.err.contains(why), "{done:?}");
    }
}

#[test]
fn a_signal_overtakes_unread_input_and_a_lost_client_hangs_up() {
    let rig = Rig::new();
    start(&rig);
    let marker = format!("ssh-{}", rig.server_pid());
    let ready = || {
        let script = format!("trap 'exit 9' INT; echo ready; while :; do sleep 1; done # {marker}");
        let mut client = rig.command(&["ssh", "t", "--", "sh", "-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = client.stdin.take().unwrap();
        std::thread::spawn(move || stdin.write_all(&vec![0; 20 << 20]));
        BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        client
    };
    for (sent, code) in [(Signal::INT, 9), (Signal::KILL, 137)] {
        let client = ready();
        signal(client.id(), sent);
        assert_eq!(finish(client).code, code);
        until(|| (!is_running(&marker)).then_some(()));
    }
}

#[test]
fn ssh_gives_a_terminal_that_follows_the_clients() {
    let rig = Rig::new();
    start(&rig);
    python(&rig, "ssh_terminal.py", &[&format!("unix:{}", rig.server_folder().join("ax.sock").display())]);
}

#[test]
fn a_generated_client_drives_the_guest_services() {
    let rig = Rig::new();
    let address = rig.serve();
    start(&rig);
    rig.ax(&["run", "-d", "--name", "closed", "--", "sleep", "1000"]);
    python(&rig, "guest_client.py", &[&address, repository("proto").to_str().unwrap()]);

    // ReadFileRequest { path: "deep/er/file" }, from inside.
    let call = r#"printf '\0\0\0\0\16\n\14deep/er/file' | curl -si --http2-prior-knowledge --data-binary @- \
        -H 'content-type: application/grpc' $AX_METADATA_URL/ateenv.v1alpha.FileSystemService/ReadFile"#;
    assert!(rig.ax(&["ssh", "t", "--", "sh", "-c", call]).contains("heLLo"));
    assert!(rig.ax(&["run", "--", "sh", "-c", call]).contains("grpc-status: 9"));
}
