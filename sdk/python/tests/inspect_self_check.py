"""Runs Inspect's conformance suite on the ax provider with the given config, and prints the failures as JSON."""

import asyncio
import json
import sys

from ax.inspect_ai import AxSandboxEnvironment as Provider
from inspect_ai.util._sandbox import self_check

# These mostly sleep, so they run beside the others, in a sandbox each.
WAITING = [name for name in self_check.__all__ if name.startswith("test_exec_timeout")]


async def check(names, config, failures):
    environments = await Provider.sample_init("check", config, {})
    for name in names:
        try:
            await getattr(self_check, name)(environments["default"])
        except Exception as error:
            failures[name] = repr(error)[:500]
    await Provider.sample_cleanup("check", config, environments, False)


async def main(config):
    failures, groups = {}, [[name for name in self_check.__all__ if name not in WAITING], *zip(WAITING, strict=True)]
    await asyncio.gather(*(check(names, config, failures) for names in groups))
    print(json.dumps({"checks": sum(map(len, groups)), "failures": failures}))


asyncio.run(main(sys.argv[1]))
