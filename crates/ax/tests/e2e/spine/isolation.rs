//! What a sandbox of the real server cannot see. ax-sandbox's own tests cover the rest of its confinement.

use std::net::TcpListener;

use crate::rig::Rig;

#[test]
fn a_sandbox_reads_neither_the_hosts_files_nor_the_servers_variables() {
    for mut rig in Rig::for_each_user() {
        rig.env.extend([("OPENAI_API_KEY", "hush-key".into()), ("ANYTHING", "hush-other".into())]);
        let private = rig.write("private", "hush-file");
        let (home, user_home) = (rig.home(), std::env::home_dir().unwrap());
        rig.ax(&["get"]);
        for path in [&private, &home, &user_home] {
            assert!(path.exists());
            assert_eq!(rig.run(&["run", "--", "test", "-e", path.to_str().unwrap()]).code, 1, "{path:?}");
        }
        let seen = rig.ax(&["run", "--", "sh", "-c", "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true"]);
        assert!(seen.contains("HOME=/home/agent") && !seen.contains("hush"), "{seen}");
    }
}

#[test]
fn the_state_folder_is_empty_even_below_a_mount() {
    let rig = Rig::new();
    let folder = rig.folder.path().display().to_string();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let script = format!("ls --ignore ax.yaml {folder}; ls -A {folder}/home; true");
    assert_eq!(rig.ax(&["run", "--mount", &folder, "--", "sh", "-c", &script]), "home\nwork");
}

#[test]
fn a_sandbox_sees_only_its_own_processes() {
    for rig in Rig::for_each_user() {
        rig.ax(&["run", "-d", "--name", "neighbour", "--", "sh", "-c", "echo up; sleep 1000"]);
        rig.until_printed("neighbour", "up");
        assert_eq!(rig.ax(&["run", "--", "sh", "-c", "echo /proc/[0-9]*"]).split(' ').count(), 2);
        assert_eq!(rig.run(&["run", "--", "sh", "-c", &format!("kill -0 {}", rig.server_pid())]).code, 1);
        rig.ax(&["cancel", "neighbour"]);
    }
}

#[test]
fn a_sandbox_cannot_reach_a_server_on_the_hosts_loopback() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    for rig in Rig::for_each_user() {
        for host in ["127.0.0.1", "localhost", "host.ax.internal"] {
            let code = rig.run(&["run", "--", "curl", "-s", "-m", "20", &format!("http://{host}:{port}")]).code;
            assert!(matches!(code, 6 | 7), "curl {host} exited with {code}");
        }
    }
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}
