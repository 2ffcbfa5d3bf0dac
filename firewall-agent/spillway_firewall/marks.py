"""NFShunt's layout of the connection mark, and the shunt that a mark asks for."""

from typing import NamedTuple

from spillway.api.messages import Action
from spillway_firewall.config import Config, Verdict
from spillway_firewall.connections import CLOSED, HALF_CLOSED, PROTOCOLS, Entry


class MarkField(NamedTuple):
    """A four-bit field of the mark, and the flag that says that it is set."""

    flag: int
    shift: int

    @property
    def mask(self) -> int:
        return self.flag | 0xF << self.shift

    def bits(self, number: int) -> int:
        return self.flag | number << self.shift

    def read(self, mark: int) -> int | None:
        return mark >> self.shift & 0xF if mark & self.flag else None


IN_PORT, OUT_PORT, ACTION = MarkField(1 << 30, 24), MarkField(1 << 29, 20), MarkField(1 << 28, 16)


class Declined(Exception):
    """The mark asks for a shunt that cannot be installed. The message says why."""


def asked_for(mark: int, config: Config) -> Action | None:
    """Return the action that a mark asks for, if any. Raise `Declined` if it is unknown."""
    if (number := ACTION.read(mark)) is None:
        return None
    if (verdict := config.mark_actions.get(number)) is None:
        known = ", ".join(f"{n} ({each})" for n, each in config.mark_actions.items())
        raise Declined(
            f"mark {mark:#010x} has action {number}, and mark_actions has only {known}; "
            "add it there, or correct the rule"
        )
    return {Verdict.SHUNT: Action.BYPASS, Verdict.BLOCK: Action.BLOCK}.get(verdict)


def is_due(entry: Entry, action: Action, config: Config) -> bool:
    """Return whether a connection should get its shunt now. Raise `Declined` if it never can."""
    ports = IN_PORT.read(entry.mark), OUT_PORT.read(entry.mark)
    if None in ports:
        raise Declined(
            f"mark {entry.mark:#010x} names no input or no output port; "
            "load the marking rules that `spillway-firewall rules` prints"
        )
    if set(ports) != {config.lan_number, config.wan_number}:
        raise Declined(
            f"mark {entry.mark:#010x} has ports {ports[0]} and {ports[1]}, but lan_number and "
            f"wan_number are {config.lan_number} and {config.wan_number}; make them agree"
        )
    if entry.key.proto not in PROTOCOLS:
        raise Declined("the connection is neither TCP nor UDP; name a protocol in the rule")
    if entry.zone:
        raise Declined(
            f"the connection is in conntrack zone {entry.zone}, and the agent serves only zone 0"
        )
    if entry.translated:
        raise Declined("the connection is under NAT, which the switch would not do for it")
    if entry.state in CLOSED or entry.state in HALF_CLOSED:
        return False
    # A bypass waits for the handshake, because no connection may open through one.
    return action is Action.BLOCK or entry.established
