"""Digests of a config's parts, by which controllers find where their configs differ."""

import hashlib
from collections.abc import Mapping, Set

from pydantic import BaseModel

from spillway.config.load import Site

# These keys may differ from host to host. The contents of the files are compared in their place.
_OF_THE_HOST = {"listen", "tls", "allow_plaintext", "token_file", "token_sha256", "ruleset"}


def digests_of(site: Site) -> dict[str, str]:
    """Return a digest of each part that the controllers of one site must agree on, by its key."""
    config, tokens = site.config, site.client_by_digest.items()
    parts: dict[str, object] = {"scipass": config.scipass, "api": config.api}
    for name, switch in config.switches.items():
        # A switch may reach each controller from another address.
        parts[f"switches.{name}"] = switch.model_copy(update={"address": None})
    for name, domain in config.domains.items():
        parts[f"domains.{name}"] = domain, site.rulesets.get(name)
    for name, client in config.clients.items():
        parts[f"clients.{name}"] = client, {digest for digest, owner in tokens if owner == name}
    return {k: hashlib.sha256(_spell(v).encode()).hexdigest()[:16] for k, v in parts.items()}


def differences(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


def _spell(value: object) -> str:
    """Write a value the same way in every process. Defaults are left out, as versions add keys."""
    if isinstance(value, BaseModel):
        value = {
            name: getattr(value, name)
            for name, field in type(value).model_fields.items()
            if name not in _OF_THE_HOST
            and getattr(value, name) != field.get_default(call_default_factory=True)
        }
    if isinstance(value, Mapping):
        value = set(map(_spell, value.items()))
    if isinstance(value, Set):
        value = sorted(map(_spell, value))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spell, value))}]"
    return str(value)
