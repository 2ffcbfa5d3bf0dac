"""The systemd units and the firewall's files, with the paths of this install and this site."""

import re
import shlex
import sysconfig
from pathlib import Path

# A wheel has its own copy of these files. Otherwise they are in the checkout.
_PACKAGE = Path(__file__).parents[2]
PACKAGING = _PACKAGE / "packaging"
if not PACKAGING.is_dir():
    PACKAGING = _PACKAGE.parents[1] / "packaging"

# The shipped units name these folders.
USUAL_FOLDER = Path("/etc/spillway")
USUAL_STORE = Path("/var/lib/spillway/spillway.db")
_USUAL_PATH = re.compile(r"(/opt/spillway/bin|/etc/spillway)/(\S+)")
_STATE_DIRECTORY = re.compile(r"(?m)^#.*\nStateDirectory=spillway\nStateDirectoryMode=.*$")
# ProtectHome and PrivateTmp hide these folders from a service.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
AGENT_UNITS = ("spillway-firewall-boot.service", "spillway-firewall.service")


def commands_folder() -> Path:
    """Return the folder that has this install's commands."""
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    folders = [Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes]
    return next((folder for folder in folders if (folder / "spillway").exists()), folders[0])


def unit_text(name: str, folder: Path) -> str:
    """Return a shipped unit that runs this install's commands on the files in `folder`."""

    def moved(path: re.Match[str]) -> str:
        if path[1] == str(USUAL_FOLDER):
            # systemd expands variables in a command's arguments, but not in its program.
            return _quoted(folder / path[2]).replace("$", "$$")
        return _quoted(commands_folder() / path[2])

    return _USUAL_PATH.sub(moved, (PACKAGING / "systemd" / name).read_text())


def controller_unit(folder: Path, store: Path) -> str:
    text = unit_text("spillway.service", folder)
    if store.parent == USUAL_STORE.parent:
        return text
    writable = f"# The service can write only here.\nReadWritePaths={_quoted(store.parent)}"
    return _STATE_DIRECTORY.sub(lambda _: writable, text)


def is_hidden_from_services(path: Path) -> bool:
    return any(path.resolve().is_relative_to(each) for each in _HIDDEN)


def users_text() -> str:
    return (PACKAGING / "systemd/spillway.sysusers").read_text()


def firewall_files(folder: Path, *, routed: bool) -> dict[str, str]:
    """Return the files that set up a Linux firewall, other than the agent's config and token."""
    shipped = PACKAGING / ("firewall/router" if routed else "firewall")
    script = f"""\
#!/bin/sh
# Sets up Spillway's agent on a Linux firewall, and changes none of the firewall's own rules.
# Run it there as root, with the files whose names have "firewall" in this same folder.
set -eu
cd {shlex.quote(str(folder))}
install -D -m 644 firewall-modules.conf /etc/modules-load.d/spillway.conf
install -D -m 644 firewall-sysctl.conf /etc/sysctl.d/90-spillway.conf
systemctl restart systemd-modules-load systemd-sysctl
systemd-sysusers "$PWD/firewall.sysusers"
chown spillway-firewall firewall.token
{shlex.quote(str(commands_folder() / "spillway-firewall"))} check -c firewall.toml
install -m 644 {" ".join(AGENT_UNITS)} /etc/systemd/system
systemctl enable --now {" ".join(AGENT_UNITS)}
"""
    return {
        **{name: unit_text(name, folder) for name in AGENT_UNITS},
        "firewall-modules.conf": (shipped / "modules.conf").read_text(),
        "firewall-sysctl.conf": (shipped / "sysctl.conf").read_text(),
        "firewall-baseline.nft": (shipped / "ruleset.nft").read_text(),
        "firewall.sysusers": users_text(),
        "firewall-set-up.sh": script,
    }


def _quoted(path: Path) -> str:
    """Write a path as one word of a unit, in which no character has a special meaning."""
    text = str(path).replace("%", "%%")
    if re.fullmatch(r"[\w/.%+-]+", text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
