//! Volumes, mounts and hidden folders.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::PathBuf;

use ax_sandbox::{Error, HOME, Spec, Volume, host_owner};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::fixture::{Host, sh};

tests![
    an_overlay_writes_only_to_its_upper_folder,
    an_overlay_shows_the_topmost_of_few_or_many_lower_folders,
    an_upper_folder_serves_a_later_sandbox,
    volumes_nest_and_replace_private_folders,
    mounts_are_read_only_wherever_they_lie,
    hidden_folders_look_empty,
    a_symlink_in_a_volume_cannot_lead_a_mount_to_the_host,
    impossible_paths_are_refused_by_name,
    the_server_writes_through_the_mounts,
    the_server_reads_what_has_mode_000,
];

async fn an_overlay_writes_only_to_its_upper_folder() {
    let host = Host::new();
    let volume = host.overlay("/workspace", &[("kept", "a"), ("gone", "b"), ("dir/old", "c")]);
    let sandbox = host.start(Spec { volumes: vec![volume.clone()], ..host.spec() }).await;
    let script = "cd /workspace; echo b >>kept; rm -r gone dir; mkdir dir; find . | sort | xargs";
    assert_eq!(sh(&sandbox, script).await, ". ./dir ./kept");
    assert_eq!(fs::read_to_string(volume.lowers[0].join("kept")).unwrap(), "a");
    assert_eq!(fs::read_to_string(volume.upper.join("kept")).unwrap(), "ab\n");
    assert!(fs::metadata(volume.upper.join("gone")).unwrap().file_type().is_char_device());
    let made = fs::metadata(volume.upper.join("dir")).unwrap();
    assert_eq!((made.uid(), made.gid()), host_owner());
}

async fn an_overlay_shows_the_topmost_of_few_or_many_lower_folders() {
    let host = Host::new();
    for count in [3, 160] {
        let layer = |number: usize| host.folder(&[("top", &number.to_string()), (&format!("all/{number}"), "")]);
        let volume = Volume { path: "/w".into(), lowers: (1..=count).map(layer).collect(), upper: host.folder(&[]) };
        let sandbox = host.start(Spec { volumes: vec![volume.clone()], ..host.spec() }).await;
        assert_eq!(sh(&sandbox, "cd /w; echo : >>top; cat top; ls all | wc -l").await, format!("1:\n{count}"));
        assert_eq!(fs::read_to_string(volume.upper.join("top")).unwrap(), "1:\n");
    }
}

async fn an_upper_folder_serves_a_later_sandbox() {
    let host = Host::new();
    let volumes = vec![host.overlay("/workspace", &[("log", "")])];
    for expected in ["x", "xx"] {
        let sandbox = host.start(Spec { volumes: volumes.clone(), ..host.spec() }).await;
        assert_eq!(sh(&sandbox, "printf x >>/workspace/log; cat /workspace/log").await, expected);
        sandbox.stop().await;
    }
}

async fn volumes_nest_and_replace_private_folders() {
    let host = Host::new();
    let plain = Volume { path: HOME.into(), lowers: Vec::new(), upper: host.folder(&[]) };
    let volumes =
        vec![host.overlay("/w/a/b", &[("f", "inner ")]), host.overlay("/w", &[("f", "outer")]), plain.clone()];
    let sandbox = host.start(Spec { volumes, ..host.spec() }).await;
    sh(&sandbox, "cat /w/a/b/f /w/f >~/both").await;
    assert_eq!(fs::read_to_string(plain.upper.join("both")).unwrap(), "inner outer");
}

async fn mounts_are_read_only_wherever_they_lie() {
    let host = Host::new();
    let (folder, file) = (host.folder(&[("f", "a")]), host.folder(&[("f", "b"), ("beside", "")]).join("f"));
    for volumes in [vec![], vec![host.overlay(host.path.to_str().unwrap(), &[])]] {
        let sandbox = host.start(Spec { mounts: vec![folder.clone(), file.clone()], volumes, ..host.spec() }).await;
        let script = format!(
            "d='{}' f='{}'; cat \"$d/f\" \"$f\"; ls \"${{f%/f}}\"; tee \"$d/new\" \"$f\" 2>&1 | grep -c Read-only",
            folder.display(),
            file.display()
        );
        assert_eq!(sh(&sandbox, &script).await, "abf\n2");
    }
}

