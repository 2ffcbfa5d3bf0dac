"""Lists the generated parts of the manual, and puts them into the pages."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from manual import api, commands, enums, settings, zeek
from spillway.api.messages import Code
from spillway.api.status import MismatchCode
from spillway.cli.main import main as spillway
from spillway.config.clients import Role
from spillway.config.schema import Config
from spillway.http.routing import HTTP_STATUS
from spillway.model.reasons import EndCode
from spillway_bridge.cli import main as spillway_bridge
from spillway_firewall.cli import main as spillway_firewall
from spillway_firewall.config import Config as AgentConfig
from spillway_lab.config import guide_config
from spillway_lab.topologies import TOPOLOGIES
from spillway_sensor.cli import main as spillway_sensor

REPOSITORY = Path(__file__).parents[2]
PAGES = sorted((REPOSITORY / "docs").rglob("*.md"))
MARKED = re.compile(r"(?ms)^<!-- generated: ([^\n]+) -->\n.*?^<!-- end of generated text -->$")

# Each of these has its own table of keys. A key goes into the longest one that it begins with.
_SECTIONS = (
    "",
    "switches.NAME.",
    "domains.NAME.",
    "domains.NAME.sensor_groups.NAME.",
    "domains.NAME.balancer.",
    "domains.NAME.standing_bypasses.NAME.",
    "domains.NAME.cluster.",
    "domains.NAME.links.NAME.",
    "clients.NAME.",
    "scipass.",
    "etcd.",
)
# These Zeek types are described on the page of the policy language.
_POLICY_TYPES = ("Spillway::Policy", "Spillway::Info", "Spillway::Status")


def _config_of(topology: str) -> str:
    return f"```toml\n{guide_config(topology)}```"


PARTS: dict[str, Callable[[], str]] = {
    "spillway": partial(commands.describe, "spillway", spillway),
    "spillway-bridge": partial(commands.describe, "spillway-bridge", spillway_bridge),
    "spillway-firewall": partial(commands.describe, "spillway-firewall", spillway_firewall),
    "spillway-sensor": partial(commands.describe, "spillway-sensor", spillway_sensor),
    **{f"keys {each}*": partial(settings.describe, Config, each, _SECTIONS) for each in _SECTIONS},
    "agent's keys": partial(settings.describe, AgentConfig, "", [""]),
    **{f"config {name}": partial(_config_of, name) for name in TOPOLOGIES},
    "roles": partial(enums.describe, Role, "Role"),
    "end codes": partial(enums.describe, EndCode, "Code"),
    "mismatch codes": partial(enums.describe, MismatchCode, "Code"),
    "refusal codes": partial(enums.describe, Code, "Code", HTTP_STATUS),
    "routes": api.routes,
    "messages": api.messages,
    "metrics": api.metrics,
    "Zeek's settings": zeek.settings,
    "Zeek's types": partial(zeek.types, but=_POLICY_TYPES),
    **{name: partial(zeek.members, name) for name in _POLICY_TYPES},
    "the bridge's events": partial(zeek.globals_matching, r".*_v\d+"),
    "Zeek's other globals": partial(zeek.globals_matching, r"(?!.*_v\d+$).*"),
}


def regenerated(page: str) -> str:
    """Return a page's text with each generated part as the code now gives it."""

    def part(marked: re.Match[str]) -> str:
        name = marked[1]
        return f"<!-- generated: {name} -->\n\n{PARTS[name]()}\n\n<!-- end of generated text -->"

    return MARKED.sub(part, page)
