//! Owners, setuid bits, hard links, pipes and extended attributes last wherever files do, and never reach the user's folder.

use std::os::unix::fs::MetadataExt;

use rustix::process::geteuid;

use super::{last_seq, look};
use crate::rig::Rig;
use crate::runtimes::on_each_runtime;

const DETAILS: &str = include_str!("details.py");

/// Runs `details.py` on a workspace and on a folder of the root.
pub(crate) fn details(rig: &Rig, run: &[&str], action: &str) -> String {
    rig.ax(&[&["ssh"], run, &["--", "python3", "-c", DETAILS, action, "/workspace", "/made"]].concat())
}

fn sh(rig: &Rig, run: &str, script: &str) -> String {
    rig.ax(&["ssh", run, "--", "sh", "-ec", script])
}

#[test]
fn all_that_root_sets_on_a_file_outlasts_a_fork_a_rewind_an_export_and_a_crash() {
    for (index, rig) in Rig::for_each_user().into_iter().enumerate() {
        let mine = rig.work().metadata().unwrap().uid();
        std::os::unix::fs::chown(rig.write("app/first", "").parent().unwrap(), Some(mine), None).unwrap();
        rig.ax(&["create", "sandbox", "box", "--user", "root", "--dir", "app"]);
        details(&rig, &["box"], "make");
        let (made, seq) = (details(&rig, &["box"], "show"), last_seq(&rig, "box").to_string());
        let mut expected = vec!["/made/tool -rwsr-xr-x 0:0 1", "/workspace/pipe prw-", "2 ('user.origin', '00ff')"];
        if index == 0 && geteuid().is_root() {
            expected.extend(["/workspace drwxrwxr-x 7:8", "/made/db drwxr-s--- 70:71", "posix_acl", "capability"]);
        }
        expected.iter().for_each(|text| assert!(made.contains(text), "{text} in {made}"));

        rig.ax(&["fork", "box", "--name", "fork"]);
        rig.write("box.ndjson", rig.ax(&["export", "box", "--files"]));
        sh(&rig, "box", "rm -r /made /workspace/*; chown 0:0 /workspace");
        rig.ax(&["rewind", "box", "--to", &seq]);
        for run in [&["fork"][..], &["box"], &["box", "--at", &seq]] {
            assert_eq!(details(&rig, run, "show"), made, "{run:?}");
        }
        rig.crash();
        assert_eq!(sh(&rig, "fork", "echo new >same; echo newer >/made/db/data; cat db/data /made/same"), "new\nnewer");

        rig.ax(&["cp", "box:/made", "copy"]);
        rig.ax(&["pull", "box", "--dir", "app"]);
        for path in ["copy/tool", "copy/server", "copy/db", "app/tool", "app/server", "app/db"] {
            let (found, path) = (rig.work().join(path).metadata().unwrap(), rig.work().join(path));
            assert_eq!((found.mode() & 0o6000, found.uid()), (0, mine), "{path:?}");
            assert!(rustix::fs::getxattr(&path, "security.capability", &mut [0_u8; 64][..]).is_err(), "{path:?}");
        }

        // An import into an emptied store has nothing but the export to go by.
        rig.ax(&["delete", "sandboxes", "--all"]);
        rig.ax(&["gc"]);
        rig.ax(&["import", "box.ndjson", "--name", "imported"]);
        assert_eq!(details(&rig, &["sandbox/imported", "--at", &seq], "show"), made);
    }
}

#[test]
fn a_file_with_ten_names_takes_its_room_once_after_a_resume() {
    let rig = Rig::new();
    let script = "test -e 0 && exec stat -c %h 0
        head -c 20M /dev/urandom >0; for n in $(seq 10); do ln 0 $n; done; echo linked; exec sleep 1000";
    rig.ax(&["run", "-d", "--name", "t", "--disk", "50Mi", "--", "sh", "-c", script]);
    rig.until_printed("t", "linked");
    rig.ax(&["suspend", "t"]);
    rig.ax(&["resume", "t"]);
    rig.ax(&["wait", "t"]);
    assert_eq!(rig.ax(&["logs", "t"]), "linked\n11");
}

on_each_runtime!(a_large_volumes_snapshots_have_the_writes_that_no_notification_names, |runtime| {
    const MAPPER: &str = "import mmap, os
with open('many/2', 'r+b') as file: memory = mmap.mmap(file.fileno(), 1)
os.rename('many/2', 'mapped')
os.mkfifo('/dev/shm/orders'); os.mkfifo('/dev/shm/done')
while os.fork(): os._exit(0)
while True:
    memory[:] = open('/dev/shm/orders', 'rb').read(1); open('/dev/shm/done', 'w').close()";
    let through_mapping = |byte| format!("echo {byte} >/dev/shm/orders; cat /dev/shm/done; sleep 0.05");
    let steps = [
        ("mkdir many; for n in $(seq 120); do printf 0 >many/$n; done; sleep 0.05".into(), "many/1", "0"),
        ("printf 1 >many/1".into(), "many/1", "1"),
        ("mkdir d; ln many/3 d/link; printf 2 >d/link; rm -r d".into(), "many/3", "2"),
        // The overlay goes on using the file's first name, which is gone.
        ("mkdir d; printf 3 >d/first; ln d/first second; rm -r d; sleep 0.05".into(), "second", "3"),
        ("printf 4 >second".into(), "second", "4"),
        ("python3 -c \"$MAPPER\" >/dev/null 2>&1 </dev/null; sleep 0.05".into(), "mapped", "0"),
        (through_mapping(5), "mapped", "5"),
        (through_mapping(6), "mapped", "6"),
    ];
    let rig = Rig::new();
    rig.write("app/large", vec![b'x'; 100_000]);
    // With files to start from, the workspace is an overlay.
    for (name, flags) in [("plain", &[][..]), ("overlay", &["--dir", "app"])] {
        rig.ax(
            &[&["create", "sandbox", name, "--runtime", runtime, "--env", &format!("MAPPER={MAPPER}")], flags].concat()
        );
        for (script, file, expected) in &steps {
            sh(&rig, name, script);
            rig.ax(&["cp", &format!("{name}:{file}"), "copy", "--at", &last_seq(&rig, name).to_string()]);
            assert_eq!(std::fs::read_to_string(rig.work().join("copy")).unwrap(), *expected, "{name}: {script}");
        }
        assert_eq!(look(&rig, name, &last_seq(&rig, name), "cat many/1 many/3 second mapped"), "1246");
    }
});
