//! A state is laid out as a nearby one plus what differs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ax_scripted::registry::{Layer, Registry, TestImage};
use ax_scripted::{Answer, ModelServer};

use super::{last_seq, look};
use crate::models::rig_for;
use crate::rig::{Rig, until};
use crate::runtimes::on_each_runtime;

/// The size of the files named `big`, whose copies on the server's disk the tests count.
const BIG: u64 = 3 << 20;

fn write_big(folder: &str) -> String {
    format!("head -c {BIG} /dev/urandom > {folder}/big")
}

/// Returns the files of that name in the server's folders for layers and for sandboxes.
fn found(rig: &Rig, name: &str) -> Vec<PathBuf> {
    let (mut pending, mut found) = (["layers", "scratch"].map(|it| rig.server_folder().join(it)).to_vec(), Vec::new());
    while let Some(folder) = pending.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => pending.push(entry.path()),
                Ok(kind) if kind.is_file() && entry.file_name() == name => found.push(entry.path()),
                _ => {}
            }
        }
    }
    found.sort();
    found
}

/// The inodes of the files named `big`. They change if one is written again, even where the old one is removed.
fn copies(rig: &Rig) -> Vec<(u64, std::time::SystemTime)> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.ino(), it.created().unwrap()));
    let mut copies = Vec::from_iter(found(rig, "big").iter().filter_map(|path| identity(path)));
    copies.sort();
    copies
}

#[track_caller]
fn sh(rig: &Rig, sandbox: &str, script: &str) -> String {
    rig.ax(&["ssh", sandbox, "--", "sh", "-ec", script])
}

on_each_runtime!(forks_rewinds_looks_and_wakes_of_a_sandbox_copy_nothing_that_it_wrote, |runtime| {
    for rig in Rig::for_each_user().into_iter().take(if runtime == "native" { 2 } else { 1 }) {
        rig.ax(&["create", "sandbox", "box", "--runtime", runtime]);
        sh(
            &rig,
            "box",
            &format!("{}; {}; {}; echo one > note; ln note link", write_big("."), write_big("~"), write_big("/tmp")),
        );
        let (first, written) = (last_seq(&rig, "box"), copies(&rig));
        let read = "echo $(cat note link) $(cat big ~/big /tmp/big | cksum) $(stat -c %a /tmp)";
        let one = sh(&rig, "box", &format!("{read}; echo two > note"));
        let events = rig.log("box").len();

        rig.ax(&["fork", "box", "--name", "fork"]);
        assert_eq!(sh(&rig, "fork", &format!("{read}; echo three > note")), one.replace("one", "two"));
        assert_eq!(rig.status("box")["phase"], "Running");
        assert!(rig.log("box")[events..].iter().all(|event| event["type"] != "started"), "{:?}", rig.log("box"));
        assert_eq!(sh(&rig, "box", read), one.replace("one", "two"));
        assert_eq!(look(&rig, "box", &first, read), one);
        rig.ax(&["rewind", "box", "--to", &first.to_string()]);
        assert_eq!(sh(&rig, "box", read), one);
        rig.ax(&["suspend", "fork"]);
        assert_eq!(sh(&rig, "fork", read), one.replace("one", "three"));
        assert_eq!((written.len(), copies(&rig)), (3, written));
    }
});

on_each_runtime!(a_parent_with_processes_or_shared_memory_keeps_them_and_is_copied_once, |runtime| {
    let rig = Rig::new();
    for (name, start, check) in [
        ("busy", "setsid sleep 1000 >/dev/null 2>&1 & echo $! > pid", "kill -0 $(cat pid)"),
        ("sharing", "touch /dev/shm/kept", "test -e /dev/shm/kept"),
    ] {
        let before = copies(&rig).len();
        rig.ax(&["create", "sandbox", name, "--runtime", runtime]);
        sh(&rig, name, &format!("{}; {start}", write_big(".")));
        for step in ["one", "two", "three"] {
            sh(&rig, name, &format!("echo {step} > note"));
            assert_eq!(look(&rig, name, &last_seq(&rig, name), "cat note"), step);
        }
        sh(&rig, name, check);
        assert_eq!(copies(&rig).len(), before + 2);
        rig.ax(&["suspend", name]);
        until(|| (copies(&rig).len() == before + 1).then_some(()));
    }
});

#[test]
fn a_long_line_of_forks_of_a_task_stays_on_few_layers_and_its_files_go_with_its_last_run() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "t0", "--", "sh", "-c", &write_big(".")]);
    let written = copies(&rig);
    for number in 1..=16 {
        let (parent, name) = (format!("t{}", number - 1), format!("t{number}"));
        rig.ax(&["fork", &parent, "--name", &name, "--", "touch", &name]);
        rig.ax(&["wait", &name]);
    }
    let (at, layers) = (last_seq(&rig, "t16"), "grep ' /workspace ' /proc/mounts | tr -cd : | wc -c");
    assert_eq!(look(&rig, "t16", &at, "ls | wc -l"), "17");
    until(|| (look(&rig, "t16", &at, layers).parse::<usize>().unwrap() < 8).then_some(()));
    assert_eq!((written.len(), copies(&rig)), (1, written));

    rig.ax(&["delete", "task", "--all"]);
    rig.ax(&["gc"]);
    until(|| fs::read_dir(rig.server_folder().join("layers")).unwrap().next().is_none().then_some(()));
}

