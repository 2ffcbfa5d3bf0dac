"""Gather what the checks judge: the config, zeekctl's settings and the controller's answers.

Everything here only reads. A fact that cannot be had is kept as the reason why not.
"""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from spillway.api.access import Access
from spillway.api.client import DEFAULT_URL, Client, Unreachable
from spillway.api.leader import SEARCH_TIMEOUT
from spillway.api.messages import DEFAULT_PORT, Refusal
from spillway.api.queries import Path as TracedPath
from spillway.api.queries import TraceQuery
from spillway.api.settings import ConfigError, read_settings
from spillway.api.status import DomainStatus, Status
from spillway.api.values import IPAddress, IPNetwork, parse_network
from spillway.config.generate.services import USUAL_FOLDER
from spillway.config.load import Site
from spillway.config.schema import Config
from spillway.doctor.findings import CannotLook
from spillway.explain.zeekctl import Installation, ZeekError, find_installation
from spillway.inspect import needs
from spillway.model.units import Listen

USUAL_CONFIG = USUAL_FOLDER / "spillway.toml"
ON_CONTROLLER = "run `spillway doctor` on the controller's host, or give --config"
ON_MANAGER = "run `spillway doctor` on Zeek's manager, as the user who runs zeekctl"
_TIMEOUT = 5.0
_MOST_TRACED = 64
# A trace needs a remote address, and these are reserved for examples. No packet is sent.
_REMOTES = [
    ip_address(each)
    for each in ("198.51.100.1", "203.0.113.1", "192.0.2.1", "2001:db8:ffff::1", "3fff::1")
]


@dataclass(frozen=True)
class Login:
    """How to reach the controller. Without a file, the token comes from the environment."""

    url: str
    token_file: Path | None = None
    ca_file: Path | None = None

    def client(self) -> Client:
        return Access(self.url, self.token_file, self.ca_file).client()


@dataclass(frozen=True)
class Answer:
    """What the controller said to one login."""

    login: Login
    status: Status | None = None
    error: ValueError | Refusal | Unreachable | None = None


@dataclass
class Facts:
    """The properties raise `CannotLook` if their fact is missing."""

    # This is None on a host that has no config.
    config_path: Path | None = None
    site: Site | None = None
    config_error: ConfigError | None = None
    zeek: Installation | None = None
    why_no_zeek: str = ""
    # The answers to the doctor's own login, and to the one in zeekctl.cfg.
    answer: Answer | None = None
    answer_to_zeek: Answer | None = None
    # The default paths of each domain that could be traced.
    traces: dict[str, list[TracedPath]] = field(default_factory=dict)

    @property
    def status(self) -> Status:
        if self.answer is None or self.answer.status is None:
            raise CannotLook("the controller has not answered")
        if (election := self.answer.status.election) and not election.leads:
            urls = ",".join(each.url for each in election.controllers)
            raise CannotLook("only the leader knows", f"give --url {urls}" * bool(election.leader))
        return self.answer.status

    @property
    def manager(self) -> Installation:
        if self.zeek is None:
            raise CannotLook(self.why_no_zeek, ON_MANAGER)
        return self.zeek

    def is_programmed(self, domain: DomainStatus) -> bool:
        """Return whether the controller sees the ports and counters of the domain's switches."""
        states = {switch.name: switch.state for switch in self.status.switches}
        return all(states.get(name) in ("ready", "degraded") for name in domain.switches)

    @property
    def switched(self) -> list[DomainStatus]:
        return [domain for domain in self.status.domains if domain.switches]

    @property
    def zeekctl_runs_all(self) -> bool:
        return self.zeek is not None and self.zeek.own_config is not None


async def gather(
    config: Path | None, url: str | None, token_file: Path | None, ca_file: Path | None
) -> Facts:
    """Read this host's files, and ask the controller. The arguments are the user's, if given."""
    facts = Facts()
    _find_zeek(facts)
    _read_config(facts, config or (facts.zeek.own_config if facts.zeek else None))
    of_zeek = _login_of_zeek(facts.zeek)
    found = [each for each in (_login_beside(facts.config_path), of_zeek) if each]
    login = _choose(found, url, token_file, ca_file)
    if login.token_file or _has_token_variable() or not facts.config_error:
        facts.answer = await _ask(login)
    if of_zeek:
        facts.answer_to_zeek = facts.answer if of_zeek == login else await _ask(of_zeek)
    if facts.answer and facts.answer.status:
        # Only an operator or a reader may trace.
        with suppress(CannotLook, ValueError, Refusal, Unreachable):
            async with login.client() as client:
                for domain in filter(facts.is_programmed, facts.switched):
                    facts.traces[domain.name] = await _trace(client, domain)
    return facts


