"""How a cluster and its members stand."""

from time import monotonic

from spillway.api.firewall import digest_of
from spillway.api.status import ClusterStatus, MemberStatus
from spillway.firewalls.cluster import ClusterManager
from spillway.firewalls.membership import State
from spillway.firewalls.replication import Fault


def cluster_status(manager: ClusterManager) -> ClusterStatus:
    config, shares, now = manager.config, manager.seating.shares(manager.domain), monotonic()
    members = []
    for name in config.members:
        beat = manager.membership.beat_of(name)
        problem = beat.problem if beat else "its agent has not connected"
        if (
            beat
            and not beat.hears_peers
            and config.level != "none"
            and manager.agents.keys() > {name}
        ):
            problem = problem or "its conntrackd hears no other member; check the link between them"
        faults = manager.replication().faults(name) if name in manager.agents else {}
        if unreached := ", ".join(peer for peer in faults if faults[peer] is Fault.CUT):
            problem = (
                problem or f"its state does not reach {unreached}; check the link between them"
            )
        members.append(
            MemberStatus(
                name=name,
                state=manager.membership.state(name, name in shares, now),
                share=shares.get(name, 0.0),
                slots=list(map(str, manager.seating.slots_of(name, manager.domain))),
                rate=manager.traffic.rates.get(name, 0.0),
                ruleset=beat.ruleset if beat else None,
                problem=problem,
            )
        )
    standby = min(config.standbys, len(members) - manager.wanted)
    return ClusterStatus(
        members=members,
        wanted_active=manager.wanted,
        wanted_standby=standby,
        need=manager.traffic.demand.need,
        ruleset=None if manager.ruleset is None else digest_of(manager.ruleset),
        problem=_problem(manager, members, standby),
    )


def _problem(manager: ClusterManager, members: list[MemberStatus], standby: int) -> str | None:
    if not (seated := manager.seated):
        fate = "dropped" if manager.config.when_all_fail == "closed" else "not filtered"
        return f"no member is in service, and traffic without a bypass is {fate}"
    if silent := [m.name for m in members if m.name in seated and m.state == State.SILENT]:
        return f"no heartbeat from {', '.join(silent)}, still in service for want of a better"
    if names := manager.cut_off():
        return (
            f"{', '.join(names)} is not in step with the others; a failure would lose connections"
        )
    if len(seated) < manager.wanted:
        return f"only {len(seated)} of {manager.wanted} members are active"
    if (ready := sum(member.state == State.STANDBY for member in members)) < standby:
        return f"only {ready} of {standby} standbys are ready"
    return None
