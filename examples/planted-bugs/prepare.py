"""Makes FOLDER/repos/ID with a bug and FOLDER/tests/ID with the tests that find it, for each case."""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def download(package: str, folder: Path) -> Path:
    name, version = package.split("==")
    archive = folder / f"{name.replace('-', '_')}-{version}.tar.gz"
    if not archive.exists():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", name]
        subprocess.run([*pip, "--dest", folder, package], check=True)
    return archive


def prepare(case: dict[str, str], folder: Path) -> None:
    repo, hidden = (folder / kind / case["instance_id"] for kind in ("repos", "tests"))
    if repo.exists():
        return
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with tarfile.open(download(case["package"], folder / "downloads")) as archive:
            archive.extractall(scratch, filter="data")
        [source] = Path(scratch).iterdir()
        hidden.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / case["tests"], hidden)
        (source / case["tests"]).unlink()
        (source / ".gitignore").write_text("__pycache__\n.pytest_cache\n")
        # The only commit already has the bug, so the history does not give it away.
        git = ["git", "-C", str(source), "-c", "user.name=example", "-c", "user.email=example@example.com"]
        bug = str(HERE / "bugs" / f"{case['instance_id']}.patch")
        for arguments in (["init", "-q"], ["apply", bug], ["add", "."], ["commit", "-qm", case["package"]]):
            subprocess.run(git + arguments, check=True)
        repo.parent.mkdir(exist_ok=True)
        source.rename(repo)


if __name__ == "__main__":
    for line in (HERE / "cases.jsonl").read_text().splitlines():
        prepare(json.loads(line), Path(sys.argv[1]))
