//! The server that commands start on demand.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::rig::{Rig, finish};

#[test]
fn a_port_that_is_not_a_servers_is_told_at_once() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        listener.incoming().for_each(|peer| _ = std::io::Read::read(&mut peer.unwrap(), &mut [0]))
    });
    assert!(!Rig::new().refused(&["--server", &address, "get"]).contains("after a minute"));
}

#[test]
fn a_remote_command_does_not_copy_the_log_that_the_folders_configuration_names() {
    let rig = Rig::on_sqlite();
    rig.write("ax.yaml", "eventlog: {sqlite: {filename: log.sqlite}}");
    assert_eq!(rig.ax(&["--server", &rig.serve(), "run", "--dir", ".", "--", "ls"]), "ax.yaml");
}

#[test]
fn twenty_commands_at_once_share_one_server() {
    let rig = Rig::new();
    let clients: Vec<_> = (0..20).map(|index| rig.spawn(&["run", "--", "echo", &index.to_string()])).collect();
    for (index, done) in clients.into_iter().map(finish).enumerate() {
        assert_eq!((done.code, done.out), (0, index.to_string()), "{}", done.err);
    }
    let variable = format!("AX_HOME={}\0", rig.home().canonicalize().unwrap().display());
    let is_server = |entry: &fs::DirEntry| {
        let read = |name| String::from_utf8_lossy(&fs::read(entry.path().join(name)).unwrap_or_default()).into_owned();
        read("cmdline").contains("\0serve\0") && read("environ").contains(&variable)
    };
    assert_eq!(fs::read_dir("/proc").unwrap().flatten().filter(is_server).count(), 1);
    assert_eq!(rig.json(&["get", "tasks"])["items"].as_array().unwrap().len(), 20);
}

#[test]
fn a_stale_socket_in_a_long_home_is_replaced() {
    let mut rig = Rig::on_sqlite();
    let home = rig.home().join("deep".repeat(40));
    rig.env.push(("AX_HOME", home.display().to_string()));
    rig.ax(&["run", "--name", "before", "--", "true"]);
    assert_eq!(home.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    rig.crash();
    assert!(home.join("ax.sock").exists());
    assert_eq!(rig.run(&["daemon", "status"]).code, 1);
    assert_eq!(rig.status("before")["phase"], "Completed");
    rig.ax(&["daemon", "stop"]);
    assert_eq!(rig.run(&["daemon", "status"]).code, 1);
}

#[test]
fn a_server_of_another_version_is_replaced_only_when_it_is_idle() {
    let rig = Rig::on_sqlite();
    let (version, other) = (env!("CARGO_PKG_VERSION"), rig.folder.path().join("ax"));
    let nines = version.replace(|c: char| c.is_ascii_digit(), "9");
    let patch = format!(r#"LC_ALL=C sed 's/{}/{nines}/g' "$0" > "$1" && chmod +x "$1""#, version.replace('.', r"\."));
    assert!(Command::new("sh").args(["-c", &patch, env!("CARGO_BIN_EXE_ax")]).arg(&other).status().unwrap().success());
    let with_other = |arguments: &[&str]| {
        let output = Command::new(&other).args(arguments).envs(rig.env.clone()).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };

    rig.ax(&["run", "-d", "--name", "busy", "--", "sh", "-c", "echo up; sleep 1000"]);
    rig.until_printed("busy", "up");
    let (succeeded, error) = with_other(&["get"]);
    assert!(!succeeded && error.contains("ax daemon stop") && error.contains(&nines), "{error}");
    rig.ax(&["cancel", "busy"]);
    assert!(with_other(&["get"]).0);
    assert_eq!(rig.json(&["daemon", "status"])["version"], nines);
    assert_eq!(rig.status("busy")["reason"], "Cancelled");
    assert_eq!(rig.json(&["daemon", "status"])["version"], version);
}
