"""Configs and requests to test with."""

import json
import tomllib
from pathlib import Path

from spillway.api.messages import Action, Flow, Prefix, ShuntRequest
from spillway.config.schema import Config

REPOSITORY = Path(__file__).parents[2]
CLIENTS = ("admin", "zeek", "other", "viewer")

TOML = """
[switches.border]
dpid = "01"

[domains.campus]
switch = "border"
lan = [
    { port = 1, prefixes = ["192.0.2.0/25", "2001:db8:1::/49"] },
    { port = 2, prefixes = ["192.0.2.128/25"] },
]
wan_port = 3
firewall = { lan_port = 4, wan_port = 5 }
sensor_groups.a.sensors = { zeek-1 = 6, suricata-1 = 8 }
sensor_groups.b.sensors = { zeek-2 = 7 }

[clients.admin]
role = "operator"
token_file = "admin.token"

[clients.zeek]
token_file = "zeek.token"

[clients.other]
token_file = "other.token"
actions = ["bypass", "block"]

[clients.viewer]
role = "reader"
token_file = "viewer.token"
"""

INLINE = TOML.replace("firewall = { lan_port = 4, wan_port = 5 }", 'mode = "inline"')
PASSIVE = (
    TOML[: TOML.index("lan = [")]
    + 'mode = "passive"\ntap_ports = [1, 3]\nlocal_prefixes = ["192.0.2.0/24", "2001:db8:1::/49"]\n'
    + TOML[TOML.index("sensor_groups.a") :]
)

SENSORS = "sensor-1", "sensor-2"
SENSOR_ONLY = (
    '[domains.campus]\nmode = "sensor-only"\nlocal_prefixes = ["192.0.2.0/24", "2001:db8:1::/49"]\n'
    + TOML[TOML.index("[clients.admin]") :]
    + "".join(f'[clients.{n}]\nrole = "sensor"\ntoken_file = "{n}.token"\n' for n in SENSORS)
)

MEMBERS = ["fw1", "fw2", "fw3", "fw4"]
CLUSTER = (
    TOML.replace("firewall = { lan_port = 4, wan_port = 5 }", "")
    + "[domains.campus.cluster]\n"
    + "".join(
        f"members.{name} = {{ lan_port = {20 + n}, wan_port = {30 + n}, "
        f'address = "10.0.0.{n + 1}" }}\n'
        for n, name in enumerate(MEMBERS)
    )
    + "".join(
        f'[clients.{name}]\nrole = "firewall"\ntoken_sha256 = "{name[-1] * 64}"\n'
        for name in MEMBERS
    )
)

SECOND_DOMAIN = """
[domains.annex]
switch = "border"
lan = [{ port = 11, prefixes = ["203.0.113.0/24"] }]
wan_port = 12
firewall = { lan_port = 13, wan_port = 14 }
sensor_groups.only.sensors = { zeek-3 = 15 }
"""


def token_of(client):
    return f"{client}-token-0123456789abcdef"


def with_keys(toml, table, keys):
    """Return the TOML with more keys in one of its tables."""
    assert f"[{table}]\n" in toml
    return toml.replace(f"[{table}]\n", f"[{table}]\n{keys}\n")


def without_flags(toml=TOML):
    return with_keys(toml, "switches.border", "tcp_flags = false")


def with_early_bypass(toml=TOML):
    return with_keys(toml, "domains.campus", "early_bypass = true")


EARLY = with_early_bypass()
LARGE = with_keys(TOML, "switches.border", "max_entries = 100000")


def config(toml=TOML):
    return Config.model_validate(tomllib.loads(toml))


def write_site(folder, toml=TOML):
    for client in (*CLIENTS, *SENSORS):
        (folder / f"{client}.token").write_text(token_of(client) + "\n")
    (folder / "spillway.toml").write_text(toml)
    return folder / "spillway.toml"


def flow(
    orig_p=40000, resp_p=50000, orig_h="192.0.2.10", resp_h="198.51.100.20", proto="tcp", vlan=None
):
    return Flow(proto=proto, orig_h=orig_h, orig_p=orig_p, resp_h=resp_h, resp_p=resp_p, vlan=vlan)


def bypass(match=None, **options):
    return ShuntRequest(action=Action.BYPASS, match=match or flow(), **options)


def whitelist(match=None, **options):
    return ShuntRequest(action=Action.WHITELIST, match=match or flow(), **options)


def block(match="198.51.100.66", **options):
    match = Prefix(prefix=match) if isinstance(match, str) else match
    return ShuntRequest(action=Action.BLOCK, match=match, **options)


def with_standing(toml=TOML, name="perfsonar", **keys):
    """Return the TOML with a standing bypass in the domain `campus`."""
    keys = {"host": "192.0.2.10", "proto": "tcp", "ports": ["5201-5210"]} | keys
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    return f"{toml}\n[domains.campus.standing_bypasses.{name}]\n{lines}"
