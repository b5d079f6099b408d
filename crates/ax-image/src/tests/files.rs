//! Tests of references, layouts, archives and the cache's folder.

use std::io::Write;

use ax_scripted::registry::digest;

use super::eviction::need;
use super::*;
use crate::{built_name, check_reference, familiar};

#[test]
fn references_are_checked_without_being_fetched() {
    let pinned = format!("ghcr.io/a/b:1@{}", digest(b""));
    for good in ["python", "python:3.13-slim", "localhost:5000/a/b", &pinned] {
        assert!(check_reference(good).is_ok(), "{good}");
    }
    for good in ["oci:/a", "oci:/a.tar:1", "docker-archive:/a.tar:app:1"] {
        assert!(check_reference(good).is_ok(), "{good}");
    }
    for bad in ["", "Python", "https://ghcr.io/a", "a@sha256:12", "oci:", "oci:./a", "a\u{1b}[2J"] {
        let message = check_reference(bad).unwrap_err().to_string();
        assert!(message.contains("; write ") && !message.contains('\u{1b}'), "{message}");
    }
}

#[tokio::test]
async fn every_kind_of_archive_gives_the_same_image() {
    let twice = Layer::new().file("a", "1");
    let image =
        TestImage::scratch().layer(twice.clone()).layer(Layer::new().file("a", "2").file("b", "2")).layer(twice);
    let files = tempfile::tempdir().unwrap();
    let [old, new, zipped] = ["old.tar", "new.tar", "new.tgz"].map(|name| files.path().join(name));
    let references = [
        image.write_old_docker_archive(&old, "app:1"),
        image.write_docker_archive(&new, "app:1") + ":docker.io/library/app:1",
        format!("oci:{}", new.display()),
        format!("docker-archive:{}", zipped.display()),
    ];
    let mut encoder = flate2::write::GzEncoder::new(fs::File::create(zipped).unwrap(), flate2::Compression::fast());
    encoder.write_all(&fs::read(new).unwrap()).and_then(|()| encoder.finish()).unwrap();
    for reference in references {
        assert_eq!(listing(&Host::new().pull(&reference).await), ["a=1", "b=2"], "{reference}");
    }
}

#[tokio::test]
async fn a_layout_of_several_images_needs_a_tag_and_lists_them() {
    let host = Host::new();
    let dir = host.dir.join("layout");
    saying("1").write_layout(&dir, "one");
    assert_eq!(listing(&host.pull(&saying("2").write_layout(&dir, "two")).await), ["says=2"]);
    for tag in ["", ":three"] {
        assert_says(&host.refusal(by_owner(&format!("oci:{}{tag}", dir.display()))).await, "one of: one, two");
    }
    assert_says(&host.refusal(by_owner(&format!("docker-archive:{}", dir.display()))).await, "use oci:");
}

#[tokio::test]
async fn a_rebuilt_archive_is_seen_at_once_and_a_digest_keeps_the_old_image() {
    let mut host = Host::new();
    host.settings().remember_tag = Duration::from_secs(3600);
    let file = host.dir.join("app.tar");
    let reference = saying("1").write_docker_archive(&file, "app:1");
    let first = host.pull(&reference).await;
    saying("2").write_docker_archive(&file, "app:1");
    assert_eq!(listing(&host.pull(&reference).await), ["says=2"]);
    let pinned = Pull { digest: Some(&first.digest), ..by_owner(&reference) };
    assert_eq!(host.ask(pinned).await.unwrap(), first);
    assert_says(&Host::new().refusal(pinned).await, "no longer holds");
}

