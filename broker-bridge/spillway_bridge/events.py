"""Translate Zeek's events into API messages, and API messages into Zeek's events.

The Zeek package's lifecycle/bridge.zeek declares the same events.
"""

from typing import NamedTuple
from urllib.parse import quote, unquote

from pydantic import ValidationError
from pydantic_core import to_json

from spillway.api import messages as m
from spillway.api import reports
from spillway.api.values import explain
from spillway_bridge.transport import Value, ZeekEvent, ZeekLost

_MODULE = "Spillway::Bridge::"
_HEAD: dict[str, type[Value]] = {"session": str, "seq": int, "sent": float}
_FIELDS: dict[str, dict[str, type[Value]]] = {
    "request_v2": {
        "id": str,
        "action": str,
        "prefix": str,
        "proto": str,
        "orig_h": str,
        "orig_p": int,
        "resp_h": str,
        "resp_p": int,
        "lifetime": float,
        "idle_timeout": float,
        "permanent": bool,
        "mirror": bool,
        "watched": bool,
        "watched_client": str,
        "watched_server": str,
        "watched_for": float,
        "feed": str,
        "policy": str,
        "user": str,
        "path": str,
        "note": str,
        "has_vlan": bool,
        "vlan": int,
        "facts": str,
        "service": bool,
    },
    "list_v1": {"after": str},
    "renew_v1": {"id": str, "lifetime": float},
    "revoke_v1": {"id": str, "reason": str},
    "load_v1": {"id": str, "load": float, "dropped": float},
    "sync_v1": {"last": bool},
    "pong_v1": {},
}
_TYPES = {name: [*_HEAD.values(), *fields.values()] for name, fields in _FIELDS.items()}
_MATCH_FIELDS = ("prefix", "proto", "orig_h", "orig_p", "resp_h", "resp_p")
_WATCH_FIELDS = ("watched_client", "watched_server")
_MAX_TEXT = 4096


class Request(NamedTuple):
    """A `RequestOp` that is already encoded as JSON.

    A transfer is waiting for it, so the bridge leaves its validation to the controller.
    """

    id: str
    json: bytes


class ListShunts(NamedTuple):
    """Zeek asks for a page of its live shunts, which an earlier Zeek may have requested."""

    after: str


Content = Request | ListShunts | m.Op | m.Refused | None


class FromZeek(NamedTuple):
    """A decoded event from Zeek."""

    session: str
    seq: int
    sent: float
    # This is the operation to forward. It is a refusal if the event is not a valid operation, and
    # None if the event is a pong.
    content: Content


def from_zeek(event: ZeekEvent) -> FromZeek:
    name = event.name.removeprefix(_MODULE)
    if list(map(type, event.args)) != _TYPES.get(name):
        raise ZeekLost(f"unknown event {event.name!r}; install one version of package and bridge")
    session, seq, sent, *args = event.args
    fields = dict(zip(_FIELDS[name], map(_decoded, args), strict=True))
    op, _version = name.split("_")
    return FromZeek(str(session), int(seq), float(sent), _operation(op, fields))


def _decoded(value: Value) -> Value:
    if isinstance(value, str):
        return unquote(value, errors="backslashreplace")[:_MAX_TEXT]
    return value


def _request(fields: dict[str, Value]) -> Request:
    shunt_id, vlan = str(fields.pop("id")), fields.pop("vlan")
    on_vlan = {"vlan": vlan} if fields.pop("has_vlan") else {}
    # A flat event has no optional fields, so Zeek sends "" or 0 for a field that is absent.
    shunt: dict[str, object] = {key: value for key, value in fields.items() if value}
    shunt["match"] = {key: shunt.pop(key) for key in _MATCH_FIELDS if key in shunt} | on_vlan
    shunt["watched_hosts"] = [shunt.pop(key) for key in _WATCH_FIELDS if key in shunt]
    return Request(shunt_id, to_json({"op": "request", "id": shunt_id, "shunt": shunt}))


