"""Find out from conn.log which shunts were taken away only after their connections had closed."""

from collections import defaultdict
from collections.abc import Iterable

from spillway.explain.records import SLACK, Records
from spillway.explain.rows import Ends, parse_connection
from spillway.explain.transfers import Shunt, Transfer
from spillway.explain.zeek_logs import Only


def note_closes(records: Records, transfers: Iterable[Transfer]) -> None:
    """Set `closed_at` on the shunts of those transfers that seem to have had one only in part.

    A shunt outlives its connection by some seconds. What happens to it then is no cause.
    """
    shunts: dict[Ends, set[Shunt]] = defaultdict(set)
    for transfer in transfers:
        for shunt in transfer.shunts if transfer.installed and transfer.cause else ():
            shunts[shunt.steps[0].ends].add(shunt)
    ends = [min(shunt.end, records.now) for each in shunts.values() for shunt in each]
    if not ends:
        return
    only = Only("id_resp_h", {str(each.resp_h) for each in shunts})
    closes: dict[Shunt, list[float]] = defaultdict(list)
    for path in records.logs.files("conn", min(ends) - SLACK, max(ends) + 4 * SLACK):
        for row in records.logs.read(path, parse_connection, only):
            for key in (row.ends, row.ends.any_source_port()) if row.closed else ():
                for shunt in shunts.get(key, ()):
                    if row.at <= shunt.end <= row.until + SLACK:
                        closes[shunt].append(row.until)
    for shunt, times in closes.items():
        shunt.closed_at = max(times)
