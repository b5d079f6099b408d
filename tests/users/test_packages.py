"""Real packages in a Debian image, under each runtime. `scripts/test-users` runs this with each kind of ids."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import ax
import pytest

DEBIAN = Path(__file__).resolve().parents[2] / ".cache/debian"
IDS = os.environ["AX_TEST_IDS"]
INSTALL = "DEBIAN_FRONTEND=noninteractive apt-get install --yes"
START = "service postgresql start && service nginx start && until pg_isready; do sleep 0.1; done"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def run_ax(*arguments: str) -> str:
    return subprocess.run([os.environ["AX"], *arguments], capture_output=True, text=True).stdout


def out(box: ax.Sandbox, script: str, user: str = "") -> str:
    result = box.exec(script, user=user, timeout=900)
    assert result.ok, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout.strip()


@pytest.fixture(scope="module")
def repository() -> Iterator[str]:
    handler = partial(QuietHandler, directory=str(DEBIAN / "repository"))
    # A sandbox takes 127.0.0.1 for its own, and sends any other address to its gateway.
    with ThreadingHTTPServer(("127.0.0.2", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.2:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def client() -> Iterator[ax.Client]:
    with tempfile.TemporaryDirectory(prefix="ax-users-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AX_HOME", f"{folder}/home")
        patch.chdir(folder)
        with ax.Client() as client:
            yield client
        run_ax("daemon", "stop")
        if IDS == "subuid":
            subprocess.run(["unshare", "--map-auto", "--map-root-user", "rm", "-rf", f"{folder}/home"], check=True)


@pytest.fixture(params=["native", "runc", "gvisor"])
def runtime(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def box(client: ax.Client, repository: str, runtime: str) -> Iterator[ax.Sandbox]:
    with client.sandbox(image=f"oci:{DEBIAN}/image", runtime=runtime, allow=[repository]) as box:
        out(box, f"echo 'deb [trusted=yes] http://{repository}/ ./' >/etc/apt/sources.list; apt-get update")
        yield box


@pytest.mark.usefixtures("client")
def test_doctor_says_which_ids_there_are() -> None:
    (users,) = [check for check in json.loads(run_ax("doctor", "-o", "json"))["items"] if check["name"] == "users"]
    expected = {"root": "no account has", "subuid": "from /etc/subuid", "single": "usermod --add-subuids"}[IDS]
    assert expected in users["detail"] and users["limited"] == (IDS == "single")


if IDS == "single":

    def test_common_packages_install_with_a_single_id(box: ax.Sandbox) -> None:
        out(box, f"{INSTALL} sudo curl git jq openssh-server nginx-light cron tmux procps")
        assert (
            out(box.fork(), "useradd --create-home ada; chown ada /opt; id -u; echo 7 | jq .; dpkg --audit") == "0\n7"
        )

else:

    def test_postgresql_and_nginx_are_installed_and_serve_in_a_fork(box: ax.Sandbox, runtime: str) -> None:
        out(box, f"{INSTALL} postgresql nginx-light sudo curl procps && {START}")
        out(box, "su postgres -c \"psql -c 'create table kept as select 42 as answer'\"")
        out(box, "echo served >/var/www/html/index.html; chown www-data /var/www/html/index.html; chmod 400 $_")
        out(box, "useradd --create-home ada; echo 'ada ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ada")
        with box.fork() as fork:
            out(fork, START)
            assert out(fork, "psql -Atc 'select * from kept'", user="postgres") == "42"
            assert out(fork, "curl -s localhost") == "served"
            assert {"postgres", "www-data"} <= set(out(fork, "ps -eo user:20=").split())
            assert out(fork, "su - ada -c 'echo $HOME'; sudo -u ada id -un").split() == ["/home/ada", "ada"]
            # gVisor ignores setuid bits.
            if runtime != "gvisor":
                assert out(fork, "sudo id -un; sudo -u postgres id -un", user="ada").split() == ["root", "postgres"]
        assert out(box, "curl -s localhost") == "served"

    def test_sshd_and_file_capabilities_work(box: ax.Sandbox, runtime: str) -> None:
        out(box, f"{INSTALL} openssh-server libcap2-bin; useradd --create-home --password '*' ada; service ssh start")
        key = "ssh-keygen -qN '' -t ed25519 -f ~/.ssh/id_ed25519; cp ~/.ssh/id_ed25519.pub ~/.ssh/authorized_keys"
        out(box, f"mkdir ~/.ssh; {key}", user="ada")
        assert out(box, "ssh -tt -o StrictHostKeyChecking=no localhost id -un", user="ada") == "ada"
        # gVisor has no file capabilities.
        if runtime != "gvisor":
            out(box, "cp /usr/bin/cat /opt/cat; setcap cap_dac_override+ep /opt/cat")
            with box.fork() as fork:
                assert out(fork, "/opt/cat /etc/shadow", user="ada").startswith("root:")
