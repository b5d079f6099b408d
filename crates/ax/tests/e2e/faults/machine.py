"""A server on a disk of its own, and the harm that can be done to both. Needs root, in a mount namespace of its own."""

import fcntl
import os
import signal
import struct
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from world import KEY

PATIENCE = int(os.environ.get("AX_TEST_PATIENCE", 120))
EXT4_IOC_SHUTDOWN, WITHOUT_FLUSHING = 0x8004587D, 2


def until(what, probe):
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(what)
        time.sleep(0.02)
    return found


def descendants(pid):
    found = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            for child in map(int, (thread / "children").read_text().split()):
                found += [child, *descendants(child)]
    return found


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def has_sandbox(server):
    """Without one, a server's only processes are the zygote and those that it has forked ahead."""
    with suppress(OSError):
        alive = filter(is_alive, descendants(server))
        return sum(Path(f"/proc/{pid}/comm").read_text() != "ax-spare\n" for pid in alive) > 1
    return True


class Machine:
    def __init__(self, program, folder, world, syncs=True):
        self.program, self.folder, self.syncs = program, folder, syncs
        self.image, self.disk, self.home = folder / "image", folder / "disk", folder / "disk/home"
        self.env = {"PATH": os.environ["PATH"], "AX_HOME": str(folder / "client"), "AX": program}
        self.env["AX_SERVER"] = f"unix:{self.home}/ax.sock"
        self.keys = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"http://127.0.0.1:{world.port}/v1"}
        self.server, self.liar, self.orphans = None, None, []
        self.disk.mkdir()
        subprocess.run(["mkfs.ext4", "-q", "-m0", self.image, "256M"], check=True, stdout=DEVNULL)
        self.mount()

    def mount(self):
        subprocess.run(["mount", "-o", "loop", self.image, self.disk], check=True)

    def unmount(self):
        until("the disk stays in use", lambda: subprocess.run(["umount", self.disk], stderr=DEVNULL).returncode == 0)

    def spawn(self, *arguments, **more):
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "env": self.env, "cwd": self.folder} | more
        return subprocess.Popen([self.program, *map(str, arguments)], text=True, **options)

    def attempt(self, *arguments):
        process = self.spawn(*arguments)
        out, err = process.communicate(timeout=PATIENCE)
        return process.returncode, out, err

    def __call__(self, *arguments):
        code, out, err = self.attempt(*arguments)
        assert code == 0, f"ax {arguments}: {err}"
        return out

    def serve(self):
        env = {"PATH": os.environ["PATH"], "AX_HOME": str(self.home)} | self.keys
        with open(self.folder / "server.log", "a") as log:
            return self.spawn("serve", "--addr", "127.0.0.1:0", env=env, stdout=log, stderr=log)

    def start(self):
        self.server = self.serve()

        def answers():
            assert self.server.poll() is None, "the server does not start"
            return self.attempt("get", "tasks", "-l", "none")[0] == 0

        until("the server does not answer", answers)
        if not self.syncs:
            self.liar = self.inject("fsync,fdatasync", "retval=0")

    def kill(self):
        below = descendants(self.server.pid)
        self.server.kill()
        self.server.wait()
        if self.liar:
            self.liar.wait()
        try:
            until("", lambda: not any(map(is_alive, below)))
        except TimeoutError:
            self.orphans += filter(is_alive, below)

    def cut_power(self):
        """The file system stops at once, and what was not synced never reaches the disk."""
        root = os.open(self.disk, os.O_RDONLY)
        # As in a real cut, the server does not live to hear how a sync that was under way has ended.
        self.server.send_signal(signal.SIGSTOP)
        fcntl.ioctl(root, EXT4_IOC_SHUTDOWN, struct.pack("I", WITHOUT_FLUSHING))
        os.close(root)
        self.kill()
        self.unmount()
        # A dying sandbox may still hold the stopped file system, and a new mount would then get that one again.
        until("the loop device stays", lambda: not subprocess.check_output(["losetup", "--associated", self.image]))
        self.mount()

    @contextmanager
    def full_disk(self):
        ballast, size, length = os.open(self.disk / "ballast", os.O_CREAT | os.O_WRONLY), 0, 1 << 27
        while length >= 1024:
            with suppress(OSError):
                os.posix_fallocate(ballast, size, length)
                size += length
                continue
            length //= 2
        yield
        os.close(ballast)
        (self.disk / "ballast").unlink()

    def inject(self, calls, fault):
        """Makes the server's system calls go wrong, until the process that this returns is ended."""
        threads = [f"-p{thread.name}" for thread in Path(f"/proc/{self.server.pid}/task").iterdir()]
        argv = ["strace", "-o/dev/null", f"-etrace={calls}", f"-einject={calls}:{fault}", *threads]
        tracer = subprocess.Popen(argv, stderr=PIPE, text=True)
        assert any("attached" in line for line in tracer.stderr), "strace cannot attach"
        return tracer

    def close(self):
        if self.server:
            self.kill()
        self.unmount()
