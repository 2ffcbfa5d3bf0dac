"""The optional features of OpenFlow that Spillway uses where a switch has them."""

from dataclasses import dataclass

from spillway.api.messages import Action, Code, Prefix, Refusal
from spillway.model.shunt import Shunt
from spillway.model.topology import SwitchConfig


@dataclass(frozen=True)
class Capabilities:
    """What a switch can do. It is assumed to do everything until it has been tried."""

    ipv6: bool = True
    tcp_flags: bool = True
    port_masks: bool = True
    groups: bool = True
    # Whether it can change MAC addresses, VLANs and the TTL. Only a config that needs it tries.
    rewrites: bool = True

    def allowed_by(self, config: SwitchConfig) -> "Capabilities":
        """Return these capabilities, less those that the config turns off."""
        return Capabilities(
            self.ipv6,
            self.tcp_flags and config.tcp_flags is not False,
            # Room is kept for one entry a port only if the config does not count on masks.
            self.port_masks if config.port_masks is None else config.port_masks,
            self.groups and config.groups is not False,
            self.rewrites,
        )


def check_switch(shunt: Shunt, config: SwitchConfig, found: Capabilities) -> None:
    """Refuse a shunt that this switch cannot carry out, or not safely."""
    match, able = shunt.request.match, found.allowed_by(config)
    version = match.prefix.version if isinstance(match, Prefix) else match.orig_h.version
    if version == 6 and not able.ipv6:
        raise Refusal(Code.FORBIDDEN, "the switch speaks OpenFlow 1.0, which cannot match IPv6")
    if shunt.request.service and not able.tcp_flags:
        raise Refusal(
            Code.TOO_WIDE,
            "the switch cannot match TCP flags, so a service's handshakes would take its shunt",
        )
    if isinstance(match, Prefix) or shunt.action is not Action.BYPASS:
        return
    if shunt.crossings and not able.rewrites:
        raise Refusal(
            Code.FORBIDDEN,
            "the switch cannot rewrite MAC addresses and the TTL, as the routing firewall does",
        )
    if match.proto == "tcp" and not able.tcp_flags:
        if not config.allow_syn:
            raise Refusal(
                Code.FORBIDDEN,
                "the switch does not match TCP flags, so a new connection could open through this "
                "bypass; the switch's allow_syn accepts that risk",
            )
        if match.open_ports:
            raise Refusal(Code.TOO_WIDE, "the switch cannot match TCP flags; name both ports")
