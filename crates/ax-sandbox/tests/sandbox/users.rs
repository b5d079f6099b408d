//! Root and the other users of a sandbox, with a range of ids and with a single one.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;

use ax_sandbox::{Command, Error, SUDO_FOLDER, Sandbox, Spec, Stdio, id_map};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::fixture::{Host, command, finish, is_gvisor, output, python, read_until, sh, sh_as, shell};

tests![
    commands_run_as_the_sandboxs_user_or_as_the_one_they_name,
    root_gives_files_away_and_becomes_other_users,
    a_user_becomes_root_through_sudo,
    a_user_opens_their_streams_again,
    processes_of_any_user_are_paused_and_killed,
    the_server_works_on_files_with_a_users_rights,
    a_renamed_lower_folder_keeps_its_owner_and_attributes,
    a_replaced_pid_1_has_its_user,
    a_sandbox_without_users_refuses_other_names,
];

const ADD_WEB: &str = "echo web:x:33:33::/srv:/bin/sh >>/etc/passwd; echo staff:x:50:web >>/etc/group";

async fn refusal(sandbox: &Sandbox, user: &str) -> String {
    match sandbox.spawn(Command { user: user.into(), ..command(&["true"]) }).await {
        Err(Error::BadUser { cause, .. }) => cause,
        other => panic!("{user}: {other:?}"),
    }
}

async fn commands_run_as_the_sandboxs_user_or_as_the_one_they_name() {
    const WHO: &str = "echo $(id -u) $(id -g) $HOME ${USER-none} $(awk '/^CapEff/ { print $2 }' /proc/self/status)";
    let host = Host::new();
    let sandbox = host.start(host.spec_for("ada")).await;
    assert_eq!(sh(&sandbox, &format!("touch ~/mine; {WHO}")).await, "1000 1000 /home/ada ada 0000000000000000");
    assert!(refusal(&sandbox, "web").await.contains("no user \"web\""));
    if id_map().is_single() && is_gvisor() {
        return assert!(refusal(&sandbox, "root").await.contains("ax doctor"));
    }
    // These are Docker's capabilities, without NET_RAW under gVisor.
    let capabilities = if is_gvisor() { "00000000a80405fb" } else { "00000000a80425fb" };
    assert_eq!(sh_as(&sandbox, "root", &format!("{ADD_WEB}; {WHO}")).await, format!("0 0 /root root {capabilities}"));
    if id_map().is_single() {
        return assert!(refusal(&sandbox, "web").await.contains("ax doctor"));
    }
    assert_eq!(sh_as(&sandbox, "web", &format!("{WHO}; id -G")).await, "33 33 /srv web 0000000000000000\n33 50");
    assert_eq!(sh_as(&sandbox, "7:staff", WHO).await, "7 50 / none 0000000000000000");
    sh_as(&sandbox, "web", "if rm -f /home/ada/mine || touch /etc/new || ls /root; then exit 1; fi").await;
}

async fn root_gives_files_away_and_becomes_other_users() {
    let host = Host::new();
    let upper = host.folder(&[]);
    let sandbox = host.start(Spec { image_upper: Some(upper.clone()), ..host.spec_for("root") }).await;
    let program = "import os
open('/given', 'w').close(); os.chown('/given', 33, 65534); os.chmod('/given', 0); open('/given').close()
os.chroot('/tmp'); os.setgroups([5]); os.setgid(34); os.setuid(35); print(os.getuid(), os.getgid())";
    assert_eq!(python(&sandbox, program).await, if id_map().is_single() { "0 0" } else { "35 34" });
    let given = fs::metadata(upper.join("given")).unwrap();
    assert_eq!((given.uid(), given.gid()), id_map().to_host((33, 65534)));
}

async fn a_user_becomes_root_through_sudo() {
    let host = Host::new();
    let sandbox = host.start(host.spec_for("ada")).await;
    let sudo = |user: &str| Command {
        user: user.into(),
        ..shell(&format!("{SUDO_FOLDER}/sudo A=b sh -c 'echo $(id -u) $HOME $A'"))
    };
    let (code, text) = finish(sandbox.spawn(sudo("")).await.unwrap()).await;
    if id_map().is_single() {
        return assert_eq!((code, text.as_str()), (0, "1000 /root b\n"));
    } else if is_gvisor() {
        // gVisor ignores setuid bits.
        return assert!(code != 0 && text.contains("sudo: "), "{text}");
    }
    assert_eq!((code, text.as_str()), (0, "0 /root b\n"));
    assert_ne!(finish(sandbox.spawn(sudo("7")).await.unwrap()).await.0, 0);
    sh_as(&sandbox, "root", "cp /usr/bin/id /id; chown 33 /id; chmod 4755 /id").await;
    assert_eq!(sh(&sandbox, "/id -u").await, "33");
}

