"""Which shunts may go on after a restart, or under a new config."""

from collections.abc import Iterable, Mapping

from spillway.api.messages import Action, Refusal
from spillway.backends.openflow.switch import Switch
from spillway.config.load import Site
from spillway.config.schema import Config
from spillway.interfaces.store import StoreError
from spillway.model.capabilities import Capabilities, check_switch
from spillway.model.shunt import Shunt
from spillway.shunts import limits


def check_blocks_have_domains(config: Config, shunts: Iterable[Shunt]) -> None:
    """Renaming a domain must not lift its blocks unnoticed."""
    for shunt in shunts:
        if shunt.request.action is Action.BLOCK and shunt.domain not in config.domains:
            raise StoreError(
                f"the store has blocks, such as {shunt.key}, in domain {shunt.domain}, which the "
                "config lacks; put it back, and remove its blocks before you drop or rename it"
            )


def check_room(site: Site, switches: Mapping[str, Switch], before: Mapping[str, Switch]) -> None:
    """Refuse a config under which the default paths and the blocks do not fit.

    Bypasses give way, and do not count. A table that was too full `before` may stay as full.
    """
    for name, switch in switches.items():
        tolerated = max(0, before[name].table.shortage) if name in before else 0
        if switch.table.shortage > tolerated:
            raise StoreError(
                f"switches.{name}.max_entries: {switch.config.max_entries} is too few: the default "
                f"paths need {site.default_entry_counts[name]} entries, and the blocks "
                f"{switch.table.block_entries}; remove some blocks first"
            )


def why_not_restored(config: Config, shunt: Shunt, age: float) -> str | None:
    if shunt.lifetime is not None and age >= shunt.lifetime:
        return "reached its deadline while the controller was down"
    if age < 0 and shunt.action is not Action.BLOCK:
        return "the clock has gone back, so its time left is unknown"
    if shunt.request.feed:
        return "its reporter was not heard while the controller was down"
    return why_forbidden(config, shunt, Capabilities())


def why_forbidden(config: Config, shunt: Shunt, found: Capabilities) -> str | None:
    try:
        limits.readmit(config, shunt)
        if shunt.action is not Action.BLOCK:
            check_switch(shunt, config.switches[config.domains[shunt.domain].switch], found)
    except Refusal as refusal:
        return f"the config no longer allows it: {refusal.reason}"
    return None
