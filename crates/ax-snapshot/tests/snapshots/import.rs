//! What an import of a user's folder keeps.

use std::path::{Path, PathBuf};
use std::process::Command;

use ax_snapshot::{Error, Import};
use rustix::fs::{CWD, FileType, Mode};

use crate::fixture::{Fixture, chmod, tree, unprivileged, write};

fn folder_with(fixture: &Fixture, files: &[(&str, &str)]) -> PathBuf {
    let dir = fixture.fresh();
    files.iter().for_each(|(path, text)| write(&dir, path, text));
    dir
}

/// The imported files whose paths do not start with a dot.
fn kept(fixture: &Fixture, dir: &Path) -> Vec<String> {
    let copy = fixture.materialize(fixture.upload(dir)).unwrap();
    let files = tree(&copy).into_keys().filter(|path| copy.join(path).is_file());
    files.map(|path| path.to_str().unwrap().to_owned()).filter(|path| !path.starts_with('.')).collect()
}

fn git(dir: &Path, args: &[&str]) {
    assert!(Command::new("git").args(args).current_dir(dir).output().unwrap().status.success());
}

#[test]
fn axignore_wins_over_gitignore_which_needs_no_repository() {
    let fixture = Fixture::new();
    let dir = folder_with(
        &fixture,
        &[
            (".gitignore", "\u{feff}*.log\r\n/build/\r\n[z-a]\r\n"),
            (".axignore", "!wanted.log\nsecret\n"),
            ("sub/.gitignore", "!sub.log\n!secret\n"),
        ],
    );
    for path in ["a.log", "wanted.log", "build/x", "sub/build/x", "sub/sub.log", "sub/secret"] {
        write(&dir, path, "");
    }
    assert_eq!(kept(&fixture, &dir), ["sub/.gitignore", "sub/build/x", "sub/sub.log", "wanted.log"]);
    write(&dir, ".axignore", "fine\n[z-a]\n");
    assert!(Import::scan(&dir, &[]).err().unwrap().to_string().contains("line 2"));
}

#[test]
fn git_is_kept_unless_axignore_names_it() {
    let fixture = Fixture::new();
    let dir = folder_with(&fixture, &[(".gitignore", "*\n"), (".axignore", "logs\n.*\n"), (".git/logs/HEAD", "x")]);
    assert!(fixture.materialize(fixture.upload(&dir)).unwrap().join(".git/logs/HEAD").exists());
    write(&dir, ".axignore", ".git/\n");
    assert_eq!(fixture.upload(&dir), ax_snapshot::empty());
}

#[test]
fn tracked_files_are_kept_and_a_subfolder_obeys_its_repository() {
    let fixture = Fixture::new();
    let dir = folder_with(&fixture, &[(".gitignore", "dist\n*.key\n")]);
    for path in ["dist/tracked", "dist/built", "dist/old/built", "app/main", "app/private.key"] {
        write(&dir, path, "");
    }
    git(&dir, &["init"]);
    git(&dir, &["add", "-f", "dist/tracked"]);
    git(&dir, &["config", "core.fsmonitor", "touch monitor-ran; false"]);
    assert_eq!(kept(&fixture, &dir), ["app/main", "dist/tracked"]);
    assert_eq!(kept(&fixture, &dir.join("app")), ["main"]);
    assert_eq!(kept(&fixture, &dir.join("dist")), ["built", "old/built", "tracked"]);
    assert!(!dir.join("monitor-ran").exists());
}

#[test]
fn excluded_folders_and_pipes_are_left_out() {
    let fixture = Fixture::new();
    let dir = folder_with(&fixture, &[("state/log", "private"), ("f", "text")]);
    rustix::fs::mknodat(CWD, dir.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    std::os::unix::fs::symlink(dir.join("state"), fixture.path("alias")).unwrap();
    let exclude = [fixture.path("alias"), fixture.path("absent")];
    let import = Import::scan(&dir, &exclude).unwrap();
    assert_eq!((import.files(), import.bytes(), import.skipped()), (1, 4, &["pipe".into()][..]));
    assert!(matches!(Import::scan(&dir.join("state"), &exclude), Err(Error::Invalid(_))));
}

#[test]
fn a_file_that_changed_since_the_scan_is_reported() {
    let fixture = Fixture::new();
    let dir = folder_with(&fixture, &[("f", "before")]);
    let import = Import::scan(&dir, &[]).unwrap();
    for text in ["after!", "cut"] {
        write(&dir, "f", text);
        assert!(matches!(import.read(import.objects()[0]), Err(Error::Changed(path)) if path.ends_with("f")));
    }
}

#[test]
fn an_unreadable_file_is_named_unless_it_is_ignored() {
    unprivileged(|| {
        let fixture = Fixture::new();
        let dir = folder_with(&fixture, &[("sub/locked", "x")]);
        chmod(&dir.join("sub/locked"), 0);
        assert!(matches!(Import::scan(&dir, &[]), Err(Error::Io { path, .. }) if path.ends_with("sub/locked")));
        write(&dir, ".axignore", "locked");
        assert_eq!(Import::scan(&dir, &[]).unwrap().files(), 1);
    });
}
