//! One short round of the fault campaign, which `scripts/faults` runs at length.

use std::process::{Command, Output};

use crate::rig::repository;

fn campaign(flags: &[&str]) -> (bool, String) {
    let mut command = Command::new(repository("scripts/faults"));
    let Output { status, stdout, stderr } = command.arg(env!("CARGO_BIN_EXE_ax")).args(flags).output().unwrap();
    (status.success(), String::from_utf8_lossy(&[stdout, stderr].concat()).into())
}

#[test]
fn the_guarantees_hold_under_every_kind_of_fault() {
    let (is_clean, said) = campaign(&["--kills", "1", "--each", "2"]);
    assert!(is_clean && said.contains("power_cut: 1"), "{said}");
}

#[test]
fn the_checker_finds_what_a_server_loses_that_does_not_sync() {
    let (is_clean, said) = campaign(&["--without-syncs"]);
    assert!(!is_clean && said.contains("guarantee 1 is broken"), "{said}");
}

#[test]
#[ignore = "takes half a minute; scripts/test-cluster runs it"]
fn a_cluster_keeps_the_guarantees_under_faults_that_overlap() {
    let (is_clean, said) = campaign(&["--cluster", "--faults", "15", "--rate", "5"]);
    assert!(is_clean && said.contains("acknowledged commands") && said.contains("scores"), "{said}");
}

#[test]
#[ignore = "scripts/test-cluster runs it"]
fn the_checker_finds_what_a_cluster_loses_whose_database_goes_back() {
    let (is_clean, said) = campaign(&["--cluster", "--lose-commits"]);
    assert!(!is_clean && said.contains("guarantee 1 is broken"), "{said}");
}
