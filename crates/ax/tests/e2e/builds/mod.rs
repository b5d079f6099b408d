//! `ax build` and `ax save`.

mod cache;
mod files;
mod network;
mod steps;

use ax_scripted::registry::{Layer, TestImage};
use serde_json::Value;

use crate::rig::{Done, Rig};

/// Busybox with a user, and with a link for a folder, as in a system whose `/usr` is merged.
fn base() -> TestImage {
    let accounts = Layer::new()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1200:1300::/home/app:/bin/sh\n")
        .file("etc/group", "root:x:0:\napps:x:1300:\n")
        .folder("root", 0o700)
        .folder("usr/sbin", 0o755)
        .symlink("sbin", "usr/sbin")
        .file("opt/old/gone", "");
    TestImage::busybox().layer(accounts).env(&["PATH=/bin:/sbin"])
}

/// Writes the context's Dockerfile. `BASE` in it stands for [`base`], in a layout beside the context.
pub(crate) fn dockerfile(rig: &Rig, text: &str) {
    if !rig.work().join("base").exists() {
        base().write_layout(&rig.work().join("base"), "1");
    }
    let lines: Vec<_> = text.trim().lines().map(str::trim_start).collect();
    rig.write("app/Dockerfile", lines.join("\n").replace("BASE", "oci:./base") + "\n");
}

fn try_build(rig: &Rig, flags: &[&str]) -> Done {
    rig.run(&[&["build", "-t", "made"], flags, &["app"]].concat())
}

/// Builds the image `made`, and returns the updates.
#[track_caller]
pub(crate) fn build(rig: &Rig, flags: &[&str]) -> Vec<Value> {
    let done = try_build(rig, &[flags, &["-o", "json"]].concat());
    assert_eq!(done.code, 0, "{}\n{}", done.out, done.err);
    done.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The lines of the steps that a build ran in a sandbox.
fn lines_run(updates: &[Value]) -> Vec<u64> {
    let has_run = |update: &&Value| update["type"] == "step" && update["task"] != "" && update["cached"] == false;
    updates.iter().filter(has_run).map(|step| step["line"].as_u64().unwrap()).collect()
}

fn digest(updates: &[Value]) -> &Value {
    &updates.last().unwrap()["digest"]
}

/// What a script prints in the image `made`, with each run of white space as one space.
#[track_caller]
pub(crate) fn inside(rig: &Rig, script: &str) -> String {
    rig.ax(&["run", "--image", "made", "--", "sh", "-ec", script]).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The names in the layers that `made` adds to its base, from its archive.
fn added_names(rig: &Rig) -> Vec<String> {
    rig.ax(&["save", "made", "made.tar"]);
    let script = "import json, tarfile
archive = tarfile.open('made.tar')
blob = lambda descriptor: archive.extractfile('blobs/' + descriptor['digest'].replace(':', '/'))
manifest = json.load(blob(json.load(archive.extractfile('index.json'))['manifests'][0]))
for layer in manifest['layers'][2:]:
    print(*tarfile.open(fileobj=blob(layer)).getnames())";
    let listed = std::process::Command::new("python3").args(["-c", script]).current_dir(rig.work()).output().unwrap();
    assert!(listed.status.success(), "{listed:?}");
    String::from_utf8(listed.stdout).unwrap().split_whitespace().map(Into::into).collect()
}
