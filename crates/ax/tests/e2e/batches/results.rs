//! `cp` and `logs` with a selector.

use std::fs;

use crate::rig::Rig;

#[test]
fn a_selector_gives_one_result_for_each_task_and_goes_past_one_that_has_none() {
    let rig = Rig::new();
    for (name, label, script) in [
        ("a", "set=x", "echo A > r; printf 'one\\ntw'; printf o"),
        ("b", "set=x", "echo oops >&2"),
        ("c", "set=x", "echo C > r; echo three"),
        ("d", "set=y", "echo D > r; echo other"),
    ] {
        rig.ax(&["run", "--name", name, "-l", label, "--", "sh", "-c", script]);
    }
    let read = |path: &str| fs::read_to_string(rig.work().join(path)).ok();

    let copied = rig.run(&["cp", "-l", "set=x", "r", "out/new"]);
    assert_eq!((copied.code, copied.err.as_str()), (1, "Error: task/b has no file /workspace/r"));
    assert_eq!(fs::read_dir(rig.work().join("out/new")).unwrap().count(), 2);
    assert_eq!([read("out/new/a/r").unwrap(), read("out/new/c/r").unwrap()], ["A\n", "C\n"]);

    let shown = rig.run(&["logs", "-l", "set=x"]);
    assert_eq!((shown.out.as_str(), shown.err.as_str()), ("[a] one\n[a] two\n[c] three", "[b] oops"));
    assert_eq!(rig.json(&["logs", "-f", "-l", "set=y"])["task"], "d");
    rig.write("logs/a.err", "from an earlier attempt");
    rig.ax(&["logs", "-l", "set=x", "--to", "logs"]);
    assert_eq!(
        ["a.out", "b.out", "b.err"].map(|name| read(&format!("logs/{name}")).unwrap()),
        ["one\ntwo", "", "oops\n"]
    );
    assert_eq!(read("logs/a.err"), None);

    assert!(rig.refused(&["cp", "-l", "set=z", "r", "out"]).contains("no task matches"));
    for wrong in [&["logs"][..], &["logs", "a", "-l", "set=x"], &["logs", "a", "--to", "logs"]] {
        assert_eq!(rig.run(wrong).code, 2, "{wrong:?}");
    }
}
