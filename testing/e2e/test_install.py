"""The guide's install on a host that is offline, has a strict umask and an old default Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.installs import AS_NOBODY, NO_INDEX, download_wheels, snapshot

pytestmark = [pytest.mark.lab, pytest.mark.slow]

VERSIONED = f"python3.{sys.version_info.minor}"
TOOLS = ["sh", "cat", "chmod", "dirname", "git", "grep", "head", "ls", "mktemp", "rm", "sed", "tr"]


class Host:
    """Runs commands with a PATH on which `python3` says that it is 3.9."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.checkout = snapshot(folder / "checkout")
        self.bin.mkdir()
        for tool in TOOLS:
            (self.bin / tool).symlink_to(shutil.which(tool))
        (self.bin / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9, 18)")
        old = self.bin / "python3"
        old.write_text(f'#!/bin/sh\nPYTHONPATH={self.bin} exec {sys.executable} "$@"\n')
        old.chmod(0o755)

    def add_python(self):
        python = shutil.which(VERSIONED, path=os.defpath)
        if not python or subprocess.run([python, "-c", "import ensurepip"]).returncode:
            pytest.skip(f"the system's own {VERSIONED}, with venv")
        (self.bin / VERSIONED).symlink_to(python)

    def run(self, *command, status=0):
        done = subprocess.run(
            command,
            cwd=self.checkout,
            env=NO_INDEX | {"PATH": str(self.bin)},
            umask=0o077,
            start_new_session=True,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def run_as_nobody(self, *command):
        return self.run(shutil.which(AS_NOBODY[0]), *AS_NOBODY[1:], *command)


@pytest.fixture
def host():
    with TemporaryDirectory(dir="/run") as folder:
        Path(folder).chmod(0o755)
        yield Host(Path(folder))


def test_the_services_user_can_run_what_root_installed_offline(host):
    host.add_python()
    download_wheels(host.checkout)
    target, config = host.folder / "opt/spillway", host.folder / "etc/spillway"
    host.run("sh", "packaging/install", target)
    host.run(target / "bin/spillway", "init", config)
    assert "is valid" in host.run_as_nobody(
        target / "bin/spillway", "check", config / "spillway.toml"
    )
    assert host.run_as_nobody(target / "bin/python", "-c", "import duckdb") == ""
    assert (config / "admin.token").stat().st_mode & 0o077 == 0

    # An upgrade that cannot get its libraries says what to do, and leaves the old install working.
    shutil.rmtree(host.checkout / "wheels")
    assert "packaging/download-wheels" in host.run("sh", "packaging/install", target, status=1)
    assert "Usage" in host.run_as_nobody(target / "bin/spillway-firewall", "--help")


@pytest.mark.parametrize("script", ["packaging/install", "zeek-pkg/install-programs"])
def test_with_only_an_old_python_the_error_names_the_remedy(host, script):
    said = host.run("sh", script, host.folder / "target", status=1)
    assert "needs Python 3.11 or later" in said
    assert "dnf install python3.11" in said


def test_wheels_for_another_python_are_named_as_the_cause(host):
    host.add_python()
    (host.checkout / "wheels").mkdir()
    (host.checkout / "wheels/python-version").write_text("3.99\n")
    said = host.run("sh", "packaging/install", host.folder / "target", status=1)
    assert "are for Python 3.99" in said


def test_a_folder_with_other_files_is_not_emptied(host):
    assert "which installing would delete" in host.run(
        "sh", "packaging/install", host.bin, status=1
    )
    assert (host.bin / "python3").exists()