#[tokio::test]
async fn each_changed_part_of_a_layout_is_caught() {
    let (image, other) = (saying("1"), saying("2"));
    let parts = [
        (image.digest(), "the manifest"),
        (digest(&image.blobs()[0]), "the config"),
        (digest(&image.blobs()[1]), "a layer"),
    ];
    for (part, name) in parts {
        let host = Host::new();
        let reference = image.write_layout(&host.dir, "1");
        fs::write(host.dir.join("blobs").join(part.replace(':', "/")), &other.blobs()[1]).unwrap();
        assert_says(&host.refusal(by_owner(&reference)).await, &format!("{name} should have the digest"));
    }
    let host = Host::new();
    let lying = image.edit_config(|config| config["rootfs"]["diff_ids"][0] = digest(b"").into());
    assert_says(&host.refusal(by_owner(&lying.write_layout(&host.dir, "1"))).await, "a layer's content should have");
}

#[test]
fn opening_clears_unfinished_work_and_refuses_a_newer_format() {
    let mut host = Host::new();
    fs::create_dir_all(host.images.puller.cache.work().join("half/root")).unwrap();
    host.restart();
    assert_eq!(host.unfinished(), 0);
    fs::create_dir(host.dir.join("images/v3")).unwrap();
    assert_says(&Images::open(&host.dir.join("images")).err().unwrap().to_string(), "upgrade ax");
}

#[test]
fn a_name_has_one_familiar_spelling_that_means_the_same() {
    for (written, name) in [
        ("python", "python:latest"),
        ("docker.io/library/python:3", "python:3"),
        ("index.docker.io/acme/agent:1", "acme/agent:1"),
        ("ghcr.io/library/a:1", "ghcr.io/library/a:1"),
        ("docker.io/a.io/b:1", "docker.io/a.io/b:1"),
        ("docker.io/library/oci:1", "docker.io/library/oci:1"),
    ] {
        assert_eq!((familiar(written), built_name(written).unwrap()), (name.into(), name.into()));
    }
    for bad in ["", "Agent", "scratch", "oci:/a", &format!("a@{}", digest(b""))] {
        assert_says(&built_name(bad).unwrap_err().to_string(), "write NAME[:TAG]");
    }
}

#[tokio::test]
async fn scratch_is_an_empty_image_for_everybody() {
    let host = Host::new();
    let image = host.ask(Pull { owner: false, ..by_owner("scratch") }).await.unwrap();
    assert_eq!((listing(&image).len(), image.layers.len()), (0, 1));
}

#[tokio::test]
async fn what_the_first_format_left_serves_the_runs_of_that_time_and_no_others() {
    let (mut host, pin) = (Host::new(), digest(b"old"));
    let hex = |text: &str| digest(text.as_bytes())[7..].to_owned();
    let scope = host.dir.join("images/v1").join(hex("default"));
    ["roots/abc", "names", "blobs"].iter().for_each(|folder| fs::create_dir_all(scope.join(folder)).unwrap());
    fs::write(scope.join("roots/abc/says"), "old").unwrap();
    let process = serde_json::json!({"Env": ["A=b"], "Entrypoint": null, "Cmd": ["sh"], "WorkingDir": null});
    let record =
        serde_json::json!({"digest": pin, "root": format!("{}/roots/abc", hex("default")), "process": process});
    fs::write(scope.join("names").join(hex(&format!("/gone@{pin}"))), record.to_string()).unwrap();
    let old = Pull { digest: Some(&pin), is_legacy: true, ..by_owner("oci:/gone:1") };
    for _ in 0..2 {
        host.restart();
        let image = host.ask(old).await.unwrap();
        assert_eq!(listing(&image), ["says=old"]);
        assert_eq!((image.env, image.cmd), (vec![("A".into(), "b".into())], vec!["sh".into()]));
    }
    assert!(!host.dir.join("images/v1").exists());
    assert_says(&host.refusal(Pull { is_legacy: false, ..old }).await, "cannot read it");
    assert_says(&host.refusal(Pull { scope: "other", ..old }).await, "cannot read it");
    host.shrink(0, &[need("oci:/gone:1", None)]).await;
    assert_eq!(host.names().await, [pin]);
    host.shrink(0, &[]).await;
    assert_eq!(host.names().await, [""; 0]);
}
