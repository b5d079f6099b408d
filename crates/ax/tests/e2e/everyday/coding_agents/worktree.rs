//! A day's work on a real package, from a git worktree to a pull, with a crash on the way.

use ax_scripted::{Answer, Hold};
use serde_json::json;

use super::{Agent, crash_and_finish, installed};
use crate::everyday::sh;
use crate::rig::Rig;

const RECIPES: &str = "more_itertools/recipes.py";
const OLD: &str = "return sum(map(pred, iterable))";
const NEW: &str = "return sum(1 for item in iterable if pred(item))";
const TEST: &str = "import unittest\n\nfrom more_itertools import quantify\n\n\nclass Counts(unittest.TestCase):
    def test_any_true_value_counts_once(self):\n        self.assertEqual(quantify(['ab', '', 'c'], len), 2)\n";
const RUN_TESTS: &str = "python3 -m unittest tests.test_quantify tests.test_recipes.QuantifyTests";
/// The user edits the top of the agent's file and commits that, edits another file, and adds one.
const USERS_EDITS: &str = "sed -i '1i # The user was here.' more_itertools/recipes.py; git commit -qam 'Add a note'
    echo 'Not committed.' >> README.rst; echo 'Not tracked.' > notes.txt";

fn agents_step(step: usize) -> Option<Answer> {
    let path = format!("/workspace/{RECIPES}");
    Some(match step {
        0 => Agent::Claude.shell("git status --short --branch; git log --oneline"),
        1 => Answer::call("Write", json!({"file_path": "/workspace/tests/test_quantify.py", "content": TEST})),
        2 => Agent::Claude.shell(RUN_TESTS),
        3 => Answer::call("Read", json!({"file_path": path, "offset": 245, "limit": 15})),
        4 => Answer::call("Edit", json!({"file_path": path, "old_string": OLD, "new_string": NEW})),
        5 => Agent::Claude
            .shell(&format!("{RUN_TESTS} && git rm -q tox.ini && git add -A && git commit -m 'Count once'")),
        6 => Agent::Claude.shell("echo 'Left for review.' >> docs/versions.rst; sleep 1"),
        _ => return None,
    })
}

#[test]
#[ignore = "run scripts/test-coding-agents"]
fn a_pull_brings_exactly_the_agents_work_after_a_crash_and_the_users_own_edits() {
    let (mut rig, hold) = (Rig::new(), Hold::new());
    let checkout = format!(
        "mkdir main; cd main; tar -xzf {}/*.tar.gz --strip-components=1 --no-same-owner; git init -qb main; git add -A
        git commit -qm 'Import the release'; git worktree add -qb feature ../work; git clone -qb feature . ../expected",
        installed("project")
    );
    sh(rig.folder.path(), &checkout);
    let model = Agent::Claude.install(&mut rig, &hold, |step, _| agents_step(step));
    Agent::Claude.start_replayable(&rig);
    crash_and_finish(&rig, &model, &hold, || drop(sh(&rig.work(), USERS_EDITS)));
    let results = model.requests().pop().unwrap().tool_results;
    assert!(results[0].text.contains("## feature") && results[0].text.contains("Import the release"), "{results:?}");
    assert!(results[2].text.contains("FAILED") && results[5].text.contains("OK"), "{results:?}");
    rig.ax(&["pull", "a"]);

    // The same work, done by hand in a clone.
    rig.write("../expected/tests/test_quantify.py", TEST);
    let by_hand = format!(
        "sed -i 's/{OLD}/{NEW}/' {RECIPES}; rm tox.ini; git add -A; git commit -qm 'Count once'; git rev-parse HEAD^{{tree}}
        {USERS_EDITS}; echo 'Left for review.' >> docs/versions.rst"
    );
    let tree = sh(&rig.folder.path().join("expected"), &by_hand);
    let check = "diff -r -x .git . ../expected; git fsck --no-dangling; git -C ../main status --short
        git log --format=%s feature; git log --format='%an: %s' ax/a; git rev-parse 'ax/a^{tree}'";
    let expected = format!("Add a note\nImport the release\nDeveloper: Count once\nn: Import the release\n{tree}");
    assert_eq!(sh(&rig.work(), check), expected);
    rig.ax(&["pull", "a"]);
    assert_eq!(sh(&rig.work(), check), expected);
}
