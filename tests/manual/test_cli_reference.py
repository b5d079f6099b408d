import runpy

from pages import BINARY, ROOT


def test_the_reference_of_the_command_line_is_todays_help() -> None:
    script = runpy.run_path(str(ROOT / "scripts/cli-reference"))
    assert script["PAGE"].read_text() == script["page"](BINARY), "run scripts/cli-reference"
