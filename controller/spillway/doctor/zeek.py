"""The checks of Zeek: its scripts, zeekctl's settings, its nodes' names and the bridge."""

import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from spillway.config.clients import Role
from spillway.doctor.controller import failed_login
from spillway.doctor.facts import ON_MANAGER, Facts
from spillway.doctor.findings import CannotLook, Finding, broken, ok, unknown
from spillway.explain.site_policy import Case, ask_policy
from spillway.explain.zeekctl import Installation, ZeekError

_DEPLOY = "run `zeekctl deploy`"
_SETTINGS = "spillway.url, spillway.token_file and spillway.ca_file in zeekctl.cfg"
# The bridge logs this once it has synchronised Zeek's shunts with the controller's.
_SYNCHRONISED = "in step"
_TAIL_BYTES = 8192


def scripts(facts: Facts) -> Iterator[Finding]:
    """Run the deployed scripts in a Zeek of their own, which reads no traffic."""
    deployed = facts.manager.deployed
    if not os.access(deployed.parent, os.X_OK) or (
        os.path.lexists(deployed) and not os.access(deployed / "site", os.R_OK)
    ):
        raise CannotLook(f"this user cannot read {deployed}", ON_MANAGER)
    if not deployed.is_dir():
        yield broken("zeekctl has deployed no scripts", _DEPLOY)
        return
    try:
        found = ask_policy(Case(at=time.time()))
    except ZeekError as error:
        remedy = f"install the package with zkg, put `@load packages` in local.zeek, and {_DEPLOY}"
        yield broken(str(error), remedy)
        return
    for problem in found.problems:
        yield broken(problem, "mend the file that it names")
    if names := sorted({decision.hosts_of for decision in found.decisions}):
        yield ok(f"the deployed scripts load the package, and the policies {', '.join(names)}")
    else:
        yield broken(
            "the deployed scripts load the package, but no policy bypasses or whitelists a host",
            f"add one to Spillway::policies in local.zeek, and {_DEPLOY}",
        )


def settings(facts: Facts) -> Iterator[Finding]:
    options, answer = facts.manager.options, facts.answer_to_zeek
    files = [f"spillway.{key}" for key in ("token_file", "ca_file") if key in options]
    if answer is None:
        yield broken(
            "spillway.url or spillway.token_file is not set, so Zeek only logs its decisions",
            "append the zeekctl.cfg that `spillway init` wrote to Zeek's own, or with no switch "
            f"set spillway.sensor_only = 1, and {_DEPLOY}",
        )
    elif facts.zeekctl_runs_all and answer.status is None:
        yield unknown("it runs the controller itself, and that has not answered")
    elif relative := [k for k in files if not Path(options[k.partition(".")[2]]).is_absolute()]:
        yield broken(f"{relative[0]} is a relative path", f"make it absolute, and {_DEPLOY}")
    elif os.path.lexists(token := str(answer.login.token_file)) and not os.access(token, os.R_OK):
        yield unknown(f"this user cannot read {token}", ON_MANAGER)
    elif answer.status is None:
        yield failed_login(answer, _SETTINGS)
    else:
        yield ok(f"its settings reach the controller at {answer.login.url}")


def node_names(facts: Facts) -> Iterator[Finding]:
    if not facts.switched:
        return
    try:
        nodes = facts.manager.sensor_nodes()
    except ZeekError as error:
        raise CannotLook(str(error)) from None
    sensors = [s for domain in facts.status.domains for g in domain.groups for s in g.sensors]
    names = {sensor.name for sensor in sensors}
    # A worker named NAME-1 counts as a process of the sensor NAME.
    stems = {n: n.rpartition("-")[0] if n.rpartition("-")[2].isdecimal() else n for n in nodes}
    strangers = [node for node, stem in stems.items() if not {node, stem} & names]
    # Spillway::sensor_name may give a node another name, and its sensor then has a load.
    unheard = [sensor.name for sensor in sensors if sensor.load is None]
    if strangers and unheard:
        yield broken(
            f"Zeek reports as {', '.join(strangers)}, but the config expects {', '.join(unheard)}",
            "rename the sensors in the controller's sensor_groups, and reload",
        )
    elif strangers:
        yield unknown(f"the controller has no sensor named {', '.join(strangers)}")
    else:
        yield ok(f"the controller has a sensor for each node: {', '.join(nodes)}")


def bridge(facts: Facts) -> Iterator[Finding]:
    if facts.zeek is not None:
        yield _local_bridge(facts.zeek)
        return
    status = facts.status
    if facts.site is None:
        raise CannotLook("without the config, it is not known which client is Zeek's", ON_MANAGER)
    clients = facts.site.config.clients.items()
    connected = [n for n, c in clients if c.role is Role.CLIENT and n in status.streams]
    loads = (s.load for domain in status.domains for g in domain.groups for s in g.sensors)
    if not connected:
        yield broken("no bridge is connected to the controller", ON_MANAGER)
    elif any(load is not None for load in loads):
        yield ok(f"{', '.join(connected)} is connected, and the sensors' reports arrive")
    else:
        yield unknown(f"{', '.join(connected)} is connected, but has sent no report", ON_MANAGER)


def _local_bridge(zeek: Installation) -> Finding:
    log = zeek.spool / "spillway-bridge.log"
    try:
        if not _is_locked(log.with_suffix(".pid")):
            return broken("zeekctl is not running it", f"{_DEPLOY}, and mend what that names")
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            last = file.read().decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        return unknown(f"cannot read {error.filename}: {error.strerror}", ON_MANAGER)
    if _SYNCHRONISED in last:
        return ok("it runs, and Zeek and the controller are synchronised")
    if not last:
        return unknown("it is starting", "try again in a few seconds")
    return broken(
        f"it is not synchronised, and last logged: {last}",
        f"look at `zeekctl status`; after a change to zeekctl.cfg, {_DEPLOY}",
    )


def _is_locked(pid_file: Path) -> bool:
    """Return whether the bridge runs. zeekctl's plugin has it keep its pid file locked."""
    try:
        with pid_file.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
