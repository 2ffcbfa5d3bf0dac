"""Parses the bodies that SciPass's clients send, and turns their flows into shunts."""

import re
import secrets
from collections.abc import Hashable
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, model_validator

from spillway.api.messages import Action, Code, Flow, Refusal, ShuntRequest
from spillway.api.values import MAX_SECONDS, Inbound, IPAddress, Port, Share, Vlan, parse_network
from spillway.app.controller import Controller
from spillway.config.clients import ClientConfig
from spillway.config.schema import Alias
from spillway.model.shunt import End, Key, action_in
from spillway.shunts import limits
from spillway.util.locks import KeyedLock

Body = TypeVar("Body", bound=Inbound)


def _unquote(value: object) -> object:
    if isinstance(value, str):
        if re.fullmatch(r"\s*-?[0-9]{1,20}\s*", value):
            return int(value)
        if re.fullmatch(r"\s*-?[0-9]{0,20}\.?[0-9]{1,30}([eE][-+]?[0-9]{1,3})?\s*", value):
            return float(value)
    # A null is refused, so that a script that found no port does not open them all.
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise ValueError(f"expected a number (found {value!r:.80})")
    return value


def _host(value: object) -> IPAddress:
    prefix = parse_network(str(value).strip())
    if prefix.num_addresses > 1:
        raise ValueError(
            f"{prefix} is more than one host; name one (`spillway shunts add` blocks prefixes)"
        )
    return prefix.network_address


def _name(value: object) -> object:
    return str(value) if type(value) is int else value


_Number = BeforeValidator(_unquote)
_Host = Annotated[IPAddress, PlainValidator(_host)]
_Port = Annotated[Port | None, _Number]


class FlowBody(Inbound):
    """A good or bad flow, as SciPass's clients send it."""

    nw_src: _Host
    nw_dst: _Host
    tp_src: _Port = None
    tp_dst: _Port = None
    tcp_src: _Port = None
    tcp_dst: _Port = None
    udp_src: _Port = None
    udp_dst: _Port = None
    dl_vlan: Annotated[Vlan | None, _Number] = None
    # 0 means no idle timeout, as in OpenFlow.
    idle_timeout: Annotated[Annotated[float, Field(ge=0, le=MAX_SECONDS)] | None, _Number] = None
    # The priority is accepted and ignored. It could only lift a bypass above a block.
    priority: Annotated[Annotated[int, Field(ge=0, le=65535)] | None, _Number] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nw_src.version != self.nw_dst.version:
            raise ValueError("nw_src and nw_dst must both be IPv4 or both be IPv6")
        if self.nw_src == self.nw_dst:
            raise ValueError("nw_src and nw_dst must differ")
        if (self.tcp_src or self.tcp_dst) and (self.udp_src or self.udp_dst):
            raise ValueError("it has both tcp_ and udp_ ports; send one flow for each protocol")
        for end, bare, named in (
            ("src", self.tp_src, self.tcp_src or self.udp_src),
            ("dst", self.tp_dst, self.tcp_dst or self.udp_dst),
        ):
            if bare and named and bare != named:
                raise ValueError(f"tp_{end} is {bare}, but {self._proto}_{end} is {named}")
        return self

    def good_flows(self) -> list[Flow]:
        """Return what to bypass. Without a protocol, that is TCP alone."""
        return [self._flow(self._proto or "tcp")]

    def bad_flows(self) -> list[Flow]:
        """Return what to block. Without a protocol, that is TCP and UDP, or with no port all IP."""
        if self._proto is None and (self.tp_src or self.tp_dst):
            return [self._flow("tcp"), self._flow("udp")]
        return [self._flow(self._proto)]

    @property
    def _proto(self) -> Literal["tcp", "udp"] | None:
        if self.tcp_src or self.tcp_dst:
            return "tcp"
        return "udp" if self.udp_src or self.udp_dst else None

    def _flow(self, proto: Literal["tcp", "udp"] | None) -> Flow:
        return Flow(
            proto=proto,
            orig_h=self.nw_src,
            orig_p=self.tp_src or self.tcp_src or self.udp_src,
            resp_h=self.nw_dst,
            resp_p=self.tp_dst or self.tcp_dst or self.udp_dst,
            vlan=self.dl_vlan,
        )


