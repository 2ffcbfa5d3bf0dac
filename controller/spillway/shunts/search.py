"""Search and sort the live shunts, in steps so short that a shunt's request need not wait."""

import asyncio
import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import islice
from weakref import WeakKeyDictionary

from spillway.api.messages import Action, Prefix
from spillway.api.search import Found, PolicyTotal, Search
from spillway.api.values import IPNetwork, parse_network
from spillway.config.clients import ClientConfig
from spillway.model.shunt import Key
from spillway.shunts.live import ActiveShunt
from spillway.shunts.views import live_view

_STEP = 100
_POLICIES = 6
_SORTS: dict[str, Callable[[ActiveShunt], float]] = {
    "rate": lambda live: live.rate or 0.0,
    "bytes": lambda live: live.meter.bytes_out + live.meter.bytes_in,
    "deadline": lambda live: live.claim.deadline or math.inf,
    "installed_at": lambda live: live.began,
}
# Spelling a match is most of the work of a search.
_spelled: WeakKeyDictionary[ActiveShunt, str] = WeakKeyDictionary()


async def search(shunts: Mapping[Key, ActiveShunt], query: Search, client: ClientConfig) -> Found:
    """Among the shunts of the client's domains."""
    everything = list(shunts.values())
    if client.domains is not None:
        everything = [live for live in everything if live.shunt.domain in client.domains]
    terms = [_term(word) for word in query.q.split()]
    value_of, sign = _SORTS[query.sort], -1 if query.descending else 1
    counts: Counter[str] = Counter()
    rates: dict[str, float] = defaultdict(float)
    measured = set()
    runs = []
    for start in range(0, len(everything), _STEP):
        run = []
        for place, live in enumerate(everything[start : start + _STEP], start):
            shunt = live.shunt
            if shunt.action is Action.BYPASS:
                counts[shunt.request.policy] += 1
                if (rate := live.rate) is not None:
                    rates[shunt.request.policy] += rate
                    measured.add(shunt.request.policy)
            if query.action in (None, shunt.action) and all(_has(live, term) for term in terms):
                run.append((sign * value_of(live), place))
        runs.append(sorted(run))
        await asyncio.sleep(0)

    ranked, matching = heapq.merge(*runs), sum(map(len, runs))
    to_skip = min(query.offset, matching)
    for skipped in range(0, to_skip, 5 * _STEP):
        list(islice(ranked, min(5 * _STEP, to_skip - skipped)))
        await asyncio.sleep(0)
    page = [everything[place] for _, place in islice(ranked, query.limit)]
    followed = dict.fromkeys(Key(*name.partition("/")[::2]) for name in query.follow.split(","))
    busiest = heapq.nlargest(_POLICIES, counts, key=lambda name: (rates[name], counts[name]))
    return Found(
        now=time.time(),
        total=len(everything),
        matching=matching,
        # Some may have ended meanwhile.
        shunts=[live_view(live) for live in page if live.shunt.key in shunts],
        followed=[
            live_view(shunts[key])
            for key in followed
            if key in shunts and client.reaches(shunts[key].shunt.domain)
        ],
        policies=[
            PolicyTotal(policy=p, shunts=counts[p], rate=rates[p] if p in measured else None)
            for p in busiest
        ],
    )


def _term(word: str) -> str | IPNetwork:
    try:
        return parse_network(word)
    except ValueError:
        return word.lower()


def _has(live: ActiveShunt, term: str | IPNetwork) -> bool:
    shunt, request = live.shunt, live.shunt.request
    match = request.match
    if not isinstance(term, str):
        if isinstance(match, Prefix):
            return match.prefix.network_address in term or term.network_address in match.prefix
        return match.orig_h in term or match.resp_h in term
    if (spelled := _spelled.get(live)) is None:
        spelled = _spelled[live] = f"{shunt.key} {shunt.domain} {shunt.action} {match}"
    labels = spelled, request.policy, request.user, request.path, request.note
    return any(term in label.lower() for label in labels)
