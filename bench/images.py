#!/usr/bin/env python3
"""Pulls fifty images on a common 500 MB base from a local registry, and compares the cache with their distinct layers,
unpacked. Then compares `ax run --image I -- true` with `ax run -- true`, as whole processes on a warm server.

Usage: bench/images.py PATH_TO_AX
"""

import hashlib
import io
import json
import os
import platform
import statistics
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from local import local
from report import exit_code, figure, target

BUSYBOX = Path(__file__).resolve().parent.parent / ".cache/registry/busybox"
IMAGES = 50
FILE_BYTES = 50_000
BASE_LAYERS, BASE_FILES, OWN_FILES = 5, 2000, 40
ROUNDS, STARTS = 10, 20
OCI = "application/vnd.oci.image"


def store(blobs: Path, media_type: str, content: bytes) -> dict[str, str | int]:
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    (blobs / digest).write_bytes(content)
    return {"mediaType": f"{OCI}.{media_type}", "digest": digest, "size": len(content)}


def layer(files: dict[str, bytes]) -> bytes:
    """A plain tar archive that lists each file's folder, as Docker's do."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for folder in sorted({os.path.dirname(name) for name in files}):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            tar.addfile(entry)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def publish(repository: Path) -> int:
    """Writes the images as the files of a registry, and returns the bytes in the files of their distinct layers."""
    blobs, manifests = repository / "blobs", repository / "manifests"
    blobs.mkdir(parents=True)
    manifests.mkdir()
    total = 0

    def add(files: dict[str, bytes]) -> dict[str, str | int]:
        nonlocal total
        total += sum(map(len, files.values()))
        return store(blobs, "layer.v1.tar", layer(files))

    def noise(name: str, count: int) -> dict[str, bytes]:
        return {f"{name}-{number // 100}/{number}": os.urandom(FILE_BYTES) for number in range(count)}

    base = [add({"bin/true": BUSYBOX.read_bytes(), "etc/passwd": b"root:x:0:0::/root:/bin/sh\n"})]
    base += [add(noise(f"base{number}", BASE_FILES)) for number in range(BASE_LAYERS)]
    architecture = "arm64" if platform.machine() == "aarch64" else "amd64"
    for number in range(IMAGES):
        layers = [*base, add(noise("own", OWN_FILES))]
        rootfs = {"type": "layers", "diff_ids": [one["digest"] for one in layers]}
        config = {"os": "linux", "architecture": architecture, "config": {"Env": ["PATH=/bin"]}, "rootfs": rootfs}
        stored = store(blobs, "config.v1+json", json.dumps(config).encode())
        manifest = json.dumps({"schemaVersion": 2, "config": stored, "layers": layers}).encode()
        store(manifests, "manifest.v1+json", manifest)
        (manifests / str(number)).write_bytes(manifest)
    return total


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def registry() -> Iterator[str]:
    """Serves the current folder, which is all that a pull needs of a registry."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


with local() as ax, registry() as address:
    distinct = figure("the distinct layers' files", publish(ax.folder / "v2/app") / 1e6, "MB")
    ax("run", "--", "true")
    starts = [[ax.program, "run", "--image", f"{address}/app:{number}", "--", "true"] for number in range(IMAGES)]
    ends = [time.perf_counter()]
    for start in starts:
        subprocess.run(start, env=ax.env, check=True, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        ends.append(time.perf_counter())
    figure("pulling and starting the first image", ends[1] - ends[0], "s")
    figure("each of the others", 1000 * (ends[-1] - ends[1]) / (IMAGES - 1), "ms")
    used = subprocess.check_output(["du", "-sB1", ax.folder / "home/images"]).split()[0]
    target("the cache over the distinct layers", figure("the cache", int(used) / 1e6, "MB") / distinct, most=1.2)

    os.sync()
    ways = {"ax run -- true": [ax.program, "run", "--", "true"], "ax run --image I -- true": starts[-1]}
    times: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(ROUNDS):
        for way, argv in ways.items():
            times[way] += [ax.seconds(argv) * 1000 for _ in range(STARTS)]
    without, with_image = (figure(way, statistics.median(samples), "ms") for way, samples in times.items())
    target("a start with an image over one without", with_image / without, most=1.2)
sys.exit(exit_code())