class LoadBody(Inbound):
    sensor_id: Annotated[Alias, BeforeValidator(_name)]
    load: Annotated[Share, _Number]


def parse_body(kind: type[Body], content: bytes) -> Body:
    try:
        return kind.model_validate_json(content.decode("utf-8-sig"))
    except ValidationError as error:
        if (fault := error.errors()[0])["type"] == "json_invalid":
            hint = "send a JSON object, with its strings in double quotes"
            raise Refusal(Code.INVALID, f"body: {fault['msg']}; {hint}") from None
        raise


_ID_PREFIX = "scipass-"
# The index holds at most this many keys, plus two for each live shunt.
_SLACK = 1000


class Flows:
    """Installs flows as shunts. A flow names neither an id nor a domain, so this finds both."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._shunts = controller.shunts
        self._locks = KeyedLock()
        # An ended id stays ended, so an id cannot be derived from a match. This index finds the
        # live shunt for a match.
        self._keys = {
            _identity(key.client, live.shunt.request): key
            for key, live in self._shunts.active.items()
            if key.id.startswith(_ID_PREFIX)
        }

    async def put(self, caller: str, action: Action, body: FlowBody) -> None:
        """Install a flow in every domain that it touches, or in none."""
        client = self._controller.config.clients[caller]
        flows = body.bad_flows() if action is Action.BLOCK else body.good_flows()
        requests = [
            self._request(client, action, flow, domain, body.idle_timeout)
            for domain in self._domains(client, action, flows[0])
            for flow in flows
        ]
        for request in requests:
            limits.admit(self._controller.config, client, request)
        # Without the lock, one request could rely on a shunt that another is about to revoke.
        async with self._locks.take((caller, frozenset((body.nw_src, body.nw_dst)))):
            await self._install(caller, requests)
        # SciPass's answer cannot say "unconfirmed". Asking again changes nothing.
        if action is Action.BLOCK and not await self._controller.store.sync():
            raise Refusal(Code.UNAVAILABLE, "the block is in force, but not stored yet; ask again")

    async def _install(self, caller: str, requests: list[ShuntRequest]) -> None:
        live, added = self._shunts.active, list[Key]()
        if len(self._keys) > 2 * len(live) + _SLACK:
            self._keys = {identity: key for identity, key in self._keys.items() if key in live}
        try:
            for request in requests:
                identity = _identity(caller, request)
                if self._keys.get(identity) not in live:
                    key = Key(caller, _ID_PREFIX + secrets.token_hex(8))
                    await self._shunts.request(key, request)
                    self._keys[identity] = key
                    added.append(key)
        except Refusal as refusal:
            for key in added:
                await self._shunts.revoke(key, caller, f"the rest was refused: {refusal.reason}")
            raise

    def _domains(self, client: ClientConfig, action: Action, flow: Flow) -> list[str]:
        domains = self._controller.config.domains_of(client)
        names = [n for n, d in domains.items() if any(map(d.is_local, (flow.orig_h, flow.resp_h)))]
        if not names:
            raise Refusal(Code.FORBIDDEN, f"{flow} has no address in a local prefix")
        if action is Action.BLOCK:
            # A passive domain is asked only if there is no other, so that its refusal says why.
            return [name for name in names if domains[name].forwards] or names[:1]
        return names

    def _request(
        self, client: ClientConfig, action: Action, flow: Flow, domain: str, idle: float | None
    ) -> ShuntRequest:
        settings = self._controller.config.scipass
        lifetime = min(settings.lifetime, client.max_lifetime)
        if action not in client.actions:
            action = action_in(self._controller.config.domains[domain], action)
        return ShuntRequest(
            action=action,
            match=flow,
            domain=domain,
            lifetime=lifetime,
            idle_timeout=settings.of(domain).idle_timeout if idle is None else idle or lifetime,
            policy="scipass",
        )


def _identity(client: str, request: ShuntRequest) -> Hashable:
    """Return a key for the request that is the same whichever end is named first."""
    match = request.match
    if not isinstance(match, Flow):
        return None
    ends = frozenset((End(match.orig_h, match.orig_p), End(match.resp_h, match.resp_p)))
    return client, request.action, request.domain, match.proto, match.vlan, ends
