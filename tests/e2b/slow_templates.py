"""The rest of the SDKs' methods for templates. scripts/test-builds runs this."""

import e2b
import pytest
from servers import ROOT, Server, until
from test_templates import DEBIAN, build_image, debian, printed  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def bases(server: Server, debian: None) -> None:  # noqa: F811
    """Debian, under the name of each base that the SDKs know."""
    others = ["alpine", "archlinux", "fedora", "node", "oven/bun", "python", "ubuntu"]
    for image in ["e2bdev/base", *(f"{name}:t" for name in others)]:
        build_image(server, image, f"FROM {DEBIAN}")


def test_each_base_and_each_installer_that_the_sdk_knows_is_built_on() -> None:
    new, name = e2b.Template, "of-each"
    templates = [new().from_base_image(), new().from_bun_image("t"), new().from_node_image("t")]
    templates += [new().from_python_image("t"), new().from_ubuntu_image("t")]
    templates += [new().from_alpine_image("t"), new().from_arch_image("t"), new().from_fedora_image("t")]
    builds = [new.build_in_background(template, f"{name}:{index}") for index, template in enumerate(templates)]
    until(lambda: all(new.get_build_status(build).status.value != "building" for build in builds))
    assert len(new.get_tags(name)) == len(templates)

    template = new().from_debian_image().pip_install("p").npm_install("n").bun_install("b").git_clone("g")
    assert "RUN pip install p" in new.to_dockerfile(template) and "debian:stable" in new.to_json(template)
    new.build(template.apt_install("t"), name)
    calls = printed(name, "cat /var/calls")
    assert "iproute2" in calls and calls.endswith(
        "pip install p npm install n bun install b git clone g apt-get update apt-get install -y t"
    )


def test_the_templates_of_the_sdk_for_javascript_work(server: Server) -> None:
    tests, modules = ROOT / "tests/e2b/templates.test.cjs", ROOT / ".cache/e2b/node_modules"
    done = server.run("e2b", "--", "node", "--test", str(tests), NODE_PATH=str(modules))
    assert done.returncode == 0, done.stdout + done.stderr
