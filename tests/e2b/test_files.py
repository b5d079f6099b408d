"""Files, watches and signed URLs."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import e2b
import httpx
import pytest
from servers import IS_OLD_SDK, Server, until


def test_what_is_written_in_any_form_is_read_back(box: Any, is_async: bool) -> None:
    data = os.urandom(1 << 20)
    written = box.files.write("new/folder/é 1.txt", "text é")
    assert (written.name, written.type, written.path) == ("é 1.txt", e2b.FileType.FILE, "/home/user/new/folder/é 1.txt")
    assert box.files.read("~/new/folder/é 1.txt") == "text é"
    box.files.write("stream", io.BytesIO(data))
    box.files.write("packed", data, gzip=True)
    assert box.files.read("stream", format="bytes") == box.files.read("packed", format="bytes", gzip=True) == data
    if not is_async:
        assert b"".join(box.files.read("stream", format="stream")) == data
    names = ["/tmp/a/one", 'two "quoted"; x=y', "back\\slash", "stream"]
    assert len(box.files.write_files([{"path": name, "data": name[:-6]} for name in names])) == 4
    assert [box.files.read(name) for name in names] == [name[:-6] for name in names]
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("missing")
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.read("new")


def test_a_file_call_may_do_what_root_may_and_what_it_makes_is_its_users(box: Any) -> None:
    box.files.write("/srv/app/config", "a")
    assert box.files.make_dir("/data/in") and not box.files.make_dir("/data/in")
    box.files.write("secret", "root's", user="root")
    owners = box.commands.run(
        "chmod 600 secret; stat -c %U /srv/app /srv/app/config /data /data/in secret /", user="root"
    )
    assert owners.stdout.split() == ["user", "user", "user", "user", "root", "root"]
    assert box.files.read("/root/secret") == "root's"
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        box.files.read("secret", user="nobody-here")


def test_entries_are_described_listed_moved_and_removed(box: Any) -> None:
    box.commands.run(
        "mkdir -p top/a/b && printf 12345 > top/a/f && chmod 640 top/a/f && ln -s a top/link && touch top/z"
    )
    info = box.files.get_info("top/a/f")
    assert (info.name, info.path, info.type, info.size) == ("f", "/home/user/top/a/f", e2b.FileType.FILE, 5)
    assert (info.mode, info.permissions, info.owner, info.group) == (0o640, "-rw-r-----", "user", "user")
    assert info.modified_time.year >= 2026
    link = box.files.get_info("top/link")
    assert (link.symlink_target, link.type.value) == ("/home/user/top/a", "dir" if IS_OLD_SDK else "symlink")
    assert [entry.name for entry in box.files.list("top")] == ["a", "link", "z"]
    assert [entry.name for entry in box.files.list("top", depth=2)] == ["a", "b", "f", "link", "z"]
    assert box.files.rename("top/a/f", "else/where").path == "/home/user/else/where"
    assert (box.files.exists("else/where"), box.files.exists("top/a/f"), box.files.exists("top/z/below")) == (
        True,
        False,
        False,
    )
    box.files.remove("top")
    box.files.remove("top")
    for call in [box.files.list, box.files.get_info, lambda path: box.files.rename(path, "other")]:
        with pytest.raises(e2b.FileNotFoundException):
            call("top")
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.make_dir("else/where")


def test_a_watch_sees_each_calls_changes_even_those_that_the_next_undoes(box: Any, is_async: bool) -> None:
    box.files.make_dir("watched/below")
    seen = {False: list[Any](), True: list[Any]()}
    follow = {recursive: {"on_event": events.append} if is_async else {} for recursive, events in seen.items()}
    watches = {
        recursive: box.files.watch_dir("watched", recursive=recursive, **follow[recursive]) for recursive in seen
    }
    box.files.write("watched/below/deep", "")
    box.files.write("watched/f", "a")
    box.commands.run("chmod +x watched/f")
    box.files.remove("watched/f")
    for recursive, watch in watches.items():
        events = seen[recursive] if is_async else watch.get_new_events()
        until(lambda events=events: "remove" in [event.type.value for event in events])
        changes = list(dict.fromkeys((event.name, event.type.value) for event in events))
        assert changes == [("below/deep", "create")] * recursive + [
            ("f", "create"),
            ("f", "write"),
            ("f", "chmod"),
            ("f", "remove"),
        ]
        watch.stop()
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir("missing", **follow[False])


if not IS_OLD_SDK:

    def test_a_watch_can_describe_each_entry_and_a_files_metadata_is_refused(server: Server) -> None:
        with e2b.Sandbox.create() as box:
            watch = box.files.watch_dir("~", include_entry=True)
            box.files.write("f", "abc")
            assert watch.get_new_events()[-1].entry.size == 3
            with pytest.raises(e2b.InvalidArgumentException, match="metadata"):
                box.files.write("f", "abc", metadata={"a": "b"})


def test_a_signed_url_opens_one_path_of_one_sandbox_for_one_method_and_for_a_time(server: Server) -> None:
    with e2b.Sandbox.create() as other, e2b.Sandbox.create() as box:
        other.files.write("page.html", "other")
        assert (
            httpx.post(box.upload_url("page.html", use_signature_expiration=60), files={"file": b"<p>"}).status_code
            == 200
        )
        url = box.download_url("page.html")
        answer = httpx.get(url)
        assert (answer.text, answer.headers["content-type"]) == ("<p>", "application/octet-stream")
        assert httpx.get(other.download_url("page.html")).text == "other"
        refused = [
            httpx.get(url.replace("page.html", "other.html")),
            httpx.get(url + "&username=root"),
            httpx.post(url, content=b"changed"),
            httpx.get(box.download_url("page.html", use_signature_expiration=-5)),
            httpx.get(url.split("&signature")[0]),
        ]
        assert [(answer.status_code, answer.json()["code"]) for answer in refused] == [(401, 401)] * 5
    assert httpx.get(url).status_code == 401


def test_a_signed_url_finds_a_paused_sandbox_among_many_wrong_ones(server: Server) -> None:
    with e2b.Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        box.files.write("page.html", "kept")
        url = box.download_url("page.html")
        box.pause()
        with ThreadPoolExecutor(9) as pool:
            answers = list(pool.map(httpx.get, [url.replace("page.html", "other.html")] * 8 + [url]))
        assert [answer.status_code for answer in answers] == [401] * 8 + [200]
