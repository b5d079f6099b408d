//! `ax backup` of a server that is at work, and `ax restore`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use super::{OVERWRITE, last_seq, step, step_at};
use crate::rig::Rig;

fn is_private(path: &Path) -> bool {
    let below = path.read_dir().into_iter().flatten().all(|entry| is_private(&entry.unwrap().path()));
    below && path.metadata().unwrap().permissions().mode() & 0o077 == 0
}

#[test]
fn a_backup_taken_beside_writes_and_collections_restores_whole_with_its_keys() {
    let rig = Rig::on_sqlite();
    let secret = rig.write("s.yaml", "kind: Secret\nmetadata: {name: s}\nstringData: {key: value}");
    rig.ax(&["apply", "-f", secret.to_str().unwrap()]);
    rig.ax(&["run", "--name", "archived", "--", "sh", "-c", &format!("{OVERWRITE}; echo archived > step")]);
    rig.ax(&["gc", "--older-than", "0s"]);
    rig.ax(&["create", "sandbox", "s"]);
    step(&rig, "s", &format!("{OVERWRITE}; echo 0 > step"));

    let (is_done, backups) = (AtomicBool::new(false), ["first", "second", "third"].map(|name| rig.work().join(name)));
    let acknowledged = thread::scope(|scope| {
        scope.spawn(|| {
            for number in (1..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                step(&rig, "s", &format!("{OVERWRITE}; echo {number} > step"));
            }
        });
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                rig.run(&["gc", "--keep-history", "1"]);
            }
        });
        let taken = backups.each_ref().map(|backup| {
            (rig.run(&["ssh", "s", "--", "cat", "step"]).out, rig.run(&["backup", backup.to_str().unwrap()]))
        });
        is_done.store(true, Ordering::Relaxed);
        taken
    });
    assert!(rig.refused(&["backup", "first"]).contains("replaces nothing"));
    assert!(rig.refused(&["restore", "first"]).contains("a server is using"));
    rig.ax(&["daemon", "stop"]);
    assert!(rig.refused(&["restore", "first"]).contains("log.sqlite exists, and a restore replaces nothing"));

    for (index, (backup, (before, taken))) in backups.iter().zip(acknowledged).enumerate() {
        assert!(taken.code == 0 && is_private(backup), "{}", taken.err);
        let mut restored = Rig::on_sqlite();
        let folder = if index == 0 {
            restored.configure("eventlog: {sqlite: {filename: own.db}}");
            restored.folder.path().join("own.db.ax")
        } else {
            restored.home()
        };
        restored.ax(&["restore", backup.to_str().unwrap()]);
        // A snapshot may be from the middle of a command, but then the command's own end is not in the log.
        let number = restored.ax(&["ssh", "s", "--", "sh", "-c", "cat data > /dev/null && cat step"]);
        assert!(number.parse::<u64>().unwrap_or(u64::MAX) >= before.parse().unwrap_or(0), "{number} after {before}");
        restored.ax(&["export", "s", "--files"]);
        assert_eq!(fs::read(folder.join("secrets.key")).unwrap(), fs::read(rig.home().join("secrets.key")).unwrap());
        let mut archives = folder.join("archive/default").read_dir().unwrap().map(|entry| entry.unwrap().path());
        restored.ax(&["import", archives.find(|path| path.is_file()).unwrap().to_str().unwrap()]);
        assert_eq!(step_at(&restored, "archived", &last_seq(&restored, "archived")), "archived");
    }

    let other = Rig::on_sqlite();
    fs::write(backups[0].join("secrets.key"), "another").unwrap();
    assert!(other.refused(&["restore", backups[0].to_str().unwrap()]).contains("secrets.key has changed"));
    assert!(other.refused(&["restore", "."]).contains("is not a folder that `ax backup` wrote"));
    other.ax(&["restore", backups[1].to_str().unwrap()]);
}

#[test]
fn a_backup_or_a_stop_without_config_says_that_other_servers_exist() {
    let rig = Rig::new();
    assert!(!rig.run(&["daemon", "stop"]).err.contains("--config"));
    rig.write("other.yaml", "{}");
    rig.ax(&["--config", "other.yaml", "get", "all"]);
    for command in [["daemon", "stop"], ["backup", "copy"]] {
        let done = rig.run(&command);
        assert!(done.code == 0 && done.err.contains("name it with --config"), "{done:?}");
    }
    rig.ax(&["--config", "other.yaml", "daemon", "stop"]);
}
