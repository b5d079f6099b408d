"""Puts a cluster in the place of a test's one server: the test talks to an API server, and two workers do the work."""

import json
import os
import subprocess
import uuid

from stage import Ax
from wire import until

VARIABLE = "AX_TEST_CLUSTER"
# These look at one server's files, signals, metrics or messages, or start one on demand.
ABOUT_ONE_SERVER = ["test_monitoring.py", "a_config_that_names_a_log", "two_configs", "a_log_in_memory", "sigterm"]
ABOUT_ONE_SERVER += [
    "a_live_run_is_approved",
    "other_sites_and_other_users",
    "request_is_shown_whole",
    "an_open_page",
    "ax_trace_opens_a_terminal",
    "a_hung_or_killed_server",
]


class Cluster(Ax):
    """The variable has the section `cluster` of an ax.yaml."""

    def __init__(self, folder, agents):
        self.workers = []
        (folder / "key").write_text(uuid.uuid4().hex)
        super().__init__(folder, agents)

    def configure(self, **keys):
        super().configure(cluster=json.loads(os.environ[VARIABLE]), **keys)

    def serve(self):
        self.env["AX_ROLE"] = "api"
        super().serve()
        command = [os.environ["AX"], "--config", self.folder / "ax.yaml", "serve", "--addr", "127.0.0.1:0"]
        with open(self.messages, "a") as messages:
            homes = [{"AX_HOME": str(self.folder / name), "AX_ROLE": "worker"} for name in ["first", "second"]]
            self.workers = [subprocess.Popen(command, env=self.env | home, stderr=messages) for home in homes]
        until(lambda: self.messages.read_text().count("listening on") == 3)

    def crash(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        super().crash()
