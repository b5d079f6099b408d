"""The SDKs' git calls, which are commands."""

from typing import Any


def test_a_repository_is_made_changed_pushed_and_pulled(box: Any) -> None:
    git, work, copy = box.git, "/home/user/work", "/home/user/copy"
    git.configure_user("Ann", "ann@example.test")
    git.init("/tmp/origin.git", bare=True, initial_branch="main")
    git.init(work, initial_branch="main")
    git.remote_add(work, "origin", "/tmp/origin.git")
    git.set_config("pull.ff", "only")
    assert (git.remote_get(work, "origin"), git.get_config("pull.ff")) == ("/tmp/origin.git", "only")
    box.files.write(f"{work}/f", "one")
    git.add(work)
    git.commit(work, "first")
    git.push(work, remote="origin", branch="main")
    git.clone("/tmp/origin.git", copy)

    git.create_branch(work, "side")
    assert (git.branches(work).current_branch, sorted(git.branches(work).branches)) == ("side", ["main", "side"])
    git.checkout_branch(work, "main")
    git.delete_branch(work, "side")
    box.files.write(f"{work}/f", "dropped")
    git.add(work)
    git.reset(work, paths=["f"])
    assert not git.status(work).is_clean
    git.restore(work, ["f"])
    assert git.status(work).is_clean

    git.commit(work, "second", allow_empty=True)
    git.push(work)
    git.pull(copy)
    assert box.commands.run("git log --format=%s-%an", cwd=copy).stdout == "second-Ann\nfirst-Ann\n"
    git.dangerously_authenticate("ann", "password", host="git.example.test")
    assert "git.example.test" in box.files.read(".git-credentials")
