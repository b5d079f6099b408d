//! Tests of what holds for any layers.

use std::os::unix::fs::MetadataExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::layers::repacked;
use super::*;
use crate::budget::Limits;
use crate::tree::{Changes, FileId, Folder, Leaf, Node};

fn paths() -> impl Strategy<Value = String> {
    let starts = prop::sample::select(vec!["", "", "/", "OUTSIDE/", "../../../../outside/"]);
    let names = prop::sample::select(vec!["a", "a", "b", "b", "victim", "..", ".wh.victim", ".wh..wh..opq"]);
    (starts, prop::collection::vec(names, 0..3)).prop_map(|(start, names)| format!("{start}{}", names.join("/")))
}

fn short_paths() -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(vec!["a", "b"]), 1..4).prop_map(|names| names.join("/"))
}

fn changes(index: usize, layer: &Layer) -> Changes {
    crate::entries::read(&layer.tar()[..], index, None, &Limits::NONE.budget()).unwrap()
}

fn extract(mut tree: Folder, index: usize, layer: &Layer) -> Option<Folder> {
    tree.apply(&changes(index, layer), &Limits::NONE.budget()).ok().map(|()| tree)
}

/// Lists each entry as `folder/mode`, `link->target` or `file=size`.
fn describe(folder: &Folder, above: &str, layers: &[Layer]) -> Vec<String> {
    let size = |id: FileId| {
        let tar = layers[id.layer].tar();
        let mut archive = tar::Archive::new(&tar[..]);
        let mut entries = archive.entries().unwrap().map(Result::unwrap);
        let is_numbered = |entry: &tar::Entry<_>| !entry.path().unwrap().to_str().unwrap().contains(".wh.");
        entries.by_ref().filter(is_numbered).nth(usize::try_from(id.number).unwrap() - 1).unwrap().size()
    };
    let lines = folder.children.iter().map(|(name, node)| (format!("{above}{}", name.display()), node));
    lines
        .flat_map(|(path, node)| match node {
            Node::Folder(inner) => {
                [vec![format!("{path}/{:o}", inner.attributes.mode)], describe(inner, &format!("{path}/"), layers)]
                    .concat()
            }
            Node::Leaf(Leaf::Symlink(_, target)) => vec![format!("{path}->{}", target.display())],
            Node::Leaf(leaf) => vec![format!("{path}={}", size(leaf.id().unwrap()))],
        })
        .collect()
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
        prop_assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
        prop_assert_eq!(fs::read(outside.join("victim")).unwrap(), b"safe");
        prop_assert_eq!(changed(), before);
    }

    #[test]
    fn an_overlay_shows_what_extracting_the_layers_in_turn_would(
        wanted in prop::collection::vec(prop::collection::vec((0..8, short_paths(), short_paths()), 1..7), 2..5),
    ) {
        let (mut layers, mut tree) = (Vec::new(), Folder::default());
        for (index, entries) in wanted.iter().enumerate() {
            let mut layer = Layer::new();
            for (number, (kind, path, target)) in entries.iter().enumerate() {
                let (folder, name) = path.rsplit_once('/').unwrap_or((".", path));
                let longer = match kind {
                    0 => layer.clone().symlink(path, target),
                    1 => layer.clone().hard_link(path, target),
                    2 | 3 => layer.clone().folder(path, 0o700 + u32::try_from(index * 8 + number).unwrap()),
                    4 => layer.clone().file(&format!("{folder}/.wh.{name}"), ""),
                    5 => layer.clone().file(&format!("{folder}/.wh..wh..opq"), ""),
                    _ => layer.clone().file(path, vec![b'x'; index * 8 + number]),
                };
                // Most random entries would make the whole image impossible.
                layer = if extract(tree.clone(), index, &longer).is_some() { longer } else { layer };
            }
            tree = extract(tree, index, &layer).unwrap();
            layers.push(layer);
        }
        let host = Host::new();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let image = runtime.block_on(host.pull(&host.layout(layers.clone())));
        let mut expected = describe(&tree, "", &layers);
        expected.sort();
        let each = r"-type d -printf '%P/%m\n' -o -type l -printf '%P->%l\n' -o -printf '%P=%s\n'";
        prop_assert_eq!(look(&image, &format!("find . -mindepth 1 '(' {each} ')'")), expected);
        for (dir, layer) in image.unpacked.iter().zip(layers) {
            prop_assert!(repacked(dir) == layer.tar());
        }
    }
}
