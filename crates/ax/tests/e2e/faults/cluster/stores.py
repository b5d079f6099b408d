"""A real PostgreSQL and a real S3 store, on fixed ports of the campaign's own network."""

import json
import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from machine import until

ROOT = Path(__file__).parents[6]
NOBODY = 65534
BUCKET = "snapshots"
BUCKET_KEYS = {"AWS_ACCESS_KEY_ID": "test-id", "AWS_SECRET_ACCESS_KEY": "test-secret"}


class Postgres:
    PORT = 5432

    def __init__(self, folder: Path) -> None:
        self.folder, self.programs = folder, max(Path("/usr/lib/postgresql").glob("*/bin"))
        self.as_nobody: dict[str, Any] = {"user": NOBODY, "group": NOBODY, "cwd": folder, "env": {}}
        folder.mkdir()
        os.chown(folder, NOBODY, NOBODY)
        self._run("initdb", "--no-sync", "--username=ax", "--auth=trust", "--encoding=UTF8", "--no-locale", "data")
        self.start()

    def _run(self, program: str, *arguments: str) -> str:
        done = subprocess.run([self.programs / program, *arguments], capture_output=True, text=True, **self.as_nobody)
        assert done.returncode == 0, f"{program}: {done.stderr}"
        return done.stdout

    def start(self) -> None:
        # Only its processes die, never its machine, so the kernel keeps all that it wrote without a sync.
        settings = ["-k", "", "-h", "127.0.0.1", "-F", "-c", "full_page_writes=off", "-c", "shared_buffers=32MB"]
        with open(self.folder / "log", "a") as log:
            argv = [str(self.programs / "postgres"), "-D", "data", *settings]
            self.process = subprocess.Popen(argv, stderr=log, **self.as_nobody)

        def is_ready() -> bool:
            assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
            try:
                return (self.folder / "data/postmaster.pid").read_text().split()[-1] == "ready"
            except (OSError, IndexError):
                return False

        until("PostgreSQL does not start", is_ready)

    def stop(self, cleanly: bool) -> None:
        """After a stop that is not clean, it has to recover from its write-ahead log."""
        self.process.send_signal(signal.SIGINT if cleanly else signal.SIGQUIT)
        self.process.wait()

    def keep_copy(self) -> None:
        self.stop(cleanly=True)
        subprocess.run(["cp", "-a", "data", "copy"], cwd=self.folder, check=True)
        self.start()

    def go_back_to_copy(self) -> None:
        """Loses commits, as a failover to a standby that lags does."""
        self.stop(cleanly=False)
        shutil.rmtree(self.folder / "data")
        (self.folder / "copy").rename(self.folder / "data")
        self.start()

    def query(self, database: str, sql: str) -> list[str]:
        return self._run("psql", "-XqtA", "-h127.0.0.1", "-Uax", "-c", sql, database).splitlines()


class S3:
    PORT = 8333

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        key_id, secret = BUCKET_KEYS.values()
        user = {"name": "test", "credentials": [{"accessKey": key_id, "secretKey": secret}], "actions": ["Admin"]}
        (folder / "users").write_text(json.dumps({"identities": [user]}))
        flags = """server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
            -master.volumeSizeLimitMB=256 -volume.max=100 -volume.minFreeSpace=0 -filer.localSocket=filer.sock
            -s3 -s3.config=users -s3.port.iceberg=0 -s3.localSocket=s3.sock"""
        argv = [str(ROOT / ".cache/conda-forge/seaweedfs/bin/weed"), *flags.split()]
        # Each gRPC port names a socket in /tmp, which campaigns that run at the same time must not share.
        first = 10_000 + 4 * secrets.randbelow(5000)
        argv += [f"-{part}.port.grpc={first + n}" for n, part in enumerate(["s3", "master", "volume", "filer"])]
        env = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        self.process = subprocess.Popen(argv, cwd=folder, env=env, stdout=DEVNULL, stderr=DEVNULL)

    def until_writable(self) -> None:
        def takes_a_write() -> bool:
            assert self.process.poll() is None, "SeaweedFS has ended"
            self._request("", "-XPUT")
            return self._request("/first", "-XPUT", "-dx", "-m1", "-Hx-amz-content-sha256: UNSIGNED-PAYLOAD")

        until("SeaweedFS does not start", takes_a_write)

    def _request(self, path: str, *options: str) -> bool:
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", ":".join(BUCKET_KEYS.values())]
        argv = ["curl", "-sf", "--noproxy", "*", *signing, *options, f"http://127.0.0.1:{self.PORT}/{BUCKET}{path}"]
        return subprocess.run(argv, stdout=DEVNULL).returncode == 0
