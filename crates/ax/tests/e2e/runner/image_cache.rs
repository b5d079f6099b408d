//! The images that a server keeps, and how it gets them.

use ax_scripted::registry::{Layer, Registry, TestImage};
use serde_json::json;

use crate::rig::{Rig, until};

/// Busybox, and a layer of one megabyte.
fn numbered(number: u8) -> TestImage {
    TestImage::busybox().layer(Layer::new().file("filler", vec![number; 1 << 20]).file("number", number.to_string()))
}

fn names(rig: &Rig) -> Vec<String> {
    rig.ax(&["get", "images", "-o", "name"]).lines().map(|line| line.split_once('/').unwrap().1.into()).collect()
}

pub(super) fn has_layers(rig: &Rig) -> bool {
    let mut scopes = rig.server_folder().join("images/v2").read_dir().unwrap();
    scopes.any(|scope| scope.unwrap().path().join("layers").read_dir().is_ok_and(|mut layers| layers.next().is_some()))
}

#[test]
fn images_are_listed_with_their_sizes_and_deleted_unless_a_run_depends_on_them() {
    let (rig, registry) = (Rig::new(), Registry::start());
    let (pulled, local) =
        (registry.push("a/b:latest", &numbered(1)), numbered(2).write_layout(&rig.work().join("l"), "1"));
    let short = pulled.strip_suffix(":latest").unwrap();
    rig.ax(&["run", "--image", short, "--", "true"]);
    rig.ax(&["create", "sandbox", "box", "--image", &local]);
    assert_eq!(names(&rig), [pulled.as_str(), &local]);
    let table = rig.ax(&["get", "images"]);
    assert!(table.contains("SIZE") && table.contains(" pulled ") && table.contains(" KiB "), "{table}");
    let spec = &rig.json(&["get", "image", short])["spec"];
    assert_eq!((&spec["digest"], &spec["cmd"]), (&numbered(1).digest().into(), &json!(["sh"])));
    assert!(
        spec["bytes"].as_u64().unwrap() > 2 << 20
            && (1 << 20..2 << 20).contains(&spec["unsharedBytes"].as_u64().unwrap())
    );

    rig.ax(&["delete", "image", short]);
    assert!(rig.refused(&["delete", "image", short]).contains("not found"));
    rig.ax(&["suspend", "box"]);
    until(|| (rig.status("box")["phase"] == "Suspended").then_some(()));
    assert!(rig.refused(&["delete", "image", &local]).contains("sandbox/box needs it"));
    rig.ax(&["delete", "sandbox", "box"]);
    rig.ax(&["delete", "images", "--all"]);
    assert_eq!(names(&rig), [""; 0]);
    assert!(!has_layers(&rig));
}

#[test]
fn a_full_cache_evicts_what_can_be_had_again_and_keeps_the_rest() {
    let (mut rig, registry) = (Rig::new(), Registry::start());
    rig.configure("sandbox: {image_cache_size: 5500Ki}");
    let local = numbered(0).write_layout(&rig.work().join("layout"), "1");
    rig.ax(&["run", "--name", "first", "--image", &local, "--", "true"]);
    std::fs::remove_dir_all(rig.work().join("layout")).unwrap();
    let pulled = [1, 2, 3].map(|number| registry.push(&format!("app:{number}"), &numbered(number)));
    for (number, image) in pulled.iter().enumerate() {
        rig.ax(&["run", "--name", &format!("t{}", number + 1), "--image", image, "--", "true"]);
    }
    until(|| (names(&rig) == [local.as_str(), &pulled[1], &pulled[2]]).then_some(()));
    registry.push("app:1", &numbered(9));
    for (task, number) in [("first", "0"), ("t1", "1")] {
        assert_eq!(rig.ax(&["ssh", task, "--at", &rig.log(task).len().to_string(), "--", "cat", "/number"]), number);
    }
}

#[test]
fn a_tenant_pulls_through_a_mirror_with_the_login_in_its_secret() {
    let (mut rig, mirror) = (Rig::new(), Registry::start_with_login());
    // The registry itself is on loopback and not open, so nothing is sent to it.
    rig.configure(&json!({"sandbox": {"registry_mirrors": {"127.0.0.1:9": [mirror.address()]}}}).to_string());
    mirror.push("app:1", &numbered(1));
    let address = rig.serve();
    let run = |atespace: &str| {
        rig.run(&["--server", &address, "-a", atespace, "run", "--image", "127.0.0.1:9/app:1", "--", "cat", "/number"])
    };
    let data = json!({".dockerconfigjson": mirror.docker_config()});
    let secret = json!({"kind": "Secret", "metadata": {"name": "registry-logins"}, "stringData": data});
    assert_eq!(rig.run_with_input(&["-a", "team", "apply", "-f", "-"], secret.to_string()).code, 0);
    assert_eq!(run("team").out, "1");
    let other = run("other");
    assert!(other.err.contains(&format!("{} denied access", mirror.address())), "{other:?}");
    assert_eq!(rig.json(&["get", "images", "-A"])["items"][0]["metadata"]["atespace"], "team");
    assert_eq!(rig.json(&["get", "images", "-a", "other"])["items"], json!([]));

    let rig = Rig::on_sqlite();
    rig.write("ax.yaml", "sandbox: {registry_mirrors: {127.0.0.1:9: [127.0.0.1:9]}}");
    assert!(rig.refused(&["get", "images"]).contains("only found sets sandbox.registry_mirrors"));
}
