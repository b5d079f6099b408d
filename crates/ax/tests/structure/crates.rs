//! Which crates a crate must not depend on.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::repository;

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// The crate's own Cargo.toml does not name them.
    Direct,
    /// No crate of the workspace that it depends on names them either.
    Transitive,
}

const FORBIDDEN: &[(&str, Reach, &[&str])] = &[
    ("ax-core", Reach::Transitive, &["tokio", "tonic", "prost"]),
    ("ax-config", Reach::Transitive, &["ax-proto", "tonic", "prost"]),
    ("ax-proto", Reach::Direct, &["ax-config"]),
    ("ax-build", Reach::Transitive, &["tokio", "ax-sandbox", "ax-store"]),
    ("ax-host", Reach::Transitive, &["ax-engine", "ax-store"]),
    ("ax-engine", Reach::Direct, &["ax-server", "ax-proto", "ax-sandbox", "tonic", "prost", "axum", "hyper"]),
    ("ax-cli", Reach::Transitive, &["ax-server", "ax-engine", "ax-host", "ax-sandbox", "ax-gateway", "ax-store"]),
];

/// For each crate of the workspace, what it depends on outside its tests and its build script.
static DEPENDENCIES: LazyLock<BTreeMap<String, Vec<String>>> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    let output =
        cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(repository()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let name = |package: &Value| package["name"].as_str().unwrap().to_owned();
    let packages = metadata["packages"].as_array().unwrap().iter().map(|package| {
        let all = package["dependencies"].as_array().unwrap().iter();
        (name(package), all.filter(|dependency| dependency["kind"].is_null()).map(name).collect())
    });
    packages.collect()
});

/// Returns a chain of dependencies from `package` to `target`, if there is one.
fn chain(package: &str, reach: Reach, target: &str) -> Option<String> {
    let rest = DEPENDENCIES[package].iter().find_map(|next| match reach {
        _ if next == target => Some(next.clone()),
        Reach::Transitive if DEPENDENCIES.contains_key(next) => chain(next, reach, target),
        _ => None,
    });
    Some(format!("{package} -> {}", rest?))
}

#[test]
fn no_crate_depends_on_one_that_it_must_not_know() {
    for (package, reach, forbidden) in FORBIDDEN {
        let chains: Vec<_> = forbidden.iter().filter_map(|target| chain(package, *reach, target)).collect();
        assert!(chains.is_empty(), "these dependencies are forbidden: {chains:#?}");
    }
}

#[test]
fn a_dependency_of_a_dependency_counts_only_as_transitive() {
    assert_eq!(chain("ax", Reach::Direct, "clap"), None);
    assert_eq!(chain("ax", Reach::Transitive, "clap").unwrap(), "ax -> ax-cli -> clap");
}
