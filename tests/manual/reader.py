"""A reader of the manual, with an empty home folder, who types a page's commands into one shell."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from pages import BINARY, ROOT, Block, blocks

SEPARATOR = "\x1e"
PATIENCE = 240


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def shell_code(block: Block) -> str:
    if block.language == "sh":
        return block.text
    if block.language == "text":
        return ""
    named = re.match(r"# (\S+)\n", block.text)
    assert named, f"{block.place}: the first line must name the file"
    return f"printf %s {shlex.quote(block.text)} > {named[1]}\n"


def shows(printed: str, expected: str) -> bool:
    """Whether each expected line is a line that was printed, in order, however wide its spaces are."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    patterns = (".*".join(map(re.escape, " ".join(line.split()).split("…"))) for line in expected.splitlines())
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns if pattern)


class Reader:
    def __init__(self, home: Path, model_url: str) -> None:
        self.home = home
        self.folder = home / "project"
        self.bin = home / "bin"
        self.folder.mkdir()
        self.bin.mkdir()
        (self.bin / "ax").symlink_to(BINARY)
        (home / ".gitconfig").write_text("[user]\nname = Reader\nemail = reader@example.com\n")
        # The only change to what a page says. Its ports may be taken on this machine.
        self.ports = {"8494": str(free_port()), "8000": model_url.rsplit(":", 1)[1]}
        self.env = {
            "HOME": str(home),
            "PATH": f"{self.bin}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT / "sdk/python/src"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PIP_NO_INDEX": "1",
            "OPENAI_API_KEY": "scripted",
            "OPENAI_BASE_URL": f"{model_url}/v1",
        }
        self._shells: list[subprocess.Popen[bytes]] = []

    def type(self, commands: str) -> tuple[int, str]:
        """The exit code and all output. What the commands leave in the background runs on until `close`."""
        output = self.home / f"output-{len(self._shells)}"
        with output.open("w") as file:
            shell = subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", commands],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._shells.append(shell)
        return shell.wait(PATIENCE), output.read_text()

    def run(self, commands: str) -> str:
        code, printed = self.type(commands)
        assert code == 0, printed
        return printed

    def follow(self, page: str) -> None:
        steps = [block for block in blocks(page) if not block.why_not_run]
        script = "".join(f"printf '{SEPARATOR}'\n{shell_code(block)}" for block in steps)
        code, printed = self.type(re.sub(r"(?<=:)\d{4}\b", lambda port: self.ports.get(port[0], port[0]), script))
        outputs = printed.split(SEPARATOR)[1:]
        print(*outputs, sep="")
        assert code == 0, f"{steps[len(outputs) - 1].place} exits with {code}:\n{outputs[-1]}"
        for block, before in zip(steps[1:], outputs, strict=False):
            assert block.language != "text" or shows(before, block.text), f"{block.place} is not in:\n{before}"

    def close(self) -> None:
        state = self.home / ".local/state/ax"
        for address in [state / "ax.sock", *state.glob("configs/*/ax.sock")]:
            subprocess.run([BINARY, "--server", f"unix:{address}", "daemon", "stop"], env=self.env, capture_output=True)
        for shell in self._shells:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
