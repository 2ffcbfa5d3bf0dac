"""The checks of the controller: its config, its API, its store, its agents and its holds."""

import errno
import os
import time
from collections.abc import Iterator

from spillway.api.client import Unreachable
from spillway.api.holds import Target
from spillway.api.messages import Code, Refusal
from spillway.api.status import Status
from spillway.config.schema import Config
from spillway.doctor.facts import ON_CONTROLLER, USUAL_CONFIG, Answer, Facts
from spillway.doctor.findings import Finding, broken, ok, unknown

_RELOAD = "run `systemctl reload spillway`"


def config(facts: Facts) -> Iterator[Finding]:
    if facts.site:
        yield ok(f"{facts.config_path} is valid")
    elif facts.config_error is None:
        yield unknown(f"this host has no {USUAL_CONFIG}", ON_CONTROLLER)
    for line in str(facts.config_error or "").splitlines():
        # The controller's own user may be able to read what this one cannot.
        if os.strerror(errno.EACCES) in line:
            yield unknown(line, "run `spillway doctor` as root")
        elif facts.zeekctl_runs_all:
            yield broken(line, "run `zeekctl deploy`, which writes the file")
        else:
            yield broken(line, f"mend the file, and {_RELOAD}")


def api(facts: Facts) -> Iterator[Finding]:
    if facts.answer is None:
        yield unknown("its address is in the config", "give --url and --token-file")
    elif facts.answer.status:
        yield ok(f"version {facts.answer.status.version} answers at {facts.answer.login.url}")
    elif facts.zeekctl_runs_all and isinstance(facts.answer.error, Unreachable):
        yield broken(str(facts.answer.error), "look at `zeekctl status`, and run `zeekctl deploy`")
    else:
        yield failed_login(facts.answer, "--url, --token-file and --ca-file")


def failed_login(answer: Answer, settings: str) -> Finding:
    """Say why the controller gave no status. `settings` names where the login can be changed."""
    error, source = answer.error, answer.login.token_file or "the environment"
    if isinstance(error, Refusal) and error.code == Code.UNAUTHORIZED:
        return broken(
            f"the controller does not know the token from {source}",
            f"compare `spillway token digest FILE` with the controller's config, and {_RELOAD}",
        )
    if isinstance(error, ValueError | Refusal):
        return broken(str(error), f"correct {settings}, or the files that they name")
    return broken(str(error), f"look at `systemctl status spillway` there, and check {settings}")


def running_config(facts: Facts) -> Iterator[Finding]:
    if problem := facts.status.reload_problem:
        yield broken(
            "it failed, and the old config is in force: " + "; ".join(problem.splitlines()),
            f"mend the file, and {_RELOAD}",
        )
    elif facts.site is None:
        yield unknown("the last reload did not fail, but there is no file to compare with")
    elif changed := list(_differences(facts.site.config, facts.status)):
        yield broken(f"the file differs from what runs, in {', '.join(changed)}", _RELOAD)
    else:
        yield ok("the controller runs the file's switches, modes and sensors")


def standby(facts: Facts) -> Iterator[Finding]:
    if not (facts.answer and facts.answer.status and (election := facts.answer.status.election)):
        return
    if election.problem:
        yield broken(election.problem, "run `etcdctl endpoint health`, and check [etcd]")
        return
    for url in election.unreachable:
        yield broken(f"etcd does not answer at {url}", "start that member, or mend etcd.endpoints")
    for each in (each for each in election.controllers if each.problem):
        yield broken(f"{each.name}: {each.problem}", 'see "Run a standby" in the manual')
    if election.leader is None:
        yield broken("no controller leads", "try again in a few seconds, and read the log")
    elif ready := ", ".join(election.ready_standbys):
        yield ok(f"{election.leader} leads, and {ready} could take over")
    elif len(election.controllers) == 1:
        yield broken(f"{election.leader} has no standby", "start the other controller")


def _differences(config: Config, status: Status) -> Iterator[str]:
    for switch in status.switches:
        wanted = config.switches.get(switch.name)
        running = int(switch.dpid, 16), switch.max_entries
        if wanted is None or (wanted.dpid, wanted.max_entries) != running:
            yield f"switches.{switch.name}"
    for running_domain in status.domains:
        key, domain = f"domains.{running_domain.name}", config.domains.get(running_domain.name)
        if domain is None or domain.mode != running_domain.mode:
            yield key
            continue
        if domain.observe_only != running_domain.observe_only:
            yield f"{key}.observe_only"
        sensors = {g.name: {s.name: s.port for s in g.sensors} for g in running_domain.groups}
        if sensors != {name: group.sensors for name, group in domain.sensor_groups.items()}:
            yield f"{key}.sensor_groups"


def agents(facts: Facts) -> Iterator[Finding]:
    for domain in (each for each in facts.status.domains if each.mode == "science-dmz"):
        wanted = facts.site.config.domains.get(domain.name) if facts.site else None
        absent = [name for name, connected in domain.agents.items() if not connected]
        for name in absent:
            yield broken(
                f"agent {name} is not connected",
                "on the firewall, run `spillway-firewall check -c /etc/spillway/firewall.toml`, "
                "and look at `systemctl status spillway-firewall`",
            )
        if cluster := domain.cluster:
            members = (m.problem and f"{m.name}: {m.problem}" for m in cluster.members)
            for problem in filter(None, (cluster.problem, *members)):
                yield broken(problem, "see `spillway firewalls list`")
        if absent:
            continue
        if domain.agents:
            yield ok(f"connected: {', '.join(domain.agents)}")
        elif not domain.return_warning or (wanted and wanted.survives_return is False):
            yield ok(f"{domain.name} has no agent, and its config sets survives_return")
        elif wanted is None:
            yield unknown(f"in {domain.name}, {domain.return_warning}", ON_CONTROLLER)
        else:
            yield broken(
                f"in {domain.name}, {domain.return_warning}",
                'install the agent, or see "Use a firewall that is not Linux" in the manual',
            )


def store(facts: Facts) -> Iterator[Finding]:
    if problem := facts.status.store_problem:
        yield broken(
            f"it cannot be written: {problem}",
            "free some room on its disk, or put its file back, before the controller restarts",
        )
    else:
        yield ok("the controller can write to it")


def tasks(facts: Facts) -> Iterator[Finding]:
    for fault in facts.status.faults:
        yield broken(
            f"{fault.name} has failed: {fault.error}",
            "this is a bug; report it, with the traceback from `journalctl -u spillway`",
        )
    if not facts.status.faults:
        yield ok("none of the controller's background tasks has failed")


def holds(facts: Facts) -> Iterator[Finding]:
    for hold in facts.status.holds:
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(hold.until))
        detail = f"{hold.actor} holds {hold.target} until {until}"
        detail += f": {hold.reason}" if hold.reason else ""
        release = f"once its reason has passed, run `spillway hold release {hold.id}`"
        # A narrower hold is part of a working site.
        yield (broken if hold.target == str(Target()) else ok)(detail, release)
    if not facts.status.holds:
        yield ok("none is in force")


def mode(facts: Facts) -> Iterator[Finding]:
    for domain in facts.status.domains:
        if domain.observe_only:
            yield ok(
                f"{domain.name} is observe-only, so no shunt is installed yet",
                "once `spillway shunts history` looks right, delete observe_only and reload",
            )
        else:
            yield ok(f"{domain.name} installs shunts")
