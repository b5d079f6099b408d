"""A context is one IPython kernel, which keeps its variables from one piece of code to the next."""

import os
import queue
import re
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from jupyter_client.manager import KernelManager

Send = Callable[[dict[str, Any]], None]

HERE = os.path.dirname(os.path.abspath(__file__))
# This folder does not stay on the kernel's path, where its modules would hide the user's.
SET_UP = f"import sys; sys.path.insert(0, {HERE!r}); import ax_results; sys.path.remove({HERE!r}); ax_results.set_up()"
LONGEST_START = 120
# How long code may go on after an interrupt, before its kernel is replaced.
LONGEST_INTERRUPT = 10
POLL = 0.1
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.ax.data+json": "data",
    "application/vnd.ax.chart+json": "chart",
}


class Context:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._sockets = tempfile.TemporaryDirectory(prefix="code-interpreter-")
        self._running = threading.Lock()
        self._is_closed = False
        self._start()

    def run(self, code: str, variables: dict[str, str], send: Send, has_left: Callable[[], bool]) -> None:
        """Runs `code` with more environment variables, once earlier code has ended. It ends early if `has_left`."""
        with self._running:
            if self._is_closed:
                return send(error("ContextRemoved", "the context was removed"))
            if has_left():
                return
            if variables:
                self._run_quietly(f"__import__('ax_results').lend({variables!r})")
            request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
            if not self._relay(request, send, has_left):
                send(error("ContextRestarted", "its Python process has ended, and its variables are lost"))
                self._stop()
                self._start()
            elif variables:
                self._run_quietly("__import__('ax_results').take_back()")

    def restart(self) -> None:
        self._kill()
        with self._running:
            self._stop()
            self._start()

    def close(self) -> None:
        self._kill()
        with self._running:
            self._is_closed = True
            self._stop()
            self._sockets.cleanup()

    def _start(self) -> None:
        self._kernel = KernelManager(transport="ipc", ip=os.path.join(self._sockets.name, "kernel"))
        self._kernel.start_kernel(cwd=self.folder, extra_arguments=["--HistoryManager.enabled=False"])
        self._client = self._kernel.blocking_client()
        self._client.start_channels(hb=False)
        self._client.wait_for_ready(LONGEST_START)
        self._run_quietly(f"exec({SET_UP!r}, {{}})")

    def _kill(self) -> None:
        """Ends code that runs, from any thread."""
        if process := getattr(self._kernel.provisioner, "process", None):
            process.kill()

    def _stop(self) -> None:
        self._client.stop_channels()
        self._kernel.shutdown_kernel(now=True)

    def _run_quietly(self, code: str) -> None:
        self._relay(self._client.execute(code, silent=True, store_history=False), lambda _: None, lambda: False)

    def _relay(self, request: str, send: Send, has_left: Callable[[], bool]) -> bool:
        """Passes on what a request gives. Returns false if the kernel has died, or does not heed an interrupt."""
        interrupted_at = None
        while interrupted_at is None or time.monotonic() - interrupted_at < LONGEST_INTERRUPT:
            if interrupted_at is None and has_left():
                interrupted_at = time.monotonic()
                self._kernel.interrupt_kernel()
            try:
                message = self._client.get_iopub_msg(timeout=POLL)
            except queue.Empty:
                if self._kernel.is_alive():
                    continue
                return False
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                # The replies say nothing new, and would pile up.
                while self._client.shell_channel.msg_ready():
                    self._client.shell_channel.get_msg()
                return True
            if line := translate(message["msg_type"], message["content"]):
                send(line)
        return False


def error(name: str, value: str, traceback: str = "") -> dict[str, Any]:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def translate(kind: str, content: dict[str, Any]) -> dict[str, Any] | None:
    """The SDK's form of a kernel's message, if it has one."""
    match kind:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "error":
            return error(content["ename"], content["evalue"], COLOURS.sub("", "\n".join(content["traceback"])))
        case "execute_result" | "display_data":
            known = {FORMATS[name]: value for name, value in content["data"].items() if name in FORMATS}
            extra = {name: value for name, value in content["data"].items() if name not in FORMATS}
            return {"type": "result", "is_main_result": kind == "execute_result", "extra": extra, **known}
    return None
