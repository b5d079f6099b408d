//! Which crates a crate must not depend on.

use std::process::Command;

use crate::repository;

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// The crate's own Cargo.toml does not name them.
    Direct,
    /// Nothing that the crate depends on names them either.
    Transitive,
}

const FORBIDDEN: &[(&str, Reach, &[&str])] = &[
    ("ax-core", Reach::Transitive, &["tokio", "tonic", "prost"]),
    ("ax-config", Reach::Transitive, &["ax-proto", "tonic", "prost"]),
    ("ax-proto", Reach::Direct, &["ax-config"]),
    ("ax-cli", Reach::Transitive, &["ax-server", "ax-engine", "ax-host", "ax-sandbox", "ax-gateway", "ax-store"]),
];

/// Returns those of `names` that `package` depends on, outside its tests and its build script.
fn dependencies_among<'a>(package: &str, reach: Reach, names: &[&'a str]) -> Vec<&'a str> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["tree", "--locked", "--offline", "--edges=normal", "--prefix=none", "--package", package]);
    let output =
        cargo.args((reach == Reach::Direct).then_some("--depth=1")).current_dir(repository()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    names.iter().copied().filter(|name| tree.lines().any(|line| line.split(' ').next() == Some(name))).collect()
}

#[test]
fn no_crate_depends_on_one_that_it_must_not_know() {
    for (package, reach, forbidden) in FORBIDDEN {
        let found = dependencies_among(package, *reach, forbidden);
        assert!(
            found.is_empty(),
            "{package} depends on {found:?}; `cargo tree -p {package} -i {}` shows how",
            found[0]
        );
    }
}

#[test]
fn a_dependency_of_a_dependency_counts_only_as_transitive() {
    assert_eq!(dependencies_among("ax", Reach::Direct, &["ax-cli", "clap"]), ["ax-cli"]);
    assert_eq!(dependencies_among("ax", Reach::Transitive, &["ax-cli", "clap"]), ["ax-cli", "clap"]);
}
