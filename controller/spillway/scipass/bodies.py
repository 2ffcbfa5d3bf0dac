"""The bodies that SciPass's clients send, and the matches that they stand for."""

import re
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, model_validator

from spillway.api.messages import Code, Flow, Refusal
from spillway.api.values import MAX_SECONDS, Inbound, IPAddress, Port, Share, parse_network
from spillway.config.scipass import Alias

Body = TypeVar("Body", bound=Inbound)


def _unquote(value: object) -> object:
    if isinstance(value, str):
        if re.fullmatch(r"\s*-?[0-9]{1,20}\s*", value):
            return int(value)
        if re.fullmatch(r"\s*-?[0-9]{0,20}\.?[0-9]{1,30}([eE][-+]?[0-9]{1,3})?\s*", value):
            return float(value)
    # A script that found no port must not open them all.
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
    nw_src: _Host
    nw_dst: _Host
    tp_src: _Port = None
    tp_dst: _Port = None
    tcp_src: _Port = None
    tcp_dst: _Port = None
    udp_src: _Port = None
    udp_dst: _Port = None
    # 0 is none, as in OpenFlow.
    idle_timeout: Annotated[Annotated[float, Field(ge=0, le=MAX_SECONDS)] | None, _Number] = None
    # Accepted, to no effect: it could only lift a bypass above a block.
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
        """With no protocol given, the narrower reading."""
        return [self._flow(self._proto or "tcp")]

    def bad_flows(self) -> list[Flow]:
        """With no protocol given, the wider reading."""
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
        )


class LoadBody(Inbound):
    sensor_id: Annotated[Alias, BeforeValidator(_name)]
    load: Annotated[Share, _Number]


def parse(kind: type[Body], content: bytes) -> Body:
    try:
        return kind.model_validate_json(content.decode("utf-8-sig"))
    except ValidationError as error:
        if (fault := error.errors()[0])["type"] == "json_invalid":
            hint = "send a JSON object, with its strings in double quotes"
            raise Refusal(Code.INVALID, f"body: {fault['msg']}; {hint}") from None
        raise
