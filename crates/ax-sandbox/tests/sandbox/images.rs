//! An image as the root.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ax_sandbox::{Error, Spec};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::fixture::{Host, command, give, output, sh};

tests![
    an_image_of_one_static_program_runs,
    the_root_is_writable_and_private,
    the_agent_joins_the_images_accounts,
    an_images_symlinks_reach_nothing_on_the_host,
    a_volume_that_an_image_leads_onto_dev_is_refused,
];

/// An image with these files, and the host's shell and a few tools.
fn image(host: &Host, files: &[(&str, &str)]) -> PathBuf {
    let image = host.folder(files);
    let tools = ["sh", "cat", "id", "ls"].map(|name| format!("/bin/{name}"));
    let libraries = std::process::Command::new("ldd").args(&tools).output().unwrap().stdout;
    let libraries = String::from_utf8(libraries).unwrap();
    for file in libraries.split_whitespace().map(|word| word.trim_end_matches(':')).filter(|w| w.starts_with('/')) {
        let copy = image.join(&file[1..]);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, &copy).unwrap();
        copy.ancestors().take_while(|path| *path != image).for_each(give);
    }
    image
}

fn link(image: &Path, name: &str, target: impl AsRef<Path>) {
    symlink(target, image.join(name)).unwrap();
    give(&image.join(name));
}

async fn an_image_of_one_static_program_runs() {
    let host = Host::new();
    let spec = host.spec();
    let build = r#"printf '#include <stdio.h>\nint main() { puts("alone"); }' | cc -static -xc -o app -"#;
    sh(&host.start(spec.clone()).await, build).await;
    let sandbox = host.start(Spec { image: vec![spec.dir.join("home")], ..host.spec() }).await;
    assert_eq!(output(&sandbox, command(&["/app"])).await, "alone");
    assert!(matches!(sandbox.spawn(command(&["sh"])).await, Err(Error::CommandNotFound { .. })));
}

async fn the_root_is_writable_and_private() {
    let host = Host::new();
    let image = image(&host, &[("opt/f", "a"), ("tmp/kept", "t")]);
    let mount = host.folder(&[("f", "m")]);
    for _ in 0..2 {
        let (volumes, mounts) = (vec![host.overlay("/usr/src/app", &[("f", "v")])], vec![mount.clone()]);
        let sandbox = host.start(Spec { image: vec![image.clone()], volumes, mounts, ..host.spec() }).await;
        let script = format!(
            "test ! -e /usr/bin; printf b >>/opt/f; printf c >>/new; printf d >>~/f
            cat /opt/f /new ~/f /tmp/kept /usr/src/app/f '{}/f' /etc/hostname",
            mount.display()
        );
        assert_eq!(sh(&sandbox, &script).await, "abcdtvmbox");
    }
    assert!(!image.join("etc").exists());
}

async fn the_agent_joins_the_images_accounts() {
    let host = Host::new();
    let passwd = "root:x:0:0::/root:/bin/sh\nagent:x:7:7::/:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh";
    let image = image(&host, &[("etc/passwd", passwd), ("etc/group", "node:x:1000:\n"), ("etc/hosts", "old")]);
    let sandbox = host.start(Spec { image: vec![image], ..host.spec() }).await;
    assert_eq!(sh(&sandbox, "id -un; id -gn; id -u agent; id -u node").await, "agent\nagent\n1000\n1000");
    assert!(sh(&sandbox, "cat /etc/hosts").await.starts_with("127.0.0.1 localhost"));
}

async fn an_images_symlinks_reach_nothing_on_the_host() {
    let host = Host::new();
    let outside = host.folder(&[("file", "secret")]);
    let linked_files = image(&host, &[("etc/motd", "")]);
    for name in ["etc/passwd", "etc/hosts", "etc/resolv.conf"] {
        link(&linked_files, name, outside.join("file"));
    }
    mknodat(CWD, linked_files.join("etc/group"), FileType::Fifo, Mode::from_raw_mode(0o644), 0).unwrap();
    let linked_folders = image(&host, &[]);
    for name in ["etc", "dev", "proc", "home", "workspace"] {
        link(&linked_folders, name, outside.join(name));
    }
    for image in [linked_files, linked_folders] {
        let volumes = vec![host.overlay("/workspace", &[])];
        let sandbox = host.start(Spec { image: vec![image], volumes, ..host.spec() }).await;
        let text =
            sh(&sandbox, "test -c /dev/null -a -d /proc/1; echo >/tmp/a >~/a >/workspace/a; cat /etc/passwd").await;
        assert!(text.starts_with("agent:") && !text.contains("secret"), "{text}");
    }
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(outside.join("file")).unwrap(), "secret");
}

async fn a_volume_that_an_image_leads_onto_dev_is_refused() {
    let host = Host::new();
    let image = host.folder(&[]);
    link(&image, "workspace", "/dev");
    let spec = Spec { image: vec![image], volumes: vec![host.overlay("/workspace", &[])], ..host.spec() };
    assert!(matches!(host.launcher.start(spec).await, Err(Error::BadPath { path, .. }) if path == *"/dev"));
}
