"""Installing Spillway as its users do, with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from spillway_lab.processes import run
from support.sites import REPOSITORY

WHEELS = Path(sys.prefix) / "wheels"


def offline_pip():
    if not WHEELS.is_dir():
        pytest.fail(f"{WHEELS} is missing; `make test` fills it")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_CONFIG_FILE": os.devnull}


# What pip finds on a host that has no package index.
NO_INDEX = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")


def download_wheels(checkout):
    """The offline site's first step, with the tests' own wheels for an index."""
    environment = os.environ | offline_pip() | {"SPILLWAY_PYTHON": sys.executable}
    subprocess.run(["sh", checkout / "packaging/download-wheels"], env=environment, check=True)


def snapshot(folder):
    """A git repository with the working tree as it is now, committed or not."""
    ignored = [
        line.strip("/").rpartition("/")[2]
        for line in (REPOSITORY / ".gitignore").read_text().split()
    ]
    shutil.copytree(
        REPOSITORY, folder, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored)
    )
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org")
    run(*git, "init", "--initial-branch=main")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message=Snapshot")
    return folder