async fn a_user_opens_their_streams_again() {
    let host = Host::new();
    let sandbox = host.start(host.spec_for("ada")).await;
    assert_eq!(sh(&sandbox, "echo again >/dev/stdout").await, "again");
    let stdio = Stdio::Terminal { rows: 24, cols: 80 };
    assert_eq!(output(&sandbox, Command { stdio, ..shell("echo again >$(tty)") }).await, "again");
}

async fn processes_of_any_user_are_paused_and_killed() {
    let host = Host::new();
    let sandbox = host.start(host.spec_for("root")).await;
    // The daemon resets its limits as PAM does, leaves its session and changes its user.
    let daemon = "import os, resource as r, time
if os.fork() == 0:
    for limit in range(16):
        try: r.setrlimit(limit, (-1, -1))
        except (OSError, ValueError): pass
    os.setsid(); os.setuid(33); print('up', flush=True)
time.sleep(1000)";
    let mut process = sandbox.spawn(command(&["python3", "-Sc", daemon])).await.unwrap();
    read_until(&mut process.stdout, "up\n").await;
    let standstill = sandbox.stand_still().await.unwrap();
    assert!(standstill.end().await);
    assert!(sandbox.waits().await.is_ok());
    process.handle.kill_all();
    assert_eq!(process.handle.wait().await.unwrap(), 137);
    assert_eq!(sandbox.process_count().await.unwrap(), 0);
}

async fn the_server_works_on_files_with_a_users_rights() {
    let host = Host::new();
    let sandbox = host.start(host.spec_for("ada")).await;
    let write = async |user: &str, path: &'static str| {
        let written = sandbox.in_root(user, move |root, account| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
            let file = openat2(root, path, flags, Mode::RUSR | Mode::WUSR, ResolveFlags::IN_ROOT)?;
            File::from(file).write_all(account.home.as_bytes())
        });
        written.await.map(|written| written.map_err(|error| error.kind()))
    };
    write("", "/home/ada/own").await.unwrap().unwrap();
    assert_eq!(sh(&sandbox, "stat -c %U ~/own; cat ~/own").await, "ada\n/home/ada");
    assert!(matches!(write("web", "/tmp/new").await, Err(Error::BadUser { .. })));
    write("root", "/home/ada/roots").await.unwrap().unwrap();
    if !id_map().is_single() {
        assert_eq!(sh(&sandbox, "stat -c %U ~/roots").await, "root");
        assert_eq!(write("", "/home/ada/roots").await.unwrap(), Err(ErrorKind::PermissionDenied));
    }
}

async fn a_renamed_lower_folder_keeps_its_owner_and_attributes() {
    let host = Host::new();
    let volume = host.overlay("/w", &[("old/inner/f", "text")]);
    let (uid, gid) = id_map().to_host((1000, 1000));
    for path in [&volume.upper, &volume.lowers[0].join("old"), &volume.lowers[0].join("old/inner")] {
        std::os::unix::fs::chown(path, Some(uid), Some(gid)).unwrap();
    }
    rustix::fs::setxattr(volume.lowers[0].join("old/inner"), "user.note", b"kept", rustix::fs::XattrFlags::empty())
        .unwrap();
    let sandbox = host.start(Spec { volumes: vec![volume.clone()], ..host.spec_for("ada") }).await;
    python(&sandbox, "import os; os.rename('/w/old', '/w/new')").await;
    assert_eq!(sh(&sandbox, "stat -c %U /w/new /w/new/inner; cat /w/new/inner/f").await, "ada\nada\ntext");
    assert_eq!(rustix::fs::getxattr(volume.upper.join("new/inner"), "user.note", &mut [0; 8]), Ok(4));
}

async fn a_replaced_pid_1_has_its_user() {
    let host = Host::new();
    let sandbox = host.start(Spec { replaceable_init: true, ..host.spec_for("ada") }).await;
    assert_eq!(sh(&sandbox, "id -un").await, "ada");
    assert_eq!(finish(sandbox.replace_init(shell("echo $$ $(id -un)")).await.unwrap()).await, (0, "1 ada\n".into()));
}

async fn a_sandbox_without_users_refuses_other_names() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    assert_eq!(sh_as(&sandbox, "agent", "id -un").await, "agent");
    assert!(refusal(&sandbox, "root").await.contains("--user"));
}
