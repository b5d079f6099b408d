"""`Client.build`."""

import ax
import pytest


def test_a_build_reports_its_lines_and_gives_an_image_or_the_failed_step(rig, client, loop):
    (rig.folder / "busybox").write_bytes((rig.root / ".cache/registry/busybox").read_bytes())
    (rig.folder / "steps").write_text(
        'FROM scratch\nCOPY --chmod=755 busybox /bin/\nRUN ["/bin/busybox", "--install", "/bin"]\n'
        "ARG CODE\nRUN echo said $CODE | tee /said; exit $CODE\n"
    )
    lines = []
    image = client.build(".", tag="made:1", dockerfile="steps", build_args={"CODE": "0"}, on_progress=lines.append)
    assert (image.name, image.digest[:7]) == ("made:1", "sha256:")
    assert lines[0] == "[1/5] FROM scratch" and "  said 0" in lines
    assert client.sandbox(image=image.name).exec("cat /said").stdout == "said 0\n"

    with pytest.raises(ax.BuildFailed, match="steps:5: the step failed") as failed:
        loop(ax.AsyncClient().build(".", tag="made:1", dockerfile="steps", build_args={"CODE": "3"}))
    assert failed.value.line == 5 and "(cached)" in failed.value.log
    assert client.task(failed.value.task).wait().exit_code == 3
    with pytest.raises(ax.Error, match="has no Dockerfile"):
        client.build(".", tag="made")
