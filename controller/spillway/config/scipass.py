"""The `/scipass` routes: who may call them without a token, and the names that they answer to."""

from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import Field, StrictBool, model_validator

from spillway.api.settings import BadKey, Duration, Section
from spillway.api.values import Id
from spillway.config.listening import Listening
from spillway.model.topology import DomainConfig
from spillway.model.units import ListenAddress, Networks, parse_listen

DEFAULT_PORT = 8080

Alias = Annotated[str, Field(min_length=1, max_length=256)]


class SciPassDomain(Section):
    """The names that a domain and its sensors had in SciPass, and its idle timeout."""

    alias: Alias | None = None
    """The domain's name in SciPass's URLs and answers. Its own name works in URLs too."""
    idle_timeout: Duration | None = None
    """The idle timeout of a flow that gives none. The default is 5 minutes for a good flow, and
    none for a bad one."""
    group_aliases: dict[Id, Alias] = Field(default_factory=dict)
    """The SciPass name of each sensor group, as `{ name = "old name" }`."""
    sensor_aliases: dict[Id, Alias] = Field(default_factory=dict)
    """The SciPass name of each sensor, as `{ name = "old name" }`."""

    def group_name(self, group: str) -> str:
        return self.group_aliases.get(group, group)

    def sensor_name(self, sensor: str) -> str:
        return self.sensor_aliases.get(sensor, sensor)


class SciPassConfig(Listening):
    """The `/scipass` routes, which have a listener of their own."""

    enabled: StrictBool = False
    """Serve the routes."""
    listen: ListenAddress = parse_listen(f"127.0.0.1:{DEFAULT_PORT}")
    """The address and port. Beyond loopback it needs `tls` or `allow_plaintext`."""
    client: Id | None = None
    """The client whose limits apply to requests without a token. Only it may have no token."""
    open_to: Annotated[Networks, Field(max_length=1024)] = ()
    """The source prefixes that need no token. It needs `client`."""
    lifetime: Duration = 86400.0
    """The longest that a flow lasts. The client's `max_lifetime` caps it."""
    domains: dict[Id, SciPassDomain] = Field(default_factory=dict)
    """The old names and the idle timeout of each domain."""

    @property
    def listens(self) -> bool:
        return self.enabled

    def of(self, domain: str) -> SciPassDomain:
        return self.domains.get(domain) or SciPassDomain()

    def domain_name(self, domain: str) -> str:
        return self.of(domain).alias or domain

    @model_validator(mode="after")
    def _check_client(self) -> Self:
        if self.open_to and self.client is None:
            raise BadKey("client", "missing; name the client whose limits apply to open_to")
        return self

    def check_names(self, clients: Collection[str], domains: Mapping[str, DomainConfig]) -> None:
        """Check that every name refers to something, and that no URL would mean two things."""
        _check_known("scipass.client", [self.client] if self.client else [], clients)
        _check_known("scipass.domains", self.domains, domains)
        for name, old in self.domains.items():
            key, domain = f"scipass.domains.{name}", domains[name]
            _check_known(f"{key}.group_aliases", old.group_aliases, domain.sensor_groups)
            _check_known(f"{key}.sensor_aliases", old.sensor_aliases, domain.group_of_sensor)
            neighbours = [n for n, other in domains.items() if other.switch == domain.switch]
            _check_apart(f"{key}.alias", {n: self.domain_name(n) for n in neighbours})
            _check_apart(
                f"{key}.group_aliases", {g: old.group_name(g) for g in domain.sensor_groups}
            )
            for group in domain.sensor_groups.values():
                _check_apart(
                    f"{key}.sensor_aliases", {s: old.sensor_name(s) for s in group.sensors}
                )


def _check_known(key: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise BadKey(key, f"there is no {name}; use one of {', '.join(known)}")


def _check_apart(key: str, aliases: Mapping[str, str]) -> None:
    owners: dict[str, str] = {}
    for name, alias in aliases.items():
        if (owner := owners.setdefault(alias, name)) != name:
            raise BadKey(key, f'{owner} and {name} both answer to "{alias}"; each needs its own')
