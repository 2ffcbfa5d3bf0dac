"""Which controller has led when, and so has that span's history and audit trail."""

import math
import time
from itertools import zip_longest

from pydantic import BaseModel, TypeAdapter

from spillway.api.standby import Elsewhere
from spillway.interfaces.store import OWN_NOTE, StateStore

MAX_TERMS = 1000
_TERMS_NOTE, _NAME_NOTE = "terms", f"{OWN_NOTE}name"


class _Term(BaseModel):
    controller: str
    url: str
    # The first term has no start, as its controller's store has all that came before.
    since: float | None


_TERMS = TypeAdapter(list[_Term])


def note_name(store: StateStore, name: str) -> None:
    """Record whose store this is. That stays known if the controller later runs without etcd."""
    store.save_note(_NAME_NOTE, name)


async def begin_term(store: StateStore, url: str) -> None:
    if (name := await store.note(_NAME_NOTE)) is None:
        return
    terms = await _read(store)
    if terms and terms[-1].controller == name:
        terms[-1].url = url
    else:
        terms.append(_Term(controller=name, url=url, since=time.time() if terms else None))
    store.save_note(_TERMS_NOTE, _TERMS.dump_json(terms[-MAX_TERMS:]).decode())


async def led_by_others(
    store: StateStore, since: float | None, until: float | None
) -> tuple[Elsewhere, ...]:
    """Return the terms of other controllers that overlap a period, newest first."""
    name, terms = await store.note(_NAME_NOTE), await _read(store)
    urls = {term.controller: term.url for term in terms}
    spans = [
        Elsewhere(
            controller=term.controller,
            url=urls[term.controller],
            since=term.since,
            until=following.since if following else None,
        )
        for term, following in zip_longest(terms, terms[1:])
        if term.controller != name
    ]
    start, end = -math.inf if since is None else since, math.inf if until is None else until
    return tuple(
        span
        for span in reversed(spans)
        if (span.since or -math.inf) < end and (span.until or math.inf) > start
    )


async def _read(store: StateStore) -> list[_Term]:
    return _TERMS.validate_json(await store.note(_TERMS_NOTE) or "[]")
