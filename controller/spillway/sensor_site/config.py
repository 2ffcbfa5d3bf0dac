"""Write the config and the tokens of a site whose one domain is sensor-only."""

import os
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from spillway.api.tokens import new_token
from spillway.api.values import IPNetwork
from spillway.config.load import load

DOMAIN = "campus"
_HEADER = "# zeekctl writes this file at each start, from node.cfg and networks.cfg.\n"


def write_config(
    folder: Path, prefixes: Iterable[IPNetwork], sensors: Iterable[str], port: int
) -> Path:
    """Write spillway.toml and each client's NAME.token, or raise `ConfigError`. Tokens are kept."""
    roles = {"admin": "operator", "zeek": "client"} | dict.fromkeys(sensors, "sensor")
    for name in roles:
        if not (token := folder / f"{name}.token").exists():
            new = token.with_suffix(".new")
            with open(new, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(new_token() + "\n")
            new.replace(token)
    config = {
        "api": {"listen": f"127.0.0.1:{port}"},
        "domains": {DOMAIN: {"mode": "sensor-only", "local_prefixes": list(map(str, prefixes))}},
        "clients": {n: {"role": role, "token_file": f"{n}.token"} for n, role in roles.items()},
    }
    (path := folder / "spillway.toml").write_text(_HEADER + tomli_w.dumps(config))
    load(path)
    return path
