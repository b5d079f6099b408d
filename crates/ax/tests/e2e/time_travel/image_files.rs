//! `ax cp` and `ax diff` reach the files of a run's image.

use std::fs;
use std::path::Path;
use std::process::Command;

use ax_scripted::registry::{Layer, TestImage};

use super::last_seq;
use crate::rig::Rig;

/// Writes an image whose `/testbed` lies in two layers, and returns its reference.
fn testbed(rig: &Rig) -> &'static str {
    let first = Layer::new()
        .file("testbed/.gitignore", "*.pyc\n")
        .file("testbed/src/bug.py", "one\ntwo\nthree\n")
        .file("testbed/src/same.py", "same\n")
        .file("testbed/docs/old.md", "old\n")
        .file("testbed/emptied/a", "a\n")
        .file("testbed/dropped", "dropped by the next layer\n")
        .symlink("repo", "testbed");
    let second = Layer::new().file("testbed/.wh.dropped", "").file("testbed/run.sh", "true\n");
    let image = TestImage::busybox().layer(first).layer(second).working_dir("/testbed");
    image.write_layout(&rig.work().join("layout"), "1");
    "oci:./layout:1"
}

fn succeeds(folder: &Path, script: &str) -> bool {
    Command::new("sh").args(["-ec", script]).current_dir(folder).status().unwrap().success()
}

#[test]
fn the_diff_of_a_folder_in_the_image_turns_a_copy_of_it_into_the_runs() {
    let rig = Rig::new();
    let image = testbed(&rig);
    rig.ax(&["run", "--name", "idle", "--image", image, "--", "true"]);
    let script =
        "sed -i s/two/2/ src/bug.py; echo new >src/new.py; echo x >src/bug.pyc; touch src/same.py; chmod +x run.sh
        rm -r docs emptied; mkdir emptied; printf '\\0b' >emptied/b; ln -s src/bug.py docs; echo x >/etc/elsewhere";
    rig.ax(&["run", "--name", "t", "--image", image, "--", "sh", "-ec", script]);

    let patch = rig.run(&["diff", "t"]).out;
    for same in [&["t", "/testbed"][..], &["t", "--workspace", "/repo"], &["idle", "t"]] {
        assert_eq!(rig.run(&[&["diff"], same].concat()).out, patch, "{same:?}");
    }
    assert_eq!(rig.ax(&["diff", "idle"]), "");
    assert_eq!(rig.ax(&["diff", "t", "src/same.py"]), "");
    assert!(rig.ax(&["diff", "t", "/etc"]).contains("+++ b/elsewhere"));
    assert!(rig.refused(&["diff", "t", "/absent"]).contains("no folder /absent"));
    assert!(rig.refused(&["pull", "t"]).contains("ax diff task/t --workspace /testbed"));

    rig.write("fix.patch", patch + "\n");
    rig.ax(&["cp", "idle:/testbed", "before"]);
    rig.ax(&["cp", "t:.", "after"]);
    assert!(succeeds(&rig.work(), "test -f before/src/same.py -a ! -e before/dropped -a -f after/src/bug.pyc"));
    assert!(succeeds(&rig.work().join("before"), "git init -q; git apply ../fix.patch; test -x run.sh"));
    assert!(succeeds(&rig.work(), "diff -r --no-dereference -x .git -x '*.pyc' before after"));
}

#[test]
fn an_images_files_are_read_at_any_step_through_its_links_and_beside_other_volumes() {
    let rig = Rig::new();
    rig.ax(&["create", "sandbox", "box", "--image", testbed(&rig)]);
    let step = |script| {
        rig.ax(&["ssh", "box", "--", "sh", "-ec", script]);
        last_seq(&rig, "box").to_string()
    };
    let (first, second) = (step("echo first >/tmp/note"), step("echo four >>src/bug.py; rm run.sh"));
    let copied = |path: &str, at: &str| {
        rig.ax(&["cp", &format!("box:{path}"), "copy", "--at", at]);
        fs::read_to_string(rig.work().join("copy")).unwrap()
    };
    assert_eq!(copied("/repo/src/bug.py", &first), "one\ntwo\nthree\n");
    assert_eq!(copied("src/bug.py", &second), "one\ntwo\nthree\nfour\n");
    assert_eq!(copied("run.sh", &first), "true\n");
    assert!(rig.refused(&["cp", "box:run.sh", "copy"]).contains("has no file /testbed/run.sh"));
    assert_eq!(rig.ax(&["diff", "box", "--at", &first]), "");
    assert!(rig.ax(&["diff", "box", "--at", &second, "--at", &first]).contains("-four"));

    rig.ax(&["cp", "box:/", "all"]);
    assert!(succeeds(&rig.work().join("all"), "test -f bin/busybox -a -f tmp/note -a -L repo -a ! -e testbed/run.sh"));
}

#[test]
fn an_images_own_workspace_is_copied_and_compared() {
    let rig = Rig::new();
    let files = Layer::new().file("workspace/kept", "kept\n").file("workspace/edited", "old\n");
    TestImage::busybox().layer(files).write_layout(&rig.work().join("layout"), "1");
    rig.ax(&["run", "--name", "t", "--image", "oci:./layout:1", "--", "sh", "-c", "echo new >edited"]);
    assert!(rig.ax(&["diff", "t"]).ends_with("-old\n+new"));
    rig.ax(&["cp", "t:kept", "."]);
    assert_eq!(fs::read_to_string(rig.work().join("kept")).unwrap(), "kept\n");
    assert!(rig.refused(&["pull", "t"]).contains("ax diff task/t --workspace /workspace"));
}
