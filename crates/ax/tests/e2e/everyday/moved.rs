//! A change arrives once, whatever the folder is called by then and whichever part of it is pulled into.

use super::harmless::script_turns;
use super::sh_with_ax;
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
fn a_conversation_goes_on_in_a_renamed_folder_and_withholds_the_same() {
    let mut rig = Rig::new();
    let seen = script_turns(&mut rig, &[": > .gitignore", "ls -A | xargs"]);
    let turn = "ax exec --conversation c --input go --yes";
    let start = "mkdir a; cd a; echo .env > .gitignore; echo SECRET > .env";
    sh_with_ax(&rig, &format!("{start}; {turn}; ax pull conversation/c; cd ..; mv a b; cd b; touch new; {turn}"));
    assert_eq!(seen(), ".gitignore new");
}
