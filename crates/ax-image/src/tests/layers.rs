//! Tests of how layers add up, and of what they cannot do.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;

use ax_scripted::registry::{Compression, Registry};
use tar::EntryType;

use super::*;

async fn flatten(layers: impl IntoIterator<Item = Layer>) -> Vec<String> {
    let host = Host::new();
    listing(&host.pull(&host.layout(layers)).await)
}

#[tokio::test]
async fn whiteouts_hide_only_lower_layers_wherever_they_stand() {
    let lower =
        Layer::new().file("a/old", "1").file("a/sub/old", "1").file("b/old", "1").file("gone", "").file("kept", "1");
    let hide =
        |layer: Layer| layer.file("a/.wh..wh..opq", "").file(".wh.b", "").file(".wh.gone", "").file("x/.wh.y", "");
    let add = |layer: Layer| layer.file("a/sub/new", "2").file("b/new", "2");
    for upper in [hide(add(Layer::new())), add(hide(Layer::new()))] {
        assert_eq!(flatten([lower.clone(), upper]).await, ["a/", "a/sub/", "a/sub/new=2", "b/", "b/new=2", "kept=1"]);
    }
}

#[tokio::test]
async fn an_opaque_folder_in_place_of_a_link_spares_the_links_target() {
    let lower = Layer::new().file("usr/lib/c", "1").symlink("lib", "usr/lib");
    let upper = Layer::new().file("lib/.wh..wh..opq", "").folder("lib", 0o755);
    assert_eq!(flatten([lower, upper]).await, ["lib/", "usr/", "usr/lib/", "usr/lib/c=1"]);
}

#[tokio::test]
async fn any_kind_replaces_any_other_in_any_compression() {
    let lower = Layer::new().file("a/x", "1").file("b", "1").symlink("c", "t").file("d/x", "1").file("t", "1");
    let upper = Layer::new().file("a", "2").folder("b", 0o755).file("c", "2").symlink("d", "t");
    let layers = [lower.compression(Compression::Zstd), upper.compression(Compression::Plain), Layer::new()];
    assert_eq!(flatten(layers).await, ["a=2", "b/", "c=2", "d->t", "t=1"]);
}

#[tokio::test]
async fn hard_links_share_a_file_until_one_is_replaced() {
    let host = Host::new();
    let layers = [Layer::new().file("a", "1").hard_link("b", "./a"), Layer::new().hard_link("c", "/a").file("a", "2")];
    let image = host.pull(&host.layout(layers)).await;
    assert_eq!(listing(&image), ["a=2", "b=1", "c=1"]);
    assert_eq!(look(&image, "test b -ef c; stat -c %h a"), ["1"]);
}

#[tokio::test]
async fn a_folder_that_a_layer_does_not_list_keeps_what_lower_layers_gave_it() {
    let host = Host::new();
    let image = host.pull(&host.layout([Layer::new().folder("tmp", 0o1777), Layer::new().file("tmp/new/a", "")])).await;
    assert_eq!(look(&image, "stat -c '%n %a %Y' tmp tmp/new"), ["tmp 1777 1600000000", "tmp/new 755 0"]);
}