def _operation(op: str, fields: dict[str, Value]) -> Content:
    if op == "request":
        return _request(fields)
    if op == "list":
        return ListShunts(str(fields["after"]))
    if op == "pong":
        return None
    try:
        return m.OP.validate_python({"op": op, **fields}, strict=False)
    except ValidationError as error:
        return m.Refused(op=op, id=str(fields["id"]), code=m.Code.INVALID, reason=explain(error))


def hello(session: str, welcome: m.Welcome) -> ZeekEvent:
    return ZeekEvent(f"{_MODULE}hello_v1", (session, welcome.early_bypass, welcome.max_lifetime))


def pull(session: str) -> ZeekEvent:
    return ZeekEvent(f"{_MODULE}pull_v1", (session,))


def ping(session: str) -> ZeekEvent:
    return ZeekEvent(f"{_MODULE}ping_v1", (session,))


def outcome(event: m.Outcome) -> list[ZeekEvent]:
    """Return `outcome_v1`, after `end_code_v1` if the shunt has ended."""
    total = event.shunt.bytes_out + event.shunt.bytes_in if event.shunt else 0
    reason = event.reason + ("" if event.confirmed else " (not yet confirmed)")
    reason += f"; {event.warning}" if event.warning else ""
    action = str(event.shunt.action) if event.shunt else ""
    state = ZeekEvent(
        f"{_MODULE}outcome_v1", (event.id, event.status, action, quote(reason), total)
    )
    if event.end_code is None:
        return [state]
    # Zeek logs its own note in place of the reason, which must not hide a caveat.
    note = event.end_note if event.confirmed and not event.warning else ""
    return [ZeekEvent(f"{_MODULE}end_code_v1", (event.id, str(event.end_code), quote(note))), state]


def listing(session: str, page: m.ShuntPage, now: float) -> list[ZeekEvent]:
    """Return `live_v1` for each shunt that Zeek can judge again, and then `listed_v1`."""
    live = []
    for shunt in page.shunts:
        # The controller ends a watched shunt by itself, and one with no policy is NetControl's.
        flow, deadline = shunt.match, shunt.deadline
        if shunt.watched or not shunt.policy or isinstance(flow, m.Prefix) or deadline is None:
            continue
        ends = str(flow.orig_h), flow.orig_p or 0, str(flow.resp_h), flow.resp_p or 0
        labels = map(quote, (shunt.policy, shunt.user, shunt.path, shunt.facts))
        match = flow.proto or "", *ends, flow.vlan is not None, flow.vlan or 0
        times = now - shunt.installed_at, deadline - now
        head = shunt.id, str(shunt.action), shunt.mirror
        live.append(ZeekEvent(f"{_MODULE}live_v1", (*head, *match, *times, *labels)))
    return [*live, ZeekEvent(f"{_MODULE}listed_v1", (session, len(live), page.next or ""))]


def refusal(event: m.Refused) -> ZeekEvent:
    args = (quote(event.id or "", safe=":"), event.op or "", str(event.code), quote(event.reason))
    return ZeekEvent(f"{_MODULE}refusal_v1", args)


def report(event: reports.Relayed) -> ZeekEvent:
    head, entry = (event.feed, event.seq, float(event.report.clock)), event.report
    args: tuple[Value, ...]
    match entry:
        case reports.Alive():
            args = ()
        case reports.Open():
            hosts = str(entry.client or ""), str(entry.server), " ".join(map(str, event.addresses))
            args = entry.session, *hosts, quote(entry.user), quote(entry.subject)
        case reports.Command():
            args = entry.session, quote(entry.text)
        case reports.Reply():
            args = entry.session, entry.code, quote(entry.text)
        case reports.Transfer():
            paths = " ".join(quote(path) or "?" for path in entry.paths)
            ends = (f"{c.local_h} {c.local_p} {c.remote_h} {c.remote_p}" for c in entry.connections)
            facts = entry.verified, entry.direction or "", entry.size
            args = entry.session, paths, *facts, " ".join(ends)
        case reports.Close():
            args = entry.session, quote(entry.lost)
    return ZeekEvent(f"{_MODULE}dtn_{entry.op}_v1", (*head, *args))


def feed_lost(event: reports.FeedLost) -> ZeekEvent:
    return ZeekEvent(f"{_MODULE}dtn_lost_v1", (event.feed, quote(event.reason)))
