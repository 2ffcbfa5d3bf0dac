"""The check of the sensors' XDP filters, in a sensor-only domain."""

from collections.abc import Iterator

from spillway.doctor.facts import Facts
from spillway.doctor.findings import Finding, broken, ok, unknown
from spillway.model.units import format_rate

_QUIET = "try again; if it stays so, check the tap"


def filters(facts: Facts) -> Iterator[Finding]:
    log = "zeekctl status" if facts.zeekctl_runs_all else "systemctl status spillway-sensor"
    for each in (found for domain in facts.status.domains for found in domain.filters):
        name = f"{each.name} ({', '.join(each.interfaces)})"
        if each.state == "disconnected":
            yield broken(f"the agent of {each.name} is not connected", f"`{log}` names the cause")
        elif each.state != "ready" or each.passed is None or each.dropped is None:
            yield unknown(f"{name} has only just connected", "try again in a few seconds")
        elif not each.passed + each.dropped:
            yield unknown(f"{name} is ready, but had no frame in the last second", _QUIET)
        else:
            passed, dropped = format_rate(each.passed), format_rate(each.dropped)
            yield ok(f"{name} passes {passed}b/s to Zeek, and keeps {dropped}b/s from it")
