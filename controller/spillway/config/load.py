"""Read a config file and the tokens and certificates that it names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from spillway.api.firewall import MAX_RULESET
from spillway.api.settings import BadKey, ConfigError, read_settings, read_text
from spillway.api.tokens import read_token, token_digest
from spillway.config.etcd import EtcdAccess, read_access
from spillway.config.listening import Endpoint, read_endpoint
from spillway.config.schema import Config


class ConfigConflict(Exception):
    """A valid config cannot be taken up, given the devices, the store or the running config."""


@dataclass(frozen=True)
class Site:
    """A checked config, with the files that it refers to resolved."""

    config: Config
    store_path: Path
    client_by_digest: Mapping[bytes, str]
    # The rules for each cluster's members, by domain.
    rulesets: Mapping[str, str] = field(default_factory=dict)
    # The listeners that are enabled, by the name of their section.
    endpoints: Mapping[str, Endpoint] = field(default_factory=dict)
    etcd: EtcdAccess | None = None


def load(path: Path) -> Site:
    config = read_settings(path, Config)
    try:
        site = Site(
            config,
            store_path=_store_path(config, path.parent),
            client_by_digest=_read_tokens(config, path.parent),
            rulesets=_read_rulesets(config, path.parent),
            endpoints=_read_endpoints(config, path.parent),
        )
        if config.etcd is None:
            return site
        access = read_access(config.etcd, config.api, site.endpoints["api"], path.parent)
        return replace(site, etcd=access)
    except BadKey as error:
        raise ConfigError(path, f"{error.key}: {error}") from None


def _store_path(config: Config, folder: Path) -> Path:
    path = folder / config.store.path
    try:
        if not path.parent.is_dir():
            raise BadKey("store.path", f"the folder {path.parent} does not exist; create it")
        if path.is_dir():
            raise BadKey("store.path", f"{path} is a folder; name a file in it")
    except OSError as error:
        raise BadKey("store.path", f"cannot be used: {error.strerror}") from None
    return path


def _read_tokens(config: Config, folder: Path) -> dict[bytes, str]:
    clients: dict[bytes, str] = {}
    for name, client in config.clients.items():
        digests = set(client.token_sha256 or ())
        if client.token_file is not None:
            try:
                digests.add(token_digest(read_token(folder / client.token_file)))
            except ValueError as error:
                raise BadKey(f"clients.{name}.token_file", str(error)) from None
        for digest in digests:
            if (owner := clients.setdefault(digest, name)) != name:
                raise BadKey(
                    f"clients.{name}", f"has the same token as {owner}; each needs its own"
                )
    return clients


def _read_endpoints(config: Config, folder: Path) -> dict[str, Endpoint]:
    sections = {"openflow": config.openflow, "api": config.api, "scipass": config.scipass}
    if not config.switches:
        del sections["openflow"]
    return {n: read_endpoint(n, each, folder) for n, each in sections.items() if each.listens}


def _read_rulesets(config: Config, folder: Path) -> dict[str, str]:
    rulesets = {}
    for name, domain in config.domains.items():
        if domain.cluster and domain.cluster.ruleset:
            key = f"domains.{name}.cluster.ruleset"
            try:
                text = read_text(folder / domain.cluster.ruleset).replace("\r\n", "\n")
            except ConfigError as error:
                raise BadKey(key, str(error)) from None
            if len(text.encode()) > MAX_RULESET:
                raise BadKey(key, f"the file is larger than the limit of {MAX_RULESET} bytes")
            if all(line.lstrip().startswith("#") for line in text.splitlines() if line.strip()):
                raise BadKey(key, "the file has no rules, and would let everything through")
            rulesets[name] = text
    return rulesets