def _read_config(facts: Facts, given: Path | None) -> None:
    if given or os.path.lexists(USUAL_CONFIG):
        facts.config_path = given or USUAL_CONFIG
        try:
            facts.site = needs.load_site(facts.config_path)
        except ConfigError as error:
            facts.config_error = error


def _find_zeek(facts: Facts) -> None:
    try:
        zeek = find_installation()
    except ZeekError as error:
        facts.why_no_zeek = str(error)
        return
    if zeek.options or os.path.lexists(zeek.deployed):
        facts.zeek = zeek
    else:
        facts.why_no_zeek = (
            "zeekctl on this host has no settings for Spillway, and has deployed nothing"
        )


def _login_beside(path: Path | None) -> Login | None:
    """Return the login that a config implies, with the token and the CA that `init` put there."""
    if path is None:
        return None
    try:
        api = read_settings(path, Config).api
    except ConfigError:
        return None
    host = api.listen.host
    if host.is_unspecified:
        host = ip_address("127.0.0.1" if host.version == 4 else "::1")
    tokens = (path.with_name(f"{name}.token") for name in ("admin", "prometheus"))
    ca_file = path.with_name("ca.pem")
    return Login(
        f"{'https' if api.tls else 'http'}://{Listen(host, api.listen.port)}",
        next((token for token in tokens if os.access(token, os.R_OK)), None),
        ca_file if api.tls and os.path.lexists(ca_file) else None,
    )


def _login_of_zeek(zeek: Installation | None) -> Login | None:
    options = zeek.options if zeek else {}
    if zeek and zeek.own_config:
        url = f"http://127.0.0.1:{options.get('api_port', DEFAULT_PORT)}"
        return Login(url, zeek.own_config.with_name("zeek.token"))
    if not {"url", "token_file"} <= options.keys():
        return None
    ca_file = Path(options["ca_file"]) if "ca_file" in options else None
    return Login(options["url"].rstrip("/"), Path(options["token_file"]), ca_file)


def _choose(
    found: list[Login], url: str | None, token_file: Path | None, ca_file: Path | None
) -> Login:
    """Complete the user's options. A token that was found goes only to the URL found with it."""
    url = url or (found[0].url if found else DEFAULT_URL)
    known = [login for login in found if login.url == url]
    if not _has_token_variable():
        token_file = token_file or next(filter(None, (k.token_file for k in known)), None)
    return Login(url, token_file, ca_file or next(filter(None, (k.ca_file for k in known)), None))


def _has_token_variable() -> bool:
    return "SPILLWAY_TOKEN" in os.environ or bool(os.environ.get("SPILLWAY_TOKEN_FILE"))


async def _ask(login: Login) -> Answer:
    # Among several controllers, a standby answers only once the search for a leader has failed.
    wait = _TIMEOUT + SEARCH_TIMEOUT * ("," in login.url)
    try:
        async with asyncio.timeout(wait), login.client() as client:
            return Answer(login, await client.status())
    except TimeoutError:
        return Answer(login, error=Unreachable(f"no answer from {login.url} in {wait:g} s"))
    except (ValueError, Refusal, Unreachable) as error:
        return Answer(login, error=error)


async def _trace(client: Client, domain: DomainStatus) -> list[TracedPath]:
    """Trace a SYN, which takes no bypass, from and to each of the domain's prefixes."""
    prefixes = list(map(parse_network, domain.prefixes))
    paths = []
    for prefix in prefixes[:: len(prefixes) // _MOST_TRACED + 1]:
        if remote := _outside(prefixes, prefix.version):
            local = prefix.network_address
            for src, dst in ((local, remote), (remote, local)):
                query = TraceQuery(src=src, dst=dst, flags=0x02, domain=domain.name)
                paths += (await client.trace(query)).paths
    return paths


def _outside(prefixes: list[IPNetwork], version: int) -> IPAddress | None:
    candidates = (address for address in _REMOTES if address.version == version)
    return next((a for a in candidates if not any(a in prefix for prefix in prefixes)), None)
