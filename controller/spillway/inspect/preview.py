"""What a new config would change in the switches' tables, and which shunts it would end."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from spillway.api.client import Client
from spillway.api.inspection import EntryView, TableView
from spillway.api.messages import ShuntView
from spillway.api.status import SwitchStatus
from spillway.api.values import Outbound
from spillway.app.controller import Controller
from spillway.config.load import Site
from spillway.inspect import tracer
from spillway.inspect.rehearsal import rehearse
from spillway.model.shunt import Key
from spillway.shunts import views
from spillway.shunts.readmission import check_room


class Change(EntryView):
    actions_before: str


class Changes(Outbound):
    added: list[EntryView]
    changed: list[Change]
    removed: list[EntryView]
    unchanged: int


class Ending(Outbound):
    shunt: ShuntView
    reason: str


class Preview(Outbound):
    switches: dict[str, Changes]
    ending: list[Ending]
    warnings: list[str]


class Present(NamedTuple):
    """How things stand under the old config. Switches are known by their datapath ids."""

    names: dict[str, str]
    tables: dict[str, TableView]
    switches: dict[str, SwitchStatus]
    shunts: list[ShuntView]


async def present_of_controller(client: Client) -> Present:
    switches = (await client.status()).switches
    return Present(
        {switch.dpid: switch.name for switch in switches},
        {switch.dpid: await client.table(switch.name) for switch in switches},
        {switch.dpid: switch for switch in switches},
        await client.shunts(),
    )


async def present_of_store(site: Site) -> Present:
    async with rehearse(site) as (controller, _, _):
        shunts = [views.live_view(live) for live in controller.shunts.live.values()]
        return Present(_names(site), await _tables(controller), {}, shunts)


async def preview(site: Site, present: Present) -> Preview:
    names = _names(site)
    known = {name: present.switches[d] for d, name in names.items() if d in present.switches}
    async with rehearse(site, known) as (controller, store, found):
        check_room(site, controller.switches, {})
        tables, ending = await _tables(controller), []
        # Shunts come and go between the readings. Only those that all of them show are compared.
        steady = {key for view in present.tables.values() for e in view.entries for key in e.shunts}
        steady &= {f"{shunt.client}/{shunt.id}" for shunt in present.shunts}
        for shunt in present.shunts:
            if (key := Key(shunt.client, shunt.id)) in controller.shunts.live:
                continue
            if (record := store.find(key)) is None:
                ending.append(Ending(shunt=shunt, reason=f"the store {site.store_path} lacks it"))
            elif key in found:
                ending.append(Ending(shunt=shunt, reason=record.end_reason))
            else:
                steady.discard(str(key))
    nothing = TableView(entries=[])
    return Preview(
        switches={
            name: _compare(
                _steady(present.tables.get(dpid, nothing), steady), _steady(tables[dpid], steady)
            )
            for dpid, name in names.items()
        },
        ending=ending,
        warnings=[
            f"switch {name} ({dpid}) is not in the new config; nothing will remove its entries"
            for dpid, name in present.names.items()
            if dpid not in names
        ],
    )


def _names(site: Site) -> dict[str, str]:
    return {f"{switch.dpid:016x}": name for name, switch in site.config.switches.items()}


async def _tables(controller: Controller) -> dict[str, TableView]:
    return {
        dpid: await tracer.table_view(controller, controller.switches[name])
        for dpid, name in _names(controller.site).items()
    }


def _steady(table: TableView, shunts: Set[str]) -> dict[str, EntryView]:
    return {e.match: e for e in table.entries if not e.shunts or not shunts.isdisjoint(e.shunts)}


def _compare(before: Mapping[str, EntryView], after: Mapping[str, EntryView]) -> Changes:
    kept = sorted(before.keys() & after.keys())
    changed = [
        Change(**after[match].model_dump(), actions_before=before[match].actions)
        for match in kept
        # As in reconciliation, the order of the outputs does not count.
        if sorted(before[match].actions.split(",")) != sorted(after[match].actions.split(","))
    ]
    # No group is ever deleted.
    gone = (before[match] for match in sorted(before.keys() - after.keys()))
    return Changes(
        added=[after[match] for match in sorted(after.keys() - before.keys())],
        changed=changed,
        removed=[entry for entry in gone if entry.purpose != "group"],
        unchanged=len(kept) - len(changed),
    )
