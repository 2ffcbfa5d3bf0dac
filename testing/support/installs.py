"""Installing Spillway as its users do, with no network."""

import os
import shutil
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