async fn hidden_folders_look_empty() {
    let host = Host::new();
    let folder = host.folder(&[("shown", ""), ("state/ax/key", "")]);
    let alias = host.path.join("alias");
    symlink(&folder, &alias).unwrap();
    let hidden = vec![alias.join("state/ax"), "/usr/share".into(), "/no/such/folder".into()];
    let mounts = vec![folder.clone(), alias.clone()];
    let sandbox = host.start(Spec { mounts, hidden: hidden.clone(), ..host.spec() }).await;
    for path in [&folder, &alias] {
        assert_eq!(sh(&sandbox, &format!("cd '{}'; find . /usr/share -type f", path.display())).await, "./shown");
    }
    let inside = Spec { mounts: vec![folder.join("state/ax/key")], hidden, ..host.spec() };
    assert!(matches!(host.launcher.start(inside).await, Err(Error::BadPath { .. })));
}

async fn a_symlink_in_a_volume_cannot_lead_a_mount_to_the_host() {
    let host = Host::new();
    let outside = host.folder(&[]);
    let outer = host.overlay("/w", &[]);
    let climb = PathBuf::from("../".repeat(20)).join(outside.strip_prefix("/").unwrap());
    symlink(&outside, outer.upper.join("absolute")).unwrap();
    symlink(climb, outer.upper.join("relative")).unwrap();
    let volumes =
        vec![outer, host.overlay("/w/absolute/a", &[("f", "a")]), host.overlay("/w/relative/b", &[("f", "b")])];
    let sandbox = host.start(Spec { volumes, ..host.spec() }).await;
    assert_eq!(sh(&sandbox, "cat /w/absolute/a/f /w/relative/b/f").await, "ab");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

async fn impossible_paths_are_refused_by_name() {
    let host = Host::new();
    let mounts = ["/no/such/folder", "relative", "/", "/proc/self", "/usr/../etc"];
    let mounts = mounts.map(|path| (path, Spec { mounts: vec![path.into()], ..host.spec() }));
    let volumes = [("/usr/no-such-folder", 1), ("/twice", 2)]
        .map(|(path, count)| (path, Spec { volumes: vec![host.overlay(path, &[]); count], ..host.spec() }));
    for (named, spec) in mounts.into_iter().chain(volumes) {
        let result = host.launcher.start(spec).await;
        assert!(matches!(&result, Err(Error::BadPath { path, .. }) if path == named), "{named}: {result:?}");
    }
}

async fn the_server_writes_through_the_mounts() {
    let host = Host::new();
    let sandbox = host.start(Spec { volumes: vec![host.overlay("/w", &[("dir/old", "")])], ..host.spec() }).await;
    sh(&sandbox, "ln -s /w/dir /tmp/link").await;
    let written = sandbox.in_root("", |root, _| {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        File::from(openat2(root, "/tmp/link/new", flags, Mode::RUSR, ResolveFlags::IN_ROOT)?).write_all(b"by ")
    });
    written.await.unwrap().unwrap();
    assert_eq!(sh(&sandbox, "cat /w/dir/new; stat -c %U:%G /w/dir/new").await, "by agent:agent");
}

async fn the_server_reads_what_has_mode_000() {
    let host = Host::new();
    let volume = host.overlay("/w", &[]);
    let spec = Spec { volumes: vec![volume.clone()], ..host.spec() };
    let sandbox = host.start(spec.clone()).await;
    sh(&sandbox, "mkdir /w/d ~/d; echo x | tee /w/d/f ~/d/f; chmod 0 /w/d/f /w/d ~/d").await;
    sandbox.stop().await;
    assert_eq!(fs::read_to_string(volume.upper.join("d/f")).unwrap(), "x\n");
    fs::remove_dir_all(spec.dir).unwrap();
}
