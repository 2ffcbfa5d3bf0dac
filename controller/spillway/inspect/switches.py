"""Look into the OpenFlow back end of a running controller: its switches, tables and entries."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain

from spillway.api.queries import EntryView, TableView
from spillway.app.controller import Controller
from spillway.backends.openflow.actions import deliveries
from spillway.backends.openflow.backend import OpenFlowBackend
from spillway.backends.openflow.default_paths import default_entries
from spillway.backends.openflow.entries import HANDSHAKE_IN, HANDSHAKE_OUT, PROTOCOLS, Band, Entry
from spillway.backends.openflow.switch import Switch as Switch
from spillway.backends.openflow.table import Table
from spillway.inspect.flow_text import actions_text, buckets_text, group_text, match_text
from spillway.model.shunt import Key
from spillway.util.tasks import in_batches


def openflow(controller: Controller) -> OpenFlowBackend:
    assert isinstance(controller.backend, OpenFlowBackend)
    return controller.backend


def entries_of(table: Table) -> list[Entry]:
    return [wanted.entry for cookie in table.cookies() if (wanted := table.wanted(cookie))]


def keys_on(table: Table, entry: Entry) -> list[Key]:
    return [claim.key for claim in table.claims_on(entry.cookie)]


async def table_view(controller: Controller, switch: Switch) -> TableView:
    """List a table as it is at the call, less the entries of shunts that are not yet confirmed."""
    table, confirmed = switch.table, set(controller.shunts.active)
    found = [
        EntryView(
            match=group_text(group, ports),
            actions=" or ".join(buckets_text(ports)),
            purpose="group",
            shunts=[],
        )
        for group, ports in (table.groups.items() if switch.capabilities.groups else ())
    ]
    claimed = [(entry, keys_on(table, entry)) for entry in entries_of(table)]
    async for batch in in_batches(claimed, 500):
        for entry, claims in batch:
            if (keys := [key for key in claims if key in confirmed]) or not claims:
                found.append(entry_view(entry, keys))
    return TableView(entries=found)


def entry_view(entry: Entry, keys: list[Key]) -> EntryView:
    return EntryView(
        match=match_text(entry),
        actions=actions_text(entry),
        purpose=_purpose_of(entry, bool(keys)),
        shunts=[str(key) for key in keys],
    )


def _purpose_of(entry: Entry, is_claimed: bool) -> str:
    band = entry.band
    if is_claimed and band < Band.BYPASS:
        return "default path beside a routed bypass"
    if entry.priority in (HANDSHAKE_IN, HANDSHAKE_OUT):
        return "default path of a transfer node's handshakes"
    if band is Band.OTHER_VLANS:
        return "VLANs that the config does not name"
    if band is Band.STANDING:
        return "standing bypass" if entry.counts_as else "exception to a standing bypass"
    if band is Band.CATCH_ALL or band is Band.ASSIGNMENT:
        return "default path"
    if band is Band.LOCAL:
        return "local traffic"
    name = band.name.lower().replace("_", " ")
    return name if entry.counts_as else f"fragments beside a {name}"


def scipass_switch(switch: Switch, hidden_ports: Container[int]) -> dict[str, object]:
    """Describe a connected switch in the shape that SciPass gave."""
    assert switch.connection is not None
    ports = [
        {
            "port_no": port.number,
            "mac_addr": port.mac,
            "name": port.name,
            "config": port.config,
            "state": port.state,
            "curr": port.current,
            "advertised": port.advertised,
            "supported": port.supported,
            "peer": port.peer,
        }
        for port in sorted(filter(None, switch.connection.ports.values()))
        if port.number not in hidden_ports
    ]
    dpid, address = f"{switch.config.dpid:016x}", str(switch.connection.address)
    return {"dpid": dpid, "address": address, "is_active": switch.ready, "ports": ports}


def scipass_entries(
    controller: Controller, domain: str, shunts: Iterable[Key], *, default_paths: bool
) -> Iterator[dict[str, object]]:
    """Yield each entry of these shunts once, in the shape that SciPass gave."""
    if (attached := openflow(controller).domains.get(domain)) is None:
        return
    shunts, enforcers = list(shunts), attached.enforcer.parts
    for switch, steering in attached.steering.parts.items():
        paths = default_entries(steering.domain, steering.coverage) if default_paths else []
        claims, seen = filter(None, map(enforcers[switch].claims.get, shunts)), set[int]()
        for cookie in chain(
            (e.cookie for e in paths), (c for each in claims for c in each.entries)
        ):
            # The switch may be unable to match an entry, or the entry may have gone meanwhile.
            if cookie not in seen and (wanted := switch.table.wanted(cookie)):
                seen.add(cookie)
                yield _scipass_entry(switch, wanted.entry)


def _scipass_entry(switch: Switch, entry: Entry) -> dict[str, object]:
    match = entry.match
    transport = "udp" if match.proto == PROTOCOLS["udp"] else "tcp"
    header = {
        "phys_port": match.in_port,
        "multicast": match.multicast,
        "dl_vlan": match.vlan,
        "dl_dst": match.eth_dst,
        "dl_type": match.eth_type,
        "nw_src": match.src and str(match.src),
        "nw_dst": match.dst and str(match.dst),
        "nw_proto": match.proto,
        # SciPass repeated whichever spelling it was sent, so a script may look for either.
        "tp_src": match.src_port,
        "tp_dst": match.dst_port,
        f"{transport}_src": match.src_port,
        f"{transport}_dst": match.dst_port,
        "icmpv6_type": match.icmpv6_type,
        "tcp_flags": match.tcp_flags and str(match.tcp_flags),
    }
    ports = deliveries(entry.outputs, match.in_port, match.vlan, switch.table.groups)
    return {
        "dpid": f"{switch.config.dpid:016x}",
        "header": {field: value for field, value in header.items() if value is not None},
        "actions": [{"type": "output", "port": str(port)} for port, _ in ports],
        "priority": entry.priority,
    }
