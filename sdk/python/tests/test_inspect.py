import json
import shutil
from pathlib import Path

import pytest
from harnesses import DEBIAN, ROOT, ended, write

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run_input():
    async def solve(state, generate):
        for line in state.input_text.splitlines():
            state.output.completion += (await sandbox().exec(["sh", "-c", line], timeout=60)).stdout
        return state
    return solve

@task
def shell():
    return Task(dataset=[{samples}], solver=run_input(), scorer=includes(), sandbox="docker", {options})
"""


def evaluate(harness, samples, sandbox="ax", *flags, options=""):
    """Runs a task that was written for Docker, and returns its samples as Inspect logged them, by their ids."""
    write({"task.py": TASK.replace("{samples}", ", ".join(samples)).replace("{options}", options)})
    shutil.rmtree("logs", ignore_errors=True)
    flags = ["--sandbox", sandbox, "--model", "none", "--display", "none", "--log-format", "json", *flags]
    printed = harness("inspect", "eval", "task.py", *flags)
    log = json.loads(next(Path("logs").glob("*.json")).read_text())
    assert log["status"] == "success", printed + str(log.get("error"))
    return {sample["id"]: sample for sample in log["samples"]}


def answers(samples):
    return {id: sample["output"]["completion"] for id, sample in samples.items()}


def test_a_compose_service_runs_and_a_failed_sample_opens_at_the_command_that_went_wrong(rig, client, harness):
    compose = """
services:
  default:
    build: {context: image, args: {GREETING: hello}}
    command: sh -c 'echo up > /tmp/up; sleep 1000'
    healthcheck: {test: test -e /tmp/up, interval: 100ms, retries: 500}
    init: true
    working_dir: /srv/app
    network_mode: none
    mem_limit: 0.5gb
    environment:
      - COLOUR=${SAMPLE_METADATA_COLOUR:-none}
"""
    dockerfile = f"FROM {DEBIAN}\nARG GREETING\nRUN echo $GREETING > /greeting\n"
    write({"compose.yaml": compose, "image/Dockerfile": dockerfile})
    samples = [
        "Sample(id='good', input='cat /greeting /tmp/up; echo $COLOUR $PWD', target='red', metadata={'colour': 'red'})",
        r"Sample(id='bad/1', input='echo $COLOUR\nrm notes\ncat notes', target='kept', files={'notes': 'kept'})",
    ]
    samples = evaluate(harness, samples)
    assert answers(samples) == {"good": "hello\nup\nred /srv/app\n", "bad/1": "none\n"}
    assert [samples[id]["scores"]["includes"]["value"] for id in ("good", "bad/1")] == ["C", "I"]

    box = ended(client, "tool=inspect,task=shell,sample=bad_1,epoch=1")
    assert {"sandbox": f"sandbox/{box.name}"} in [event.get("data") for event in samples["bad/1"]["events"]]
    assert box.status().document["spec"]["resources"]["limits"] == {"memory": str(512 << 20)}
    [row] = [row for row in rig.ax("events", box.name).splitlines() if "rm notes" in row]
    assert rig.ax("ssh", box.name, "--at", row.split()[0], "--", "cat", "/srv/app/notes") == "kept"


def test_compose_files_are_read_as_docker_reads_them_or_refused_by_name(harness):
    service = "services:\n  main:\n    image: i\n"
    refused = {
        "services: {web: {image: a}, db: {image: b}}": "several services (web, db)",
        service + "    volumes: ['.:/data']\n    privileged: true": "cannot honour volumes, privileged of the service",
        service + "    deploy: {resources: {reservations: {devices: [{count: 1}]}}}": "reservations.devices",
        service + "    network_mode: host": "network_mode: host",
        service + "    mem_limit: lots": "'lots' is not a size",
        service + "    env_file: absent": "absent does not exist",
        service + "    user: ${WHO:?name a user}": "needs the variable WHO: name a user",
        "services: {main: {init: true}}": "neither `image` nor `build`",
        "services: [": "cannot read",
        "": "has no service",
    }
    text = (
        service + "    environment: {A: '$$A', B: '${SET}', C: '${UNSET:-${SET}}', D: '${SET:+y}${UNSET:+n}', SET: }\n"
    )
    text += "    networks: [inner]\n    privileged: false\nnetworks: {inner: {internal: true}}\n"
    files = [*refused, text, "\ufeff" + text.replace("\n", "\r\n"), service]
    write({f"{number}.yaml": content for number, content in enumerate(files)} | {".env": "SET=s\n"})
    program = f"""
import ax
from ax.inspect_ai._service import read_service
for number in range({len(files)}):
    try:
        service = read_service(f"{{number}}.yaml", {{}})
        print(service.env, service.has_network)
    except ax.Invalid as error:
        print(repr(error))
