"""Convert NFShunt's JSON config into one config for the agent and one for the controller."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Annotated

import tomli_w
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from spillway.api.settings import ConfigError, describe_all, read_text
from spillway.api.tokens import new_token, token_digest
from spillway.api.values import IPNetwork, Seconds
from spillway_firewall.config import Config, Verdict

AGENT_TOKEN, ADMIN_TOKEN = "firewall.token", "admin.token"


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_Number = BeforeValidator(_reject_bool)
_SwitchPort = Annotated[int, _Number, Field(ge=1, le=0xFFFFFF00)]


class _Side(BaseModel):
    fast: _SwitchPort
    slow: _SwitchPort
    # NFShunt's manual and its sample config spell this key differently.
    physdevin: Annotated[
        int, _Number, Field(ge=0, le=15, validation_alias=AliasChoices("physdevin", "physdev"))
    ]


class _NFShunt(BaseModel):
    model_config = ConfigDict(extra="allow")

    ports: list[_Side]
    mark_actions: dict[str, Verdict]
    default_shunt_timeout: Annotated[Seconds, _Number] = 10
    default_block_timeout: Annotated[Seconds, _Number] = 10
    default_no_shunting: bool = True
    delete_flows_on_startup: bool = True
    delete_flows_on_shutdown: bool = True


@dataclass(frozen=True)
class Answers:
    """The facts that NFShunt's config lacks, which the operator gives as options."""

    local: Sequence[IPNetwork]
    wan_port: int | None
    dpid: int | None


@dataclass(frozen=True)
class Imported:
    agent: str
    controller: str
    notes: list[str]
    # The key is the name of the token's file.
    tokens: dict[str, str]


def convert(path: Path, answers: Answers) -> Imported:
    old = _read(path)
    lan, wan = _sides(path, old, answers)
    actions = dict(old.mark_actions)
    if Verdict.IGNORE not in actions.values():
        unused = (str(number) for number in range(16) if str(number) not in actions)
        actions |= dict.fromkeys(list(unused)[:1], Verdict.IGNORE)
    agent = {
        "token_file": AGENT_TOKEN,
        "lan_number": lan.physdevin,
        "wan_number": wan.physdevin,
        "shunt_idle_timeout": old.default_shunt_timeout,
        "block_idle_timeout": old.default_block_timeout,
        "mark_actions": {number: verdict.value for number, verdict in actions.items()},
    }
    try:
        Config.model_validate(agent)
    except ValidationError as error:
        raise ConfigError(path, *describe_all(error.errors())) from None
    tokens = {AGENT_TOKEN: new_token(), ADMIN_TOKEN: new_token()}
    digests = {name: token_digest(token).hex() for name, token in tokens.items()}
    controller = {
        "switches": {"border": {"dpid": f"{1 if answers.dpid is None else answers.dpid:016x}"}},
        "domains": {
            "campus": {
                "switch": "border",
                "lan": [{"port": lan.fast, "prefixes": list(map(str, answers.local))}],
                "wan_port": wan.fast,
                "firewall": {"lan_port": lan.slow, "wan_port": wan.slow},
            }
        },
        "clients": {
            "firewall": {"role": "firewall", "token_sha256": digests[AGENT_TOKEN]},
            "admin": {"role": "operator", "token_sha256": digests[ADMIN_TOKEN]},
        },
    }
    return Imported(tomli_w.dumps(agent), tomli_w.dumps(controller), _notes(old, answers), tokens)


def _read(path: Path) -> _NFShunt:
    try:
        return _NFShunt.model_validate(json.loads(read_text(path)))
    except ValidationError as error:
        raise ConfigError(path, *describe_all(error.errors())) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(path, f"not valid JSON: {error}") from None


def _sides(path: Path, old: _NFShunt, answers: Answers) -> tuple[_Side, _Side]:
    if len(old.ports) != 2:
        raise ConfigError(path, f"ports: has {len(old.ports)}, and a firewall here has two sides")
    ports = [port for side in old.ports for port in (side.fast, side.slow)]
    if len(set(ports)) < len(ports):
        raise ConfigError(path, f"ports: port {max(ports, key=ports.count)} is used twice")
    if old.ports[0].physdevin == old.ports[1].physdevin:
        raise ConfigError(path, "ports: both have the same physdevin; each needs its own")
    fast, faults = [side.fast for side in old.ports], []
    if not answers.local:
        faults.append(
            "the file does not say which addresses are local; give --local for each prefix"
        )
    if answers.wan_port not in fast:
        faults.append(
            f"the file does not say which side is the WAN; give --wan-port {fast[0]} or {fast[1]}"
        )
    for prefix in answers.local:
        if prefix.prefixlen == 0 or prefix.is_multicast or prefix.is_link_local:
            faults.append(f"--local {prefix} cannot be local; give the site's own unicast prefixes")
    for first, second in combinations(answers.local, 2):
        if first.version == second.version and first.overlaps(second):
            faults.append(f"--local {first} overlaps {second}; give each address once")
    if faults:
        raise ConfigError(path, *faults)
    lan, wan = sorted(old.ports, key=lambda side: side.fast == answers.wan_port)
    return lan, wan


def _notes(old: _NFShunt, answers: Answers) -> list[str]:
    notes = [
        f"{key}: this is not a key of NFShunt's, and is left out" for key in old.model_extra or ()
    ]
    if answers.dpid is None:
        notes.append("switches.border.dpid is 1 for now; set it to your switch's, or give --dpid")
    if old.delete_flows_on_startup:
        notes.append(
            "delete_flows_on_startup: Spillway leaves others' entries; clear NFShunt's once"
        )
    if old.delete_flows_on_shutdown:
        notes.append(
            "delete_flows_on_shutdown: the switch goes on forwarding without the controller"
        )
    if not old.default_no_shunting:
        notes.append("default_no_shunting: all traffic that has no shunt crosses the firewall")
    return notes
