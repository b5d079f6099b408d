"""The unit of `ax daemon install`. scripts/test-service runs it under a real systemd."""

import os
import subprocess


def test_systemd_accepts_the_unit_and_nothing_is_installed_without_systemd(on_sqlite, rig, monkeypatch):
    for name, folder in {"AX_HOME": "a b %n", "HOME": "user", "XDG_RUNTIME_DIR": "run"}.items():
        (rig.folder / folder).mkdir()
        monkeypatch.setenv(name, str(rig.folder / folder))
    for name in ["DBUS_SESSION_BUS_ADDRESS", "XDG_CONFIG_HOME"]:
        monkeypatch.delenv(name, raising=False)
    unit = rig.folder / "ax.service"
    unit.write_text(rig.ax("--config", rig.config, "daemon", "install", "--dry-run"))
    assert {"Delegate=yes", "WantedBy=default.target"} < set(unit.read_text().splitlines())
    verified = subprocess.run(["systemd-analyze", "--user", "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and "ax.service" not in verified.stderr, verified.stderr

    for flags, complaint in [([], "pass --config ax.yaml"), (["--config", rig.config], "no systemd user manager")]:
        refused = subprocess.run([rig.binary, *flags, "daemon", "install"], capture_output=True, text=True)
        assert refused.returncode != 0 and complaint in refused.stderr
    assert os.listdir(rig.folder / "user") == []