"""
    *errors, clean, from_windows, plain = harness("python", "-c", program).splitlines()
    assert [(error, cause) for error, cause in zip(errors, refused.values(), strict=True) if cause not in error] == []
    assert clean == from_windows == "{'A': '$A', 'B': 's', 'C': 's', 'D': 'y', 'SET': 's'} False"
    assert plain == "{} True"


@pytest.mark.slow
def test_a_compose_file_of_several_services_is_refused_before_any_sample_runs(client, harness):
    write({"compose.yaml": "services: {default: {image: a}, victim: {image: b}}"})
    write({"task.py": TASK.replace("{samples}", "Sample(input='true')").replace("{options}", "")})
    printed = harness("inspect", "eval", "task.py", "--sandbox", "ax", "--model", "none")
    assert "several services (default, victim)" in printed and "no samples completed" in printed
    assert client.sandboxes() == []


@pytest.mark.slow
def test_an_image_or_a_dockerfile_is_enough_and_the_options_hold(client, harness, monkeypatch):
    samples = ["Sample(id=1, input='id -un; echo $HTTPS_PROXY', target='')"]
    assert answers(evaluate(harness, samples, f"ax:{DEBIAN}", "--no-sandbox-cleanup")) == {1: "root\n\n"}
    assert client.get_sandbox(client.sandboxes()[0].name).exec("true").ok
    harness("inspect", "sandbox", "cleanup", "ax")
    ended(client, "tool=inspect").delete()

    monkeypatch.setenv("AX_SANDBOX_OPTIONS", json.dumps({"image": DEBIAN, "keep": False}))
    assert answers(evaluate(harness, samples)) == {1: "root\n\n"}
    entrypoint = json.dumps(["sh", "-c", 'echo "$0" > /tmp/started; exec "$0" "$@"'])
    write({"Dockerfile": f"FROM {DEBIAN}\nUSER nobody\nENTRYPOINT {entrypoint}\n"})
    samples = ["Sample(id=1, input='id -un; until grep . /tmp/started; do sleep 0.1; done', target='')"]
    assert answers(evaluate(harness, samples)) == {1: "nobody\ntail\n"}
    assert client.sandboxes() == []


@pytest.mark.slow
def test_a_command_that_outlasts_its_samples_time_is_killed_and_a_flood_keeps_its_end(client, harness, monkeypatch):
    monkeypatch.setenv("INSPECT_SANDBOX_MAX_EXEC_OUTPUT_SIZE", "1000")
    samples = ["Sample(id=1, input='seq 100000', target='')", "Sample(id=2, input='sleep 50', target='')"]
    flood = answers(evaluate(harness, samples, f"ax:{DEBIAN}", options="time_limit=10"))[1]
    assert (len(flood), flood.split()[-1]) == (1000, "100000")
    last = [event for event in ended(client, "sample=2").events() if event.type == "command_finished"][-1]
    assert last["exitCode"] == 137


@pytest.mark.slow
def test_inspects_own_agent_uses_the_tools_that_it_injects(client, harness, model):
    task = """
from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.tool import bash, bash_session

@task
def tools():
    return Task(dataset=[Sample(input="go")], solver=react(tools=[bash(), bash_session()], submit=False))
"""
    session = {"action": "type_submit", "input": "echo $((6 * 7))"}
    replies = [{"command": "echo $((5 * 7))"}, ("bash_session", session), "Done."]
    model.script = lambda request: replies[len(model.requests) - 1]
    write({"task.py": task})
    printed = harness("inspect", "eval", "task.py", "--sandbox", f"ax:{DEBIAN}", "--model", "openai-api/openai/m")
    assert len(model.requests) == len(replies), printed
    first, second = (str(message) for message in model.requests[-1]["messages"] if message["role"] == "tool")
    assert "35" in first and "42" in second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("user", "failures"),
    [
        ("tester", []),
        (
            "root",
            ["read_file_not_allowed", "write_binary_file_without_permissions", "write_text_file_without_permissions"],
        ),
    ],
)
def test_inspects_self_check_passes_but_for_what_root_cannot_be_denied(harness, user, failures):
    shutil.copy(ROOT / ".cache/registry/busybox", "busybox")
    dockerfile = f"""FROM {DEBIAN}
COPY busybox /usr/local/bin/
RUN cd /usr/local/bin && ln -s busybox ps && useradd --create-home tester
USER {user}
WORKDIR /home/tester
"""
    write({"Dockerfile": dockerfile})
    result = json.loads(harness("python", Path(__file__).with_name("inspect_self_check.py"), "Dockerfile"))
    assert (result["checks"], sorted(result["failures"])) == (50, [f"test_{name}" for name in failures]), result
