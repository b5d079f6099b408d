//! How long a built image is kept, and who gets it.

use ax_scripted::registry::{Registry, TestImage};

use super::image_cache::has_layers;
use crate::rig::{Done, Rig, until};

/// Builds the image `app`, which is `base` and the file `/edition`. `server` has the flags that choose the caller.
fn build(rig: &Rig, server: &[&str], base: &str, edition: &str) -> Done {
    rig.write("app/Dockerfile", format!("FROM {base}\nCOPY edition /\n"));
    rig.write("app/edition", edition);
    rig.run(&[server, &["build", "-t", "app", "app"]].concat())
}

#[test]
fn a_built_image_lasts_as_long_as_a_name_a_run_or_a_snapshot_has_it_and_goes_with_an_export() {
    let (mut rig, registry) = (Rig::new(), Registry::start());
    // Nothing stays in the cache, so each sandbox gets its image from the snapshot store.
    rig.configure("sandbox: {image_cache_size: 1}");
    let base = registry.push("base:1", &TestImage::busybox());
    let edition =
        |rig: &Rig, run: &str| rig.ax(&["ssh", run, "--at", &rig.log(run).len().to_string(), "--", "cat", "/edition"]);
    for name in ["one", "two"] {
        assert_eq!(build(&rig, &[], &base, name).code, 0);
        assert_eq!(rig.ax(&["run", "--name", name, "--image", "docker.io/library/app", "--", "cat", "/edition"]), name);
    }
    drop(registry);
    rig.ax(&["snapshot", "two", "kept"]);
    rig.ax(&["delete", "task", "two"]);
    let [whole, bare] = [&["export", "one", "--files"][..], &["export", "one"]].map(|export| rig.ax(export) + "\n");
    rig.ax(&["delete", "image", "app"]);
    rig.ax(&["gc"]);
    until(|| (!has_layers(&rig)).then_some(()));
    assert_eq!(edition(&rig, "one"), "one");
    assert_eq!(rig.ax(&["run", "--name", "three", "--snapshot", "kept", "--", "cat", "/edition"]), "two");

    let other = Rig::new();
    assert_eq!(other.run_with_input(&["import", "-"], whole.clone()).code, 0);
    assert_eq!(edition(&other, "one"), "one");
    assert_eq!(other.run_with_input(&["import", "-", "--name", "bare"], bare).code, 0);
    assert!(!other.events("bare", "prepared").iter().any(|event| event["image"].to_string().contains('+')));
    let without_objects: String = whole.split_inclusive('\n').filter(|line| !line.starts_with("{\"object\"")).collect();
    assert!(other.run_with_input(&["import", "-", "--name", "cut"], without_objects).err.contains("does not bring"));

    rig.ax(&["delete", "task/one", "task/three", "snapshot/kept"]);
    until(|| (!rig.has_snapshots()).then_some(()));
}

#[test]
fn neither_the_owner_nor_a_user_is_handed_what_the_other_should_not_give() {
    let (mut rig, registry) = (Rig::new(), Registry::start());
    rig.configure(&format!("sandbox: {{open_registries: [\"{}\"]}}", registry.address()));
    let (address, public) = (rig.serve(), registry.push("base:1", &TestImage::busybox()));
    let (user, mount) = (["--server", &address], rig.work().join("app").display().to_string());
    let run = |flags: &[&str], image: &str| {
        rig.run(&[&["run"], flags, &["--image", image, "--", "cat", "/edition"]].concat())
    };

    assert_eq!(build(&rig, &user, &public, "user's").code, 0);
    assert_eq!([run(&user, "app").out, run(&[], "app").out], ["user's"; 2]);
    assert!(run(&["--mount", &mount], "app").err.contains("somebody else built image/app:latest"));
    let digest = rig.json(&["get", "image", "app"])["spec"]["digest"].as_str().unwrap().to_owned();
    assert_eq!(run(&["--mount", &mount], &format!("app@{digest}")).out, "user's");

    assert_eq!(build(&rig, &[], &public, "owner's").code, 0);
    assert_eq!(run(&user, "app").out, "owner's");
    assert!(build(&rig, &user, &public, "user's").err.contains("only the server's owner may"));
    assert!(rig.refused(&[&user[..], &["delete", "image", "app"]].concat()).contains("only the server's owner may"));

    let private = TestImage::busybox().write_layout(&rig.work().join("layout"), "1");
    assert_eq!(build(&rig, &[], &private, "private").code, 0);
    assert!(run(&user, "app").err.contains("only the server's owner may use image/app:latest"));
}
