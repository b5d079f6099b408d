"""E2B's code interpreter SDK, on the template in templates/code-interpreter. scripts/test-builds runs this."""

import base64
import functools
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import e2b
import pytest
from blocking import wait
from e2b_code_interpreter import AsyncSandbox, Sandbox
from servers import ROOT, Server
from test_templates import build_image


@pytest.fixture(scope="module")
def mirror() -> Iterator[str]:
    """Serves .cache, and gives the address at which sandboxes find it."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=ROOT / ".cache")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"host.ax.internal:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def box(server: Server, mirror: str) -> Iterator[Any]:
    # Debian's Python stands in for the public image, with a pip that knows only the mirror.
    (server.folder / "context").mkdir(exist_ok=True)
    (pip,) = (ROOT / ".cache/code-interpreter/wheels").glob("pip-*.whl")
    (server.folder / "context/pip.whl").write_bytes(pip.read_bytes())
    build_image(
        server,
        "python:3.13-slim",
        f"""FROM oci:{ROOT}/.cache/debian/image
        COPY pip.whl /
        ENV PYTHONPATH=/pip.whl PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_INDEX=1 PIP_TRUSTED_HOST=host.ax.internal
        ENV PIP_FIND_LINKS=http://{mirror}/code-interpreter/wheels/""",
    )
    flags = ["-t", "code-interpreter-v1", "--build-arg", "PACKAGES=", "--allow", mirror]
    building = server.spawn("build", *flags, str(ROOT / "templates/code-interpreter"))
    assert building.wait(900) == 0
    with Sandbox.create(envs={"OF_SANDBOX": "own"}, timeout=900, request_timeout=300) as box:
        yield box


def chart(box: Any, code: str) -> Any:
    execution = box.run_code(f"import datetime, matplotlib.pyplot as plt\n{code}\nplt.show()")
    assert execution.error is None, execution.error
    (result,) = execution.results
    assert base64.b64decode(result.png).startswith(b"\x89PNG")
    return result.chart


def test_state_lasts_between_calls_and_output_streams(box: Any) -> None:
    lines: list[Any] = []
    first = box.run_code("import os, sys\nx = 1\nprint('out')\nprint('err', file=sys.stderr)", on_stdout=lines.append)
    assert (first.logs.stdout, first.logs.stderr, first.results, lines[0].line) == (["out\n"], ["err\n"], [], "out\n")
    second = box.run_code("x += 1; x")
    assert (second.text, second.execution_count) == ("2", first.execution_count + 1)
    assert "".join(box.run_code("!id -un; pwd").logs.stdout).split() == ["user", "/home/user"]
    variables = "os.environ['OF_SANDBOX'] + os.environ.get('OF_CALL', '')"
    assert box.run_code(variables, envs={"OF_SANDBOX": "a", "OF_CALL": "'b"}).text == "a'b"
    assert box.run_code(variables).text == "own"
    box.pause()
    assert wait(wait(AsyncSandbox.connect(box.sandbox_id, timeout=900)).run_code("x")).text == "2"


def test_an_error_a_timeout_and_a_crash_leave_the_context_usable(box: Any) -> None:
    error = box.run_code("kept = 5\n1 / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero") and "1 / 0" in error.traceback
    with pytest.raises(e2b.TimeoutException):
        box.run_code("import time; time.sleep(1000)", timeout=1)
    assert box.run_code("kept").text == "5"
    assert box.run_code("import os; os._exit(1)").error.name == "ContextRestarted"
    assert box.run_code("kept").error.name == "NameError"
    with pytest.raises(e2b.SandboxException, match="only Python"):
        box.run_code("1", language="r")


def test_contexts_have_their_own_variables(box: Any) -> None:
    box.run_code("where = 'default'")
    context = box.create_code_context(cwd="/tmp")
    assert box.run_code("import os; where = os.getcwd(); where", context=context).text == "/tmp"
    assert box.run_code("where").text == "default" and context.id in [it.id for it in box.list_code_contexts()]
    box.restart_code_context(context)
    assert box.run_code("where", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)


def test_results_come_in_their_formats(box: Any) -> None:
    (table,) = box.run_code("import pandas\npandas.DataFrame({'a': [1, 2], 'b': [0.5, None]})").results
    assert table.data == {"a": [1, 2], "b": [0.5, None]} and "<table" in table.html and table.is_main_result
    (value,) = box.run_code("{'a': ['b']}").results
    assert (value.json, value.text) == ({"a": ["b"]}, "{'a': ['b']}")
    shown, main = box.run_code("from IPython.display import Markdown\ndisplay(Markdown('# a'))\n{1j}").results
    assert (shown.markdown, shown.is_main_result, main.formats()) == ("# a", False, ["text"])


def test_a_chart_is_a_picture_with_its_data(box: Any) -> None:
    line = chart(box, "plt.plot([1, 2], [3, 4], label='up'); plt.axhline(3); plt.title('T'); plt.xlabel('Time (s)')")
    assert (line.type, line.title, line.x_label, line.x_unit, line.x_scale) == ("line", "T", "Time (s)", "s", "linear")
    assert [(it.label, it.points) for it in line.elements] == [("up", [(1, 3), (2, 4)])]
    dots = chart(box, "plt.scatter([datetime.date(2024, 5, 1)], [10]); plt.yscale('log')")
    assert (dots.type, dots.y_scale, dots.elements[0].points) == ("scatter", "log", [("2024-05-01T00:00:00", 10)])
    for draw in ["bar", "barh"]:
        bars = chart(box, f"plt.{draw}(['a', 'b'], [5, 7], label='g')")
        assert [(it.label, it.group, it.value) for it in bars.elements] == [("a", "g", 5), ("b", "g", 7)]
    pie = chart(box, "plt.pie([1, 3], labels=['a', 'b'])")
    assert [(it.label, it.angle) for it in pie.elements] == [("a", 90), ("b", 270)]
    for style in ["", "patch_artist=True, orientation='horizontal'"]:
        boxes = chart(box, f"plt.boxplot([[0, 1], [1, 2, 3, 4, 50]], tick_labels=['a', 'b'], {style})")
        expected = {"label": "b", "min": 1, "first_quartile": 2, "median": 3, "third_quartile": 4, "max": 4}
        assert vars(boxes.elements[1]) == expected | {"outliers": [50]}
    both = chart(box, "figure, (a, b) = plt.subplots(2); figure.suptitle('S'); a.plot([1]); b.imshow([[1]])")
    assert (both.title, [it.type for it in both.elements]) == ("S", ["line", "unknown"])
