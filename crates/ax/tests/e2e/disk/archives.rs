//! What archives share, and the sizes of the caches.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use super::{OVERWRITE, SIZE, bytes_in, last_seq, step, step_at};
use crate::rig::{Rig, until};

#[test]
fn archives_are_compressed_and_share_their_files_until_the_last_is_pruned() {
    let rig = Rig::new();
    rig.ax(&["run", "--name", "a", "--", "sh", "-c", &format!("{OVERWRITE}; echo a > step; yes | head -c 2000000")]);
    for name in ["b", "c"] {
        rig.ax(&["fork", "a", "--name", name, "--", "sh", "-c", &format!("echo {name} > step")]);
    }
    rig.ax(&["run", "--name", "other", "--", "sh", "-c", OVERWRITE]);
    rig.ax(&["wait", "--all"]);
    // Before archives shared their files, they were exports.
    let old_archive = rig.ax(&["export", "a", "--files"]);
    rig.ax(&["gc", "a", "--older-than", "0s"]);
    let folder = PathBuf::from(rig.json(&["gc", "--older-than", "0s"])["archive"].as_str().unwrap()).join("default");
    assert_eq!(bytes_in(&folder) / SIZE, 2);
    let archive = |name: &str| {
        let mut all = folder.read_dir().unwrap().map(|entry| entry.unwrap().path().display().to_string());
        all.find(|path| path.contains(&format!("/task-{name}-"))).unwrap()
    };

    let alone = rig.write("alone.ndjson.zst", fs::read(archive("b")).unwrap());
    assert!(rig.refused(&["import", alone.to_str().unwrap()]).contains("has to be copied together with it"));
    assert!(rig.run_with_input(&["import", "-"], fs::read(&alone).unwrap()).err.contains("give the archive's path"));

    fs::write(folder.join("task-old.ndjson"), old_archive).unwrap();
    ["a", "b", "other"].iter().for_each(|name| fs::remove_file(archive(name)).unwrap());
    rig.ax(&["gc", "--prune-archives"]);
    rig.ax(&["import", folder.join("task-old.ndjson").to_str().unwrap()]);
    rig.ax(&["delete", "task/a"]);
    rig.ax(&["import", &archive("c")]);
    assert_eq!(step_at(&rig, "c", &last_seq(&rig, "c")), "c");
    assert_eq!(bytes_in(&folder.join("files")) / SIZE, 1);

    // A pack that was removed by hand is written again, and does not spoil the next archive.
    fs::remove_dir_all(folder.join("files")).unwrap();
    rig.ax(&["gc", "--older-than", "0s"]);
    assert_eq!(bytes_in(&folder.join("files")) / SIZE, 1);
}

#[test]
fn the_caches_and_a_sandbox_fit_into_the_size_of_the_volume() {
    let mut rig = Rig::new();
    rig.env.push(("AX_HOME_SIZE", "40Mi".into()));
    let layers = |usage: Value| usage["server"]["layerCacheBytes"].as_u64().unwrap();
    for name in ["a", "b", "c"] {
        rig.ax(&["create", "sandbox", name]);
        step(&rig, name, &format!("yes {name} | head -c 3000000 > data"));
        rig.ax(&["suspend", name]);
    }
    until(|| (3_000_000..5 << 20).contains(&layers(rig.json(&["df"]))).then_some(()));
    let error = rig.refused(&["run", "--", "sh", "-c", "yes | head -c 12000000 > data"]);
    assert!(error.contains("disk limit of 10Mi"), "{error}");

    rig.ax(&["daemon", "stop"]);
    rig.configure("sandbox: {image_cache_size: 1Gi}");
    assert!(
        rig.refused(&["get"])
            .contains("the caches would fill all 40Mi of AX_HOME_SIZE; lower sandbox.image_cache_size")
    );
}
