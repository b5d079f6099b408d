"""Adds the `ax` binary to the wheel that scripts/release makes. Any other build gives the SDK alone."""

import os
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Binary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if contents := os.environ.get("AX_WHEEL_CONTENTS"):
            build_data["shared_scripts"] = {f"{contents}/ax": "ax"}
            build_data["extra_metadata"] = {f"{contents}/{name}": name for name in ["LICENSE", "THIRD-PARTY-LICENSES"]}
            build_data["tag"] = f"py3-none-{os.environ['AX_WHEEL_PLATFORM']}"
            build_data["pure_python"] = False
