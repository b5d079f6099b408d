//! Tests of images that are kept in a snapshot store.

use ax_core::manifest::ImageSpec;
use ax_scripted::registry::Registry;
use ax_snapshot::{Snapshots, Space};

use super::*;

fn build(host: &Host, space: &Space, base: &Image, top: &Layer) -> ImageSpec {
    let lease = space.lease([]);
    let layer = host.images.store_layer(space, &lease, |out| out.write_all(&top.tar())).unwrap();
    let config = serde_json::json!({"config": {"User": "1000"}});
    host.images.store_image((space, &lease), "app:1", Some(base), &[layer], config).unwrap()
}

fn space(host: &Host) -> Space {
    Snapshots::open(&host.dir.join("snapshots")).unwrap().space(&"default".parse().unwrap())
}

#[tokio::test]
async fn a_built_image_needs_nothing_but_its_snapshot_and_is_saved_whole() {
    let (mut host, registry) = (Host::new(), Registry::start());
    host.settings().open_registries = vec![registry.address().into()];
    let lower = Layer::new().file("base", "1").file("gone", noise(1, 1 << 20)).file("zeros", vec![0; 300_000]);
    let base = host.pull(&registry.push("base:1", &TestImage::scratch().layer(lower))).await;
    drop(registry);
    let (space, top) = (space(&host), Layer::new().file("top", "2").file(".wh.gone", "").file(".wh.zeros", ""));
    let built = build(&host, &space, &base, &top);
    assert_eq!((&build(&host, &space, &base, &top), built.process.user.as_str()), (&built, "1000"));
    build(&host, &space, &base, &Layer::new().file("other", ""));
    assert!(space.stored_bytes().unwrap() < 3 << 19, "the base is stored once");

    let pin = built.pin();
    let request = Pull { digest: Some(&pin), owner: false, space: Some(&space), ..by_owner("app:1") };
    assert_eq!(host.ask(request).await.unwrap().layers.last(), base.layers.last());
    let (worker, archive) = (Host::new(), host.dir.join("app.tar"));
    let image = worker.ask(request).await.unwrap();
    assert_eq!(
        (listing(&image), image.user, &image.digest),
        (vec!["base=1".into(), "top=2".into()], "1000".into(), &pin)
    );

    Images::save(&space, "app:1", &built, &mut fs::File::create(&archive).unwrap()).unwrap();
    assert_eq!(worker.pull(&format!("oci-archive:{}:app:1", archive.display())).await.digest, built.digest);
    let for_docker = Host::new();
    let loaded = for_docker.pull(&format!("docker-archive:{}:app:1", archive.display())).await;
    assert_eq!(listing(&loaded), ["base=1", "top=2"]);
}

#[tokio::test]
async fn what_is_built_on_the_owners_image_stays_the_owners() {
    let host = Host::new();
    let (space, base) = (space(&host), host.pull(&host.layout([Layer::new().file("secret", "")])).await);
    let built = build(&host, &space, &base, &Layer::new());
    let pin = built.pin();
    let request = Pull { digest: Some(&pin), space: Some(&space), ..by_owner("app:1") };
    let image = host.ask(request).await.unwrap();
    assert!(built.owner_only && build(&host, &space, &image, &Layer::new()).owner_only);
    assert_says(&host.refusal(Pull { owner: false, ..request }).await, "only the server's owner");
}
