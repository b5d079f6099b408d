//! Tests of how layers are flattened, and of what they cannot do.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;

use ax_scripted::registry::Compression;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tar::EntryType;

use super::*;

async fn flatten(layers: impl IntoIterator<Item = Layer>) -> Vec<String> {
    let host = Host::new();
    listing(&host.pull(&host.layout(layers)).await.root)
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
    let root = host.pull(&host.layout(layers)).await.root;
    assert_eq!(listing(&root), ["a=2", "b=1", "c=1"]);
    let [a, b, c] = ["a", "b", "c"].map(|name| root.join(name).metadata().unwrap());
    assert_eq!((a.nlink(), b.nlink(), b.ino()), (1, 2, c.ino()));
}

#[tokio::test]
async fn modes_and_mtimes_survive_but_privileges_do_not() {
    let mut host = Host::new();
    let owner = if geteuid().is_root() { (4321, 4322) } else { host.settings().owner };
    host.settings().owner = owner;
    let layer = Layer::new()
        .entry(EntryType::XHeader, "pax", 0, "", b"38 SCHILY.xattr.user.overlay.opaque=y\n")
        .folder("tmp", 0o1777)
        .entry(EntryType::Regular, "tmp/su", 0o6755, "", b"x")
        .symlink("tmp/link", "su")
        .entry(EntryType::Char, "null", 0o666, "", b"")
        .entry(EntryType::Block, "disk", 0o666, "", b"");
    let root = host.pull(&host.layout([Layer::new().file("null", "1"), layer])).await.root;
    assert_eq!(listing(&root), ["tmp/", "tmp/link->su", "tmp/su=x"]);
    for (name, mode) in [("tmp", 0o1777), ("tmp/su", 0o755), ("tmp/link", 0o777)] {
        let found = root.join(name).symlink_metadata().unwrap();
        assert_eq!((found.mode() & 0o7777, found.mtime()), (mode, Layer::MTIME.into()), "{name}");
        assert_eq!((found.uid(), found.gid()), owner);
    }
    assert!(rustix::fs::getxattr(root.join("tmp"), "user.overlay.opaque", &mut [0; 8]).is_err());
}

#[tokio::test]
async fn an_ordinary_user_unpacks_read_only_folders() {
    if geteuid().is_root() {
        return rerun("tests::layers::an_ordinary_user_unpacks_read_only_folders", |test| test.uid(65534).gid(65534));
    }
    let host = Host::new();
    let lower = Layer::new().folder(".", 0o555).folder("ro", 0o555).file("ro/old", "1").folder("shut", 0);
    let upper = Layer::new().file("ro/.wh.old", "").file("ro/new", "2").entry(EntryType::Regular, "shut/a", 0, "", b"");
    let root = host.pull(&host.layout([lower, upper.hard_link("shut/b", "shut/a")])).await.root;
    assert_eq!(listing(&root.join("ro")), ["new=2"]);
    assert_eq!(["ro", "shut"].map(|name| root.join(name).metadata().unwrap().mode() & 0o777), [0o555, 0]);
    assert_eq!(host.unfinished(), 0);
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
    host.settings().budget.bytes = 4 << 20;
    host.settings().budget.entries = 50;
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

fn paths() -> impl Strategy<Value = String> {
    let starts = prop::sample::select(vec!["", "", "/", "OUTSIDE/", "../../../../outside/"]);
    let names = prop::sample::select(vec!["a", "a", "b", "b", "victim", "..", ".wh.victim", ".wh..wh..opq"]);
    (starts, prop::collection::vec(names, 0..3)).prop_map(|(start, names)| format!("{start}{}", names.join("/")))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_layer_touches_what_is_outside(entries in prop::collection::vec((0..5, paths(), paths()), 1..6)) {
        let host = Host::new();
        let outside = host.dir.join("outside");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("victim"), "safe").unwrap();
        let place = |path: &str| path.replace("OUTSIDE", outside.to_str().unwrap());
        let lower = Layer::new().symlink("a", &place("OUTSIDE")).symlink("b", "../../../../../outside");
        let upper = entries.iter().fold(Layer::new(), |layer, (kind, path, target)| match kind {
            0 => layer.symlink(&place(path), &place(target)),
            1 => layer.hard_link(&place(path), &place(target)),
            2 => layer.folder(&place(path), 0o700),
            _ => layer.file(&place(path), "changed"),
        });
        let changed = || [&outside, &outside.join("victim")].map(|path| path.metadata().map(|m| (m.ctime_nsec(), m.nlink())).ok());
        let before = changed();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        if let Err(error) = runtime.block_on(host.ask(by_owner(&host.layout([lower, upper])))) {
            assert_says(&error.to_string(), "rebuild the image");
        }
        prop_assert_eq!(listing(&outside), ["victim=safe"]);
        prop_assert_eq!(changed(), before);
    }
}