#[test]
fn a_conversations_forks_share_what_its_tools_wrote() {
    let model = ModelServer::start(|seen| {
        let last = seen.body["messages"].as_array().unwrap().last().unwrap();
        match last["role"].as_str() {
            Some("tool") => Answer::text(last["content"].as_str().unwrap()),
            _ => Answer::bash(seen.user_texts.last().unwrap()),
        }
    });
    let rig = rig_for(&model);
    let say = |name, input: &str| rig.ax(&["exec", "--conversation", name, "--yes", "--input", input]);
    say("c", &format!("{}; echo one > note", write_big(".")));
    let written = until(|| Some(copies(&rig)).filter(|copies| !copies.is_empty()));
    rig.ax(&["fork", "conversation/c", "--name", "f"]);
    say("c", "echo two >> note");
    assert!(say("f", "echo three >> note; echo $(cat note) $(wc -c < big)").contains(&format!("one three {BIG}")));
    assert_eq!((written.len(), copies(&rig)), (1, written));
}

#[test]
fn a_rewind_brings_back_the_files_of_the_image_that_a_layer_changed_or_removed() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let layer = Layer::new().file("app/edited", "old").file("app/removed", "here").file("app/folder/inner", "deep");
    let image = registry.push("app:1", &TestImage::busybox().layer(layer));
    rig.ax(&["create", "sandbox", "box", "--image", &image]);
    let read = "cd /app; find . | sort | xargs; cat edited removed folder/* 2>/dev/null || true";
    let before = sh(&rig, "box", &format!("mkdir /opt2; {}; {read}", write_big("/opt2")));
    let (first, written) = (last_seq(&rig, "box"), copies(&rig));
    let change = "cd /app; echo new > edited; rm -r removed folder; mkdir folder; touch added";
    let after = sh(&rig, "box", &format!("{change}; {read}"));
    rig.ax(&["fork", "box", "--name", "fork"]);
    rig.ax(&["rewind", "box", "--to", &first.to_string()]);
    assert_eq!((sh(&rig, "box", read), sh(&rig, "fork", read)), (before, after));
    assert_eq!((written.len(), copies(&rig)), (1, written));
}

#[test]
fn uploads_that_differ_a_little_share_their_files_within_an_atespace_and_across_a_restart() {
    let rig = Rig::new();
    let mut bytes = vec![0; 18 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    rig.write("project/data/big", bytes);
    let round = |atespace: &str, text: &str| {
        rig.write("project/note", text);
        assert_eq!(rig.ax(&["run", "--atespace", atespace, "--dir", "project", "--", "cat", "note"]), text);
    };
    round("default", "one");
    let written = copies(&rig);
    round("default", "two");
    rig.ax(&["daemon", "stop"]);
    round("default", "three");
    assert_eq!((written.len(), copies(&rig)), (1, written));
    round("other", "three");
    assert_eq!(copies(&rig).len(), 2);
}

#[test]
fn layers_that_were_not_synced_are_not_trusted_after_a_crash() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "t", "--", "sh", "-c", &format!("{}; echo whole > note", write_big("."))]);
    let at = last_seq(&rig, "t");
    look(&rig, "t", &at, "true");
    rig.crash();
    let [note] = &found(&rig, "note")[..] else { panic!("the files are not in one layer") };
    fs::write(note, "").unwrap();
    assert_eq!(look(&rig, "t", &at, "cat note"), "whole");
    until(|| (copies(&rig).len() == 1).then_some(()));
}

#[test]
fn the_cache_gives_up_the_least_recently_used_layers_but_none_in_use() {
    let mut rig = Rig::new();
    rig.configure("sandbox: {layer_cache_size: 4Mi}");
    let run =
        |name: &str| rig.ax(&["run", "--name", name, "--", "sh", "-c", &format!("{}; touch {name}", write_big("."))]);
    rig.ax(&["create", "sandbox", "box"]);
    let sum = sh(&rig, "box", &format!("{}; cksum big", write_big(".")));
    rig.ax(&["fork", "box", "--name", "fork"]);
    sh(&rig, "fork", "true");
    run("old");
    run("new");
    until(|| (found(&rig, "old").is_empty() && found(&rig, "new").len() == 1).then_some(()));
    assert_eq!(sh(&rig, "fork", "cksum big"), sum);
    assert_eq!(look(&rig, "old", &last_seq(&rig, "old"), "ls | xargs"), "big old");
}

#[test]
fn the_disk_limit_counts_what_a_run_wrote_before_it_slept_for_as_long_as_it_is_there() {
    let rig = Rig::new();
    rig.write("project/given", vec![1; 9 << 20]);
    rig.ax(&["create", "sandbox", "box", "--disk", "8Mi", "--dir", "project"]);
    let after_a_sleep = |script: &str| {
        rig.ax(&["suspend", "box"]);
        rig.run(&["ssh", "box", "--", "sh", "-ec", script])
    };
    let write = |name: &str| format!("head -c {BIG} /dev/urandom > {name}");
    for script in
        [format!("mkdir d; {}", write("d/a")), write("~/b"), "echo >> ~/b".into(), format!("rm -r d; {}", write("c"))]
    {
        let done = after_a_sleep(&script);
        assert_eq!(done.code, 0, "{script}: {}", done.err);
    }
    let done = after_a_sleep(&write("/tmp/e"));
    assert!(done.code != 0 && done.err.contains("disk limit of 8Mi"), "{done:?}");
}
