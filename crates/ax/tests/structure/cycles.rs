//! No top-level modules of a crate import each other, directly or by way of others.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use crate::imports::{self, Graph};
use crate::repository;

/// Returns the modules of a shortest cycle through `start`, in order.
fn shortest_cycle<'a>(graph: &'a Graph, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut paths, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(path) = paths.pop_front() {
        let edges = &graph[*path.last()?];
        if edges.contains_key(start) {
            return Some(path);
        }
        paths.extend(edges.keys().filter(|next| seen.insert(*next)).map(|next| [&path[..], &[next.as_str()]].concat()));
    }
    None
}

/// Describes the cycles in the crate whose root file is `root`, with a line for each import.
fn cycles(root: &Path) -> Vec<String> {
    let graph = imports::graph(root);
    let mut seen = BTreeSet::new();
    let cycles = graph.keys().filter_map(|module| shortest_cycle(&graph, module));
    let describe = |cycle: Vec<&str>| {
        let edges = cycle.iter().zip(cycle.iter().cycle().skip(1));
        edges.map(|(from, to)| format!("  {from} -> {to} at {}\n", graph[*from][*to])).collect()
    };
    cycles.filter(|cycle| seen.insert(BTreeSet::from_iter(cycle.clone()))).map(describe).collect()
}

#[test]
fn no_crate_has_a_cycle_between_its_top_level_modules() {
    let crates = fs::read_dir(repository().join("crates")).unwrap().map(|entry| entry.unwrap().path());
    let packages = crates.chain(["bench/load", "examples/rust-agent"].map(|path| repository().join(path)));
    let mut report = String::new();
    for package in packages.collect::<BTreeSet<_>>() {
        let roots = ["src/lib.rs", "src/main.rs"].map(|root| package.join(root));
        assert!(roots.iter().any(|root| root.exists()), "{} has no src/lib.rs or src/main.rs", package.display());
        for cycle in roots.iter().filter(|root| root.exists()).flat_map(|root| cycles(root)) {
            report += &format!("\n{}/src has a cycle:\n{cycle}", package.strip_prefix(repository()).unwrap().display());
        }
    }
    assert!(report.is_empty(), "{report}");
}

/// Returns the cycles of a crate in which `a` imports `b`. `b` has the source `b`, and `b::inner` has `inner`.
fn cycles_with(root: &str, b: &str, inner: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("b")).unwrap();
    let (root, b) = (format!("mod a; mod b; mod c {{}} {root}"), format!("mod inner;\n{b}"));
    for (file, text) in [("lib.rs", &*root), ("a.rs", "use crate::b::B;"), ("b/mod.rs", &b), ("b/inner.rs", inner)] {
        fs::write(folder.path().join(file), text).unwrap();
    }
    cycles(&folder.path().join("lib.rs")).concat()
}

#[test]
fn a_cycle_is_found_however_its_import_is_written() {
    let cycle = |place: &str| format!("  a -> b at a.rs:1\n  b -> a at {place}\n");
    for b in [
        "use crate::a::A;",
        "use crate::{c::C, a::{self, A}};",
        "use super::a;",
        "fn f() { crate::a::f::<u8>() }",
        "fn f() { println!(\"{}\", crate::a::A) }",
        "mod inline { use super::super::a::*; }",
        "struct S(#[serde(with = \"crate::a\")] u8);",
    ] {
        assert_eq!(cycles_with("", b, ""), cycle("b/mod.rs:2"), "{b}");
    }
    assert_eq!(cycles_with("", "", "use super::super::a::A;"), cycle("b/inner.rs:1"));
    assert_eq!(cycles_with("", "use super::*;", ""), cycle("b/mod.rs:2 (through crate::*)"));
    for root in [
        "pub use a::X;",
        "pub use self::a::{Y as X, Z};",
        "pub use a::*;",
        "struct X(Y); type Y = a::A;",
        "struct X; impl X { fn f() { crate::a::f() } }",
    ] {
        assert_eq!(cycles_with(root, "use crate::X;", ""), cycle("b/mod.rs:2 (through crate::X)"), "{root}");
    }
}

#[test]
fn a_cycle_of_three_modules_is_reported_once() {
    let cycle = "  a -> b at a.rs:1\n  b -> d at b/mod.rs:2\n  d -> a at lib.rs:1\n";
    assert_eq!(cycles_with("mod d { use crate::a; }", "use crate::d;", ""), cycle);
}

#[test]
fn tests_comments_and_other_modules_of_the_same_name_make_no_cycle() {
    assert_eq!(cycles_with("", "#[cfg(test)] mod tests { use crate::a::A; }", ""), "");
    assert_eq!(cycles_with("", "/// See [`crate::a`].\nuse other::a::A;", "use super::a;"), "");
    assert_eq!(cycles_with("pub use a::A; pub use c::C; struct X { a: u8 }", "use crate::{C, X};", ""), "");
}
