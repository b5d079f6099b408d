"""The network between a server and one thing that it talks to, as a TCP relay that can fail in several ways."""

import socket
import threading
import time
from contextlib import suppress

# How long a fault waits for traffic to hit, before it gives up and is not counted.
AMBUSH = 1


class Link:
    def __init__(self, target: int) -> None:
        self.target, self.listener = target, socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port: int = self.listener.getsockname()[1]
        self.is_open, self.was_hit = threading.Event(), threading.Event()
        self.refuses = self.loses_answer = False
        self.is_open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self, seconds: float) -> bool:
        """Nothing gets through, and nobody is told. What was sent meanwhile arrives late, as TCP would have it."""
        self.is_open.clear()
        return self._last(seconds)

    def refuse(self, seconds: float) -> bool:
        """Each connection breaks as soon as it is used."""
        self.refuses = True
        return self._last(seconds)

    def lose_answer(self) -> bool:
        """One request takes effect, and its connection breaks in place of the answer."""
        self.loses_answer = True
        return self._last(0)

    def close(self) -> None:
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _last(self, seconds: float) -> bool:
        self.was_hit.clear()
        if was_hit := self.was_hit.wait(AMBUSH):
            time.sleep(seconds)
        self.refuses = self.loses_answer = False
        self.is_open.set()
        return was_hit

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self.listener.accept()[0]], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            answers = threading.Thread(target=self._copy, args=[far, near, True], daemon=True)
            answers.start()
            self._copy(near, far, False)
            answers.join()

    def _copy(self, source: socket.socket, sink: socket.socket, is_answer: bool) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(1 << 16):
                if self.refuses or (is_answer and self.loses_answer):
                    self.loses_answer = False
                    self.was_hit.set()
                    break
                if not self.is_open.is_set():
                    self.was_hit.set()
                    self.is_open.wait()
                sink.sendall(data)
        self.is_open.wait()
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
