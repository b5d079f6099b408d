//! A change arrives once, whatever the folder is called by then and whichever part of it is pulled into.

use super::harmless::script_turns;
use super::{sh, sh_with_ax};
use crate::rig::Rig;

/// A merge cannot tell that it already has one more `x`.
const START: &str = "mkdir -p a/s; cd a; echo top x x x x end | xargs -n1 | tee f > s/f
    ax run --name t --dir . -- sed -i '2i x' f s/f; sed -i s/top/mine/ f s/f";

#[test]
fn a_change_arrives_once_in_a_renamed_folder_a_copy_and_a_subfolder() {
    let part = "(cd s; ax pull t --dir . --workspace /workspace/s)";
    for pulls in [
        "ax pull t; cd ..; mv a b; cd b; touch f s/f; ax pull t".into(),
        "ax pull t; cd ..; mv a b; mkdir a; ax run --dir a -- true; cd b; ax pull --undo; ax pull t".into(),
        "ax pull t; cd ..; cp -a a b; cd b; ax pull t --dir .".into(),
        "ax pull t; cd ..; cp -r a b; cd b; ax pull t --dir .".into(),
        "cp -r . ../backup; ax pull t; cd ..; rm -r a; cp -r backup a; cd a; ax pull t".into(),
        "ax pull t; cd ..; cp -r a b; rm -r a; cp -r b a; cd a; ax pull t".into(),
        "ax diff t | sed s/top/mine/ | git apply; ax pull t".into(),
        "cp -a . ../b; ax pull t; cd ../b; ax pull t --dir .".into(),
        format!("{part}; ax pull t"),
        format!("ax pull t; {part}"),
        format!("ax pull t; {part}; ax pull --undo; ax pull t"),
        format!("{part}; ax pull t; ax pull --undo --dir s; ax pull t"),
        format!("ax pull t f; {part}; ax pull t"),
    ] {
        let files = sh_with_ax(&Rig::new(), &format!("{START}; {{ {pulls}; }} > /dev/null; xargs < f; xargs < s/f"));
        assert_eq!(files, ["mine x x x x x end"; 2].join("\n"), "{pulls}");
    }
}

#[test]
fn a_change_arrives_once_in_a_copy_whose_files_were_all_edited() {
    for copy in ["cp -r", "cp -a"] {
        let pulls = format!("ax pull t; {copy} . ../b; cd ../b; sed -i s/end/last/ f s/f; ax pull t --dir .");
        let files = sh_with_ax(&Rig::new(), &format!("{START}; {{ {pulls}; }} > /dev/null; xargs < f; xargs < s/f"));
        assert_eq!(files, ["mine x x x x x last"; 2].join("\n"), "{copy}");
    }
}

#[test]
fn a_change_that_was_taken_back_in_a_copy_is_a_conflict_and_later_changes_arrive() {
    let mut rig = Rig::new();
    let _seen = script_turns(&mut rig, &["echo 1 | tee kept > removed", "echo 2 > kept; echo 2 > later"]);
    let (turn, pull) = ("ax exec --conversation c --input go --yes", "ax pull conversation/c");
    sh_with_ax(&rig, &format!("mkdir a; cd a; {turn}; {pull}; cp -r . ../b; rm ../b/removed; {turn}"));
    let done = rig.run(&["pull", "conversation/c", "--dir", "b"]);
    assert!(done.code == 1 && done.err.contains("changes to removed, or you took them back"), "{done:?}");
    assert_eq!(sh(&rig.work(), "cd b; grep . * | xargs"), "kept:2 later:2 removed.ax-conflict:1");
    assert_eq!(rig.ax(&["pull", "conversation/c", "--dir", "b"]), "");
}

#[test]
fn pulls_into_a_folder_and_its_subfolder_take_turns() {
    // A pull runs git several times while it works, and this `git` notes which process asked.
    let spy = r#"mkdir ../bin; printf '#!/bin/sh\necho $PPID >> %s/../callers; exec %s "$@"\n' "$PWD" "$(which git)" \
        > ../bin/git; chmod +x ../bin/git; PATH=$PWD/../bin:$PATH"#;
    let pulls = "for n in 1 2 3 4 5 6; do cp -r . ../c$n
        ax pull t --dir ../c$n & ax pull t --dir ../c$n/s --workspace /workspace/s; wait $!; done";
    let turns =
        sh_with_ax(&Rig::new(), &format!("{START}; {spy}; {pulls} > ../out; uniq ../callers | wc -l; wc -l < ../out"));
    assert_eq!(turns, "12\n12");
}

#[test]
fn a_conversation_goes_on_in_a_renamed_folder_and_withholds_the_same() {
    let mut rig = Rig::new();
    let seen = script_turns(&mut rig, &[": > .gitignore", "ls -A | xargs"]);
    let turn = "ax exec --conversation c --input go --yes";
    let start = "mkdir a; cd a; echo .env > .gitignore; echo SECRET > .env";
    sh_with_ax(&rig, &format!("{start}; {turn}; ax pull conversation/c; cd ..; mv a b; cd b; touch new; {turn}"));
    assert_eq!(seen(), ".gitignore new");
}
