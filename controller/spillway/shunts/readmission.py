"""Which shunts may go on after a restart, or under a new config."""

from collections.abc import Iterable, Mapping

from spillway.api.messages import Action, Refusal
from spillway.config.load import Site
from spillway.config.schema import Config
from spillway.core import limits
from spillway.core.capabilities import Capabilities, check_switch
from spillway.core.shunts import Shunt
from spillway.store.database import StoreError


def check_blocks_have_domains(config: Config, shunts: Iterable[Shunt]) -> None:
    """Renaming a domain must not lift its blocks unnoticed."""
    for shunt in shunts:
        if shunt.request.action is Action.BLOCK and shunt.domain not in config.domains:
            raise StoreError(
                f"the store has blocks, such as {shunt.key}, in domain {shunt.domain}, which the "
                "config lacks; put it back, and remove its blocks before you drop or rename it"
            )


def check_room(site: Site, blocks: Mapping[str, int], short_before: Mapping[str, int]) -> None:
    """Refuse a config under which the default paths and the blocks' entries do not fit.

    Both mappings are by switch. A table that is already too full may stay as full.
    """
    for name, short in shortages(site, blocks).items():
        if short > max(0, short_before.get(name, 0)):
            raise StoreError(
                f"switches.{name}.max_entries: {site.config.switches[name].max_entries} is too "
                f"few: the default paths need {site.default_entry_counts[name]} entries, and the "
                f"blocks {blocks.get(name, 0)}; remove some blocks first"
            )


def shortages(site: Site, blocks: Mapping[str, int]) -> dict[str, int]:
    """By how many entries each switch's table is too small. Bypasses give way, and do not count."""
    return {
        name: site.default_entry_counts[name] + blocks.get(name, 0) - switch.max_entries
        for name, switch in site.config.switches.items()
    }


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
