"""Installs Spillway as its users do, but with no network."""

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
    """Return the environment in which pip installs from the wheels that `make test` fetched."""
    if not WHEELS.is_dir():
        pytest.fail(f"{WHEELS} is missing; `make test` fills it")
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_CONFIG_FILE": os.devnull}


# This is the environment of a host that has no package index.
NO_INDEX = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")


def download_wheels(checkout):
    """Prepare a checkout for an offline site. The tests' own wheels stand in for the index."""
    environment = os.environ | offline_pip() | {"SPILLWAY_PYTHON": sys.executable}
    subprocess.run(["sh", checkout / "packaging/download-wheels"], env=environment, check=True)


def snapshot(folder, without=()):
    """Make a git repository of the working tree as it is now, less some of its files."""
    ignored = [
        line.strip("/").rpartition("/")[2]
        for line in (REPOSITORY / ".gitignore").read_text().split()
    ]
    shutil.copytree(
        REPOSITORY, folder, symlinks=True, ignore=shutil.ignore_patterns(".git", *ignored)
    )
    for path in without:
        (folder / path.relative_to(REPOSITORY)).unlink()
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org")
    run(*git, "init", "--initial-branch=main")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--message=Snapshot")
    return folder
