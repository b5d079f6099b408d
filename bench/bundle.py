"""An OCI bundle that shows the host's /usr, as ax's sandbox does."""

import json
import subprocess
from pathlib import Path


def make_bundle(folder: Path, command: list[str], *shown: Path) -> None:
    (folder / "rootfs").mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (folder / "rootfs" / name).symlink_to(f"usr/{name}")
    subprocess.run(["runc", "spec"], cwd=folder, check=True)
    config = json.loads((folder / "config.json").read_text())
    config["process"] |= {"args": command, "terminal": False}
    for path in ["/usr", *map(str, shown)]:
        config["mounts"].append({"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]})
    (folder / "config.json").write_text(json.dumps(config))
