"""Good and bad flows as shunts. They come with neither an id nor a domain, so both are found."""

import secrets
from collections.abc import Hashable

from spillway.api.messages import Action, Code, Flow, Refusal, ShuntRequest
from spillway.app.controller import Controller
from spillway.config.clients import ClientConfig
from spillway.config.schema import Config
from spillway.model.shunt import End, Key, action_in
from spillway.scipass.bodies import FlowBody
from spillway.shunts import limits
from spillway.shunts.service import ShuntService
from spillway.util.locks import KeyedLock

_MARK = "scipass-"
# The index holds at most this many keys, plus two for each live shunt.
_SLACK = 1000


class Flows:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._turns = KeyedLock()
        # An ended id stays ended, so ids cannot derive from matches. This finds the live one.
        self._keys = {
            _identity(key.client, live.shunt.request): key
            for key, live in self._shunts.active.items()
            if key.id.startswith(_MARK)
        }

    @property
    def _config(self) -> Config:
        return self._controller.config

    @property
    def _shunts(self) -> ShuntService:
        return self._controller.shunts

    async def put(self, caller: str, action: Action, body: FlowBody) -> None:
        """Install a flow in every domain that it touches, or in none."""
        client = self._config.clients[caller]
        flows = body.bad_flows() if action is Action.BLOCK else body.good_flows()
        requests = [
            self._request(client, action, flow, domain, body.idle_timeout)
            for domain in self._domains(client, action, flows[0])
            for flow in flows
        ]
        for request in requests:
            limits.admit(self._config, client, request)
        # Or one request could count on a shunt that another is about to take back.
        async with self._turns.take((caller, frozenset((body.nw_src, body.nw_dst)))):
            await self._install(caller, requests)

    async def _install(self, caller: str, requests: list[ShuntRequest]) -> None:
        live, added = self._shunts.active, list[Key]()
        if len(self._keys) > 2 * len(live) + _SLACK:
            self._keys = {identity: key for identity, key in self._keys.items() if key in live}
        try:
            for request in requests:
                identity = _identity(caller, request)
                if self._keys.get(identity) not in live:
                    key = Key(caller, _MARK + secrets.token_hex(8))
                    await self._shunts.request(key, request)
                    self._keys[identity] = key
                    added.append(key)
        except Refusal as refusal:
            for key in added:
                await self._shunts.revoke(key, caller, f"the rest was refused: {refusal.reason}")
            raise

    def _domains(self, client: ClientConfig, action: Action, flow: Flow) -> list[str]:
        domains = self._config.domains_of(client)
        names = [n for n, d in domains.items() if any(map(d.is_local, (flow.orig_h, flow.resp_h)))]
        if not names:
            raise Refusal(Code.FORBIDDEN, f"{flow} has no address in a local prefix")
        if action is Action.BLOCK:
            # A passive domain is asked only if there is no other, and then says why it refuses.
            return [name for name in names if domains[name].forwards] or names[:1]
        return names

    def _request(
        self, client: ClientConfig, action: Action, flow: Flow, domain: str, idle: float | None
    ) -> ShuntRequest:
        settings = self._config.scipass
        lifetime = min(settings.lifetime, client.max_lifetime)
        if action not in client.actions:
            action = action_in(self._config.domains[domain], action)
        return ShuntRequest(
            action=action,
            match=flow,
            domain=domain,
            lifetime=lifetime,
            idle_timeout=settings.of(domain).idle_timeout if idle is None else idle or lifetime,
            policy="scipass",
        )


def _identity(client: str, request: ShuntRequest) -> Hashable:
    """The same whichever end is named first, since a shunt covers both directions."""
    match = request.match
    if not isinstance(match, Flow):
        return None
    ends = frozenset((End(match.orig_h, match.orig_p), End(match.resp_h, match.resp_p)))
    return client, request.action, request.domain, match.proto, ends
