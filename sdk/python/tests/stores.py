"""Under `scripts/on-postgres`, gives a test a database of its own, and a bucket."""

import json
import os
import subprocess
import uuid

VARIABLE = "AX_TEST_STORES"
KEYS = {name: os.environ[name] for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] if VARIABLE in os.environ}
_SHARED = os.environ.get(VARIABLE)


def sections():
    """The sections of an ax.yaml that name an empty database. There are none unless the switch is on."""
    if not _SHARED:
        return {}
    config, name = json.loads(_SHARED), f"t{uuid.uuid4().hex}"
    postgres = config["eventlog"]["postgres"]
    subprocess.run(["psql", "--no-psqlrc", "-qc", f"CREATE DATABASE {name}", postgres["dsn"]], check=True)
    postgres["dsn"] = f"{postgres['dsn'].rsplit('/', 1)[0]}/{name}"
    return config