#[tokio::test]
async fn owners_modes_pipes_and_attributes_survive_but_devices_and_orders_to_overlayfs_do_not() {
    let host = Host::new();
    let ids = if geteuid().is_root() { IdMap::range((4321, 4322), (70_001, 80_001)) } else { by_owner("").ids };
    // Its first set is CAP_DAC_OVERRIDE and CAP_FOWNER, which is the byte of a line break.
    let capability = [&[1, 0, 0, 2, b'\n'][..], &[0; 15]].concat();
    let orders = ["user.overlay.opaque", "user.overlay.redirect", "trusted.overlay.opaque"];
    let layer = Layer::new()
        .xattrs(&orders.map(|name| (name, &b"y"[..])))
        .folder("tmp", 0o1777)
        .owner(33, 44)
        .xattrs(&[("security.capability", &capability), ("user.note", b"two\n\nlines")])
        .entry(EntryType::Regular, "tmp/su", 0o6555, "", b"x")
        .symlink("tmp/link", "su")
        .pipe("tmp/pipe")
        .entry(EntryType::Char, "null", 0o666, "", b"")
        .entry(EntryType::Block, "disk", 0o666, "", b"");
    let reference = host.layout([Layer::new().file("null", "1").file("tmp/low", "1"), layer]);
    let all = ["tmp/", "tmp/link->su", "tmp/low=1", "tmp/pipe:p", "tmp/su=x"];
    assert_eq!(listing(&host.pull(&reference).await), all);
    let image = host.ask(Pull { ids, ..by_owner(&reference) }).await.unwrap();
    let root = image.layers.iter().find(|layer| layer.join("tmp/su").exists()).unwrap();
    for (name, mode, owner) in [
        ("tmp", 0o1777, (0, 0)),
        ("tmp/su", 0o6555, (33, 44)),
        ("tmp/link", 0o777, (33, 44)),
        ("tmp/pipe", 0o644, (33, 44)),
    ] {
        let found = root.join(name).symlink_metadata().unwrap();
        assert_eq!((found.mode() & 0o7777, found.mtime()), (mode, Layer::MTIME.into()), "{name}");
        assert_eq!((found.uid(), found.gid()), ids.to_host(owner), "{name}");
    }
    let xattr = |path: &str, name: &str| {
        let mut value = [0; 64];
        rustix::fs::getxattr(root.join(path), name, &mut value).map(|length| value[..length].to_vec()).ok()
    };
    assert_eq!(orders.map(|name| xattr("tmp", name)), [None, None, None]);
    assert_eq!(xattr("tmp/su", "user.note").unwrap(), b"two\n\nlines");
    let for_sandboxes = [&[1, 0, 0, 3], &capability[4..], &4321_u32.to_le_bytes()].concat();
    assert_eq!(xattr("tmp/su", "security.capability"), geteuid().is_root().then_some(for_sandboxes));
}

#[tokio::test]
async fn an_ordinary_user_unpacks_and_packs_again_what_is_closed_to_its_owner() {
    if geteuid().is_root() {
        let test = "tests::layers::an_ordinary_user_unpacks_and_packs_again_what_is_closed_to_its_owner";
        return rerun(test, |test| test.uid(65534).gid(65534));
    }
    let host = Host::new();
    let lower = Layer::new().folder(".", 0o555).folder("ro", 0o555).file("ro/old", "1").folder("shut", 0);
    let lower = lower.file("shut/low", "0").file("twice", "lost").file("twice", "3");
    let upper =
        Layer::new().file("ro/.wh.old", "").file("ro/new", "2").entry(EntryType::Regular, "shut/a", 0, "", b"4");
    let layers = [lower, upper.hard_link("shut/b", "shut/a").hard_link("up", "shut/low")];
    let image = host.pull(&host.layout(layers.clone())).await;
    assert_eq!(listing(&image), ["ro/", "ro/new=2", "shut/", "shut/a=4", "shut/b=4", "shut/low=0", "twice=3", "up=0"]);
    assert_eq!(look(&image, "stat -c '%n %a' ro shut"), ["ro 555", "shut 0"]);
    for (dir, layer) in image.unpacked.iter().zip(layers) {
        assert!(repacked(dir) == layer.tar());
    }
    assert_eq!(host.unfinished(), 0);
}

pub(super) fn repacked(dir: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    std::io::copy(&mut crate::layer::repack(dir).unwrap(), &mut archive).unwrap();
    archive
}

