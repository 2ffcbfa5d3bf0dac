"""Find what kept one connection from its service's shunt. It has no row of its own."""

from collections.abc import Iterable

from spillway.explain.rows import Connection, Step
from spillway.explain.transfers import Transfer

# While a service has traffic and no shunt, Zeek logs the reason again this often.
_REPEATS_EVERY = 600.0
# Zeek logs a service's first "no" only once it has passed the threshold, by default within this.
_EARNED_WITHIN = 60.0


def setback_of(
    connection: Connection, transfers: Iterable[Transfer]
) -> tuple[Step, Transfer] | None:
    """Return the "no" that was in force for the connection's service, and its transfer."""
    ends = connection.ends.any_source_port()
    news = [
        (step, transfer)
        for transfer in transfers
        if transfer.is_service and transfer.first.ends == ends
        for step in (*transfer.noes, *(s.installed for s in transfer.shunts if s.installed))
    ]
    news.sort(key=lambda each: each[0].at)
    since = connection.at - _REPEATS_EVERY - _EARNED_WITHIN
    before = [each for each in news if since <= each[0].at <= connection.until]
    after = [each for each in news if 0 < each[0].at - connection.until <= _EARNED_WITHIN]
    # A shunt's end says nothing of a connection before it, but a first refusal does.
    found = before[-1:] or [each for each in after[:1] if not each[1].installed]
    return next((each for each in found if each[0].status != "installed"), None)
