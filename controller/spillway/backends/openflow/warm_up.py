"""Make the templates of the usual bypasses at start, or the first transfer would wait for them."""

from ipaddress import ip_address

from spillway.api.messages import Action, Flow, ShuntRequest
from spillway.backends.openflow.shunt_entries import guard_of, shunt_entries
from spillway.backends.openflow.v1_3 import OpenFlow13
from spillway.config.schema import Config
from spillway.model.shunt import Key, Shunt

# Nothing is sent, and a template serves every address. These cannot be local.
_REMOTE = {4: ip_address("224.0.0.1"), 6: ip_address("ff02::1")}
# Early bypasses in each direction, and an exact one.
_PORTS = (None, 1), (1, None), (1, 1)


def warm_up(config: Config) -> None:
    dialect = OpenFlow13()
    for name, domain in config.domains.items():
        if domain.cluster is not None:
            # Its entries have outputs that only the table knows.
            continue
        group = min(domain.enabled_groups, default=None)
        tcp_flags = config.switches[domain.switch].tcp_flags is not False
        for version, prefix in {prefix.version: prefix for prefix in domain.prefixes}.items():
            near, far = prefix.network_address, _REMOTE[version]
            for orig_p, resp_p in _PORTS:
                flow = Flow(proto="tcp", orig_h=near, orig_p=orig_p, resp_h=far, resp_p=resp_p)
                request = ShuntRequest(action=Action.BYPASS, match=flow)
                shunt = Shunt(Key("", ""), request, name, group, 0.0, None, None)
                for entry in shunt_entries(shunt, domain, tcp_flags=tcp_flags):
                    for each in (entry, guard_of(entry) or entry):
                        dialect.add(1, each, 0)
                        dialect.delete(1, each.cookie, each.place)
