"""Write a policy for the largest pairs of hosts, which shunts nothing until staff turn it on.

A hook vetoes the policies. `Spillway::disabled_policies` would not do, since a site's file of
options replaces that whole set, and would so turn them on.

Only addresses and numbers go into the script, and never a log's text.
"""

from collections.abc import Sequence
from ipaddress import ip_address

from rich.filesize import decimal

from spillway.estimate.result import Pair
from spillway.estimate.transfers import Thresholds

_HEAD = """\
# A starting policy from `spillway estimate`, for staff to review. It only observes.
# spillway.log gets a declined row with the code "hook" for each transfer that it would take.
# To turn a policy on, delete its line from spillway_observed_policies.
"""

_HOOK = """\
hook Spillway::approve(t: Spillway::Transfer, policy: string)
	{
	if ( policy in spillway_observed_policies )
		break;
	}
"""


def starting_policy(pairs: Sequence[Pair], limits: Thresholds) -> str:
    """Return a Zeek script, or "" if none of the pairs would have had a bypass."""
    named = {f"estimate-{n}": pair for n, pair in enumerate(pairs, 1) if pair.bypassed_bytes}
    if not named:
        return ""
    head = _HEAD
    if limits.threshold_bytes != Thresholds.threshold_bytes:
        # A redef would change the site's other policies too.
        head += (
            f"# The estimate assumed: redef Spillway::threshold_bytes = {limits.threshold_bytes};\n"
        )
    names = "".join(f'\t"{name}",\n' for name in named)
    policies = "".join(_policy(name, pair) for name, pair in named.items())
    return (
        f"{head}\n@load spillway\n\n"
        f"const spillway_observed_policies: set[string] = {{\n{names}}};\n\n{_HOOK}\n"
        f"redef Spillway::policies += {{\n{policies}}};\n"
    )


def _policy(name: str, pair: Pair) -> str:
    local, remote, servers = pair.server, pair.client, "local_ports"
    if pair.local == "client":
        local, remote, servers = remote, local, "remote_ports"
    doubt = "\t# conn.log does not say which host is local. This assumes the server.\n"
    ports = ", ".join(f'"{each}"' for each in pair.ports)
    return (
        f"\t# Large transfers: {pair.transfers:,}, with {decimal(pair.bytes)}.\n"
        f"{doubt * (pair.local == 'unknown')}"
        f'\t["{name}"] = Spillway::Policy(\n'
        f"\t\t$local_nets=set({_subnet(local)}),\n"
        f"\t\t$remote_nets=set({_subnet(remote)}),\n"
        f"\t\t${servers}=set({ports}),\n"
        "\t\t$scope=Spillway::SERVICE),\n"
    )


def _subnet(host: str) -> str:
    address = ip_address(host)
    return f"{address}/32" if address.version == 4 else f"[{address}]/128"