#[tokio::test]
async fn a_layer_is_kept_once_whatever_lies_below_it_and_no_download_is_kept() {
    let (host, registry) = (Host::new(), Registry::start());
    let [base, top] = [1, 2].map(|seed| Layer::new().file(&format!("lib/{seed}"), noise(seed, 1 << 20)));
    let [base, top] = [base, top].map(|layer| layer.compression(Compression::Plain));
    for number in 0..4 {
        let own = Layer::new().file("own", number.to_string()).file("lib/.wh.1", "").symlink("usr", "lib");
        let image = TestImage::scratch().layer(base.clone()).layer(own).layer(top.clone());
        let image = host.pull(&registry.push(&format!("app:{number}"), &image)).await;
        assert_eq!(look(&image, "echo usr/* $(cat own)"), [format!("usr/2 {number}")]);
    }
    assert!((2 << 20..12 * (2 << 20) / 10).contains(&host.disk()), "{}", host.disk());
    let listed = host.images.list("default", true).await.unwrap();
    assert!(listed.len() == 4 && listed.iter().all(|image| image.bytes > 2 << 20 && image.own_bytes < 100 << 10));
}

#[tokio::test]
async fn an_image_may_have_more_layers_than_an_overlay() {
    let host = Host::new();
    let layer = |n: u32| {
        Layer::new().file(&format!("f{n}"), "").file(&format!(".wh.f{}", n / 2), "").file("top", n.to_string())
    };
    let image = host.pull(&host.layout((1..=130).map(layer))).await;
    assert_eq!(image.layers.len(), 128);
    assert_eq!(look(&image, "cat top; echo; ls | wc -l; ls f66 f130"), ["130", "66", "f130", "f66"]);
}

#[tokio::test]
async fn an_image_whose_source_is_gone_follows_a_change_of_the_servers_ids() {
    let host = Host::new();
    let reference = host.layout([Layer::new().owner(7, 7).file("a", "1")]);
    let pin = host.pull(&reference).await.digest;
    fs::remove_dir_all(host.dir.join("layout")).unwrap();
    let own = by_owner("").ids.to_host((0, 0));
    let ids = IdMap::range(own, if geteuid().is_root() { (70_001, 70_001) } else { (own.0 - 6, own.1 - 6) });
    let image = host.ask(Pull { ids, digest: Some(&pin), ..by_owner(&reference) }).await.unwrap();
    let file = image.layers[0].join("a");
    assert_eq!((fs::read(&file).unwrap(), file.metadata().unwrap().uid()), (b"1".into(), ids.to_host((7, 7)).0));
}

#[tokio::test]
async fn paths_and_links_resolve_inside_the_root() {
    let lower = Layer::new().symlink("abs", "/etc").symlink("up", "../../..").file("etc/gone", "");
    let upper = Layer::new().file("abs/a", "1").file("up/b", "2").file("../../c", "3").file("/d", "4");
    let upper = upper.file("abs/.wh.gone", "").file("etc/.wh...", "").symlink("now", "up/abs").file("now/e", "5");
    let expected = ["abs->/etc", "b=2", "c=3", "d=4", "etc/", "etc/a=1", "etc/e=5", "now->up/abs", "up->../../.."];
    assert_eq!(flatten([lower, upper]).await, expected);
}

#[tokio::test]
async fn impossible_layers_are_refused_and_leave_nothing() {
    let mut host = Host::new();
    host.settings().limits.bytes = 4 << 20;
    host.settings().limits.entries = 50;
    fs::write(host.dir.join("secret"), "").unwrap();
    for (layer, why) in [
        (Layer::new().hard_link("a", host.dir.join("secret").to_str().unwrap()), "not a file of the image"),
        (Layer::new().symlink("a", "b").symlink("b", "a").file("a/x", ""), "loop"),
        (Layer::new().file("a", "").file("a/x", ""), "below a file"),
        (Layer::new().symlink("..", "/"), "replace the root"),
        (Layer::new().file(&"a/".repeat(300), ""), "too many folders deep"),
        (Layer::new().file(&"a".repeat(300), ""), "too long"),
        (Layer::new().file(&"a".repeat(2 << 20), ""), "1 MiB of headers"),
        (Layer::new().file("zeros", vec![0; 5 << 20]), "larger than an image may be"),
        ((0..51).fold(Layer::new(), |layer, n| layer.file(&n.to_string(), "")), "more files"),
    ] {
        assert_says(&host.refusal(by_owner(&host.layout([layer.compression(Compression::Zstd)]))).await, why);
        assert_eq!(host.unfinished(), 0);
    }
}
