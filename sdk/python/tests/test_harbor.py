import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harnesses import DEBIAN, ended, write

ENVIRONMENT = "ax.harbor:AxEnvironment"
DOCKERFILE = f"""FROM {DEBIAN}
RUN useradd --create-home solver && install -d -o solver /app
WORKDIR /app
COPY numbers .
ENV OUTPUT=sum
"""
SOLUTION = """python3 -c "print(sum(map(int, open('numbers'))) * $FACTOR)" > $OUTPUT; id -un > who; test ! -e /tests"""
CONFIG = '[agent]\nuser = "solver"\n[environment]\nmemory_mb = 512\nenv = {FACTOR = "2"}\n'


def task(name, solution=SOLUTION, config=CONFIG, check="[[ $(cat /app/sum /app/who) == $'12\\nsolver' ]]"):
    files = {
        "task.toml": config,
        "instruction.md": "Add up the numbers.",
        "environment/Dockerfile": DOCKERFILE,
        "environment/numbers": "1\n2\n3\n",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n{check}\necho $((! $?)) > /logs/verifier/reward.txt\n",
    }
    write({f"tasks/{name}/{path}": content for path, content in files.items()})


def run(harness, environment=ENVIRONMENT, before=()):
    """Runs all tasks with the oracle, and returns each one's result."""
    harness("harbor", "run", "--path", "tasks", "--agent", "oracle", "--env", environment, "--yes", before=before)
    results = [json.loads(path.read_text()) for path in Path("jobs").glob("*/*/result.json")]
    return {result["task_name"]: result for result in results}


def outcome(result):
    """The reward, or else the error."""
    return (result["verifier_result"] or {}).get("rewards", {}).get("reward", result["exception_info"])


def test_a_task_runs_from_its_dockerfile_to_its_reward_and_a_failed_trial_is_kept(rig, client, harness):
    task("right")
    task("wrong", "echo 13 > sum")
    task("composed")
    write({"tasks/composed/environment/docker-compose.yaml": "services: {main: {}, db: {image: postgres}}"})
    results = run(harness)
    assert (outcome(results["right"]), outcome(results["wrong"])) == (1, 0)
    assert "not a compose file" in outcome(results["composed"])["exception_message"]
    box = ended(client, f"tool=harbor,trial={results['wrong']['trial_name']}")
    assert rig.ax("ssh", box.name, "--at", str(box.status().last_seq), "--", "cat", "sum") == "13\n"
    assert box.status().document["spec"]["resources"]["limits"] == {"memory": "512Mi"}


@pytest.mark.slow
def test_each_phase_has_its_own_network_and_an_agent_stops_when_its_time_is_up(rig, harness):
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        fetch = f"python3 -c \"import urllib.request as r; r.urlopen('http://host.ax.internal:{site.server_port}')\""
        allowed, closed = (
            'network_mode = "allowlist"\nallowed_hosts = ["host.ax.internal"]',
            'network_mode = "no-network"',
        )
        config = f"[environment]\n{closed}\n[agent]\n{allowed}\n[verifier]\n{closed}"
        task("phases", f"{fetch} && touch reached", config, f"test -e reached && ! {fetch}")
        task("allowed", "true", f"[environment]\n{allowed}", fetch)
        task("offline", "true", f"[environment]\n{closed}", f"! {fetch}")
        task(
            "late",
            "exec -a late-agent sleep 500",
            "[agent]\ntimeout_sec = 3",
            "! grep -qs 'late-[a]gent' /proc/*/cmdline",
        )
        task("broken")
        write({"tasks/broken/environment/Dockerfile": f"FROM {DEBIAN}\nRUN echo no such $((6 * 7)); false\n"})
        outcomes = {name: outcome(result) for name, result in run(harness).items()}
        site.shutdown()
    assert "no such 42" in outcomes.pop("broken")["exception_message"]
    assert outcomes == {"phases": 1, "allowed": 1, "offline": 1, "late": 1}
    assert json.loads(rig.ax("get", "gateways", "-o", "json"))["items"] == []


@pytest.mark.slow
def test_a_task_runs_through_harbors_own_e2b_environment(rig, client, harness):
    task("right")
    task("wrong", "echo 13 > sum")
    results = run(harness, "e2b", before=[rig.binary, "e2b", "--"])
    assert (outcome(results["right"]), outcome(results["wrong"])) == (1, 0)
    assert len(client.sandboxes()) == 2
