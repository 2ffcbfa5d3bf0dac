"""Which shunts may go on after a restart, or under a new config."""

from spillway.api.messages import Action, Refusal
from spillway.config.schema import Config
from spillway.core import limits
from spillway.core.shunts import Shunt
from spillway.store.database import Record, StoreError


def check_blocks_have_domains(config: Config, records: list[Record]) -> None:
    """Renaming a domain must not lift its blocks unnoticed."""
    for shunt in (record.shunt for record in records if record.shunt):
        if shunt.request.action is Action.BLOCK and shunt.domain not in config.domains:
            raise StoreError(
                f"the store has blocks, such as {shunt.key}, in domain {shunt.domain}, which the "
                "config lacks; put it back, and remove its blocks before you drop or rename it"
            )


def why_not_restored(config: Config, shunt: Shunt, age: float) -> str | None:
    if shunt.lifetime is not None and age >= shunt.lifetime:
        return "reached its deadline while the controller was down"
    if age < 0 and shunt.action is not Action.BLOCK:
        return "the clock has gone back, so its time left is unknown"
    if shunt.request.feed:
        return "its reporter was not heard while the controller was down"
    return why_forbidden(config, shunt)


def why_forbidden(config: Config, shunt: Shunt) -> str | None:
    try:
        limits.readmit(config, shunt)
    except Refusal as refusal:
        return f"the config no longer allows it: {refusal.reason}"
    return None
