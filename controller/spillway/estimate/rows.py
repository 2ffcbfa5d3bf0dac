"""The SQL that turns a block of conn.log into typed rows, which are the same in every spelling.

No text from a log becomes SQL. The queries name columns by their position, and the rest is passed
as parameters.
"""

from spillway.estimate.files import Layout
from spillway.estimate.load import SECOND

MAX_BYTES = 10**15
MAX_DURATION = 366 * 86400
_YEAR_5000 = 10**11
# Zeek's two counts of one direction disagree if one is twice the other, and this much more.
_SLACK_BYTES = 100_000
_MOST_SERVICE_LETTERS = 100
# The bytes of headers in one packet.
_LEAST_HEADERS, _MOST_HEADERS = 40, 100

_COUNTS = (
    *("duration", "orig_bytes", "resp_bytes", "orig_ip_bytes", "resp_ip_bytes"),
    *("orig_pkts", "resp_pkts"),
)
_PROTOCOLS = ("tcp", "udp", "icmp", "unknown_transport")
_IDS = ("id_orig_h", "id_orig_p", "id_resp_h", "id_resp_p")
_LABELS = "proto", "service", "local_orig", "local_resp", "spillway_shunt"
_COLUMNS = ("ts", *_IDS, *_LABELS, *_COUNTS)

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"


def _groups(least: int, most: int) -> str:
    some = f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}})"
    return "" if most == 0 else some if least else some + "?"


_ADDRESS = "|".join(
    [
        rf"(?:::)?{_OCTET}(?:\.{_OCTET}){{3}}",
        _groups(8, 8),
        *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8)),
    ]
)

MACROS = f"""
CREATE MACRO microseconds(number) AS
    TRY_CAST(CASE WHEN number > {_YEAR_5000} THEN number * 1e3
        WHEN number >= 0 THEN number * 1e6 END AS BIGINT);

-- Zeek writes seconds, milliseconds or ISO 8601, so only whole milliseconds are the same in all.
-- A time with a zone is much slower to read.
CREATE MACRO time_of(text) AS CASE
    WHEN suffix(text, 'Z') THEN epoch_us(TRY_CAST(text AS TIMESTAMP))
    WHEN contains(text, ':') THEN epoch_us(TRY_CAST(text AS TIMESTAMPTZ))
    ELSE microseconds(TRY_CAST(text AS DOUBLE)) END // 1000 * 1000;

-- Zeek takes the payload from sequence numbers, which can be far off. It counts IP bytes itself.
-- It has not seen the middle of a shunted connection, where sequence numbers may go once around.
CREATE MACRO disagree(payload, ip, packets, shunt) AS coalesce(
    payload > 2 * ip + if(shunt <> '', {2**32}, {_SLACK_BYTES})
    OR ip - {_MOST_HEADERS} * packets > 2 * payload + {_SLACK_BYTES}, false);

CREATE MACRO bytes_of(payload, ip, packets, shunt) AS CASE
    WHEN payload IS NULL OR disagree(payload, ip, packets, shunt)
    THEN greatest(ip - {_LEAST_HEADERS} * coalesce(packets, 0), 0)
    ELSE payload END;
"""


def typed_rows(layout: Layout | None) -> tuple[str, dict[str, object]]:
    """Return a query for the rows of the file `$file`, and its other parameters.

    The query keeps the order of the rows. `fault` says why a row is damaged, and is otherwise null.
    A row with fewer than `$least` bytes in each direction has no strings, which saves time.
    """
    source, parameters = _tsv(layout) if layout else _json()
    numbers = ", ".join(f"TRY_CAST({name} AS DOUBLE) AS n_{name}" for name in _COUNTS)
    bad_counts = " ".join(
        f"WHEN {name} IS NOT NULL AND NOT coalesce(n_{name} BETWEEN 0 AND 1e20, false) "
        f"THEN '{name} is not a count'"
        for name in _COUNTS[1:]
    )
    query = f"""
        WITH texts AS ({source}),
        numbers AS (
            SELECT *, {numbers}, time_of(ts) AS start,
                TRY_CAST(id_orig_p AS USMALLINT) AS orig_p,
                TRY_CAST(id_resp_p AS USMALLINT) AS resp_p
            FROM texts),
        sizes AS (
            SELECT *,
                bytes_of(n_orig_bytes, n_orig_ip_bytes, n_orig_pkts, spillway_shunt) AS sent,
                bytes_of(n_resp_bytes, n_resp_ip_bytes, n_resp_pkts, spillway_shunt) AS received,
                greatest(sent, received) >= $least AS wanted
            FROM numbers)
        SELECT
            CASE
                WHEN broken IS NOT NULL THEN broken
                WHEN NOT coalesce(start BETWEEN 0 AND {_YEAR_5000 * SECOND}, false)
                    THEN 'ts is not a time'
                WHEN NOT coalesce(regexp_full_match(id_orig_h, '{_ADDRESS}'), false)
                    THEN 'id.orig_h is not an address'
                WHEN NOT coalesce(regexp_full_match(id_resp_h, '{_ADDRESS}'), false)
                    THEN 'id.resp_h is not an address'
                WHEN resp_p IS NULL THEN 'id.resp_p is not a port'
                WHEN orig_p IS NULL AND id_orig_p IS NOT NULL THEN 'id.orig_p is not a port'
                WHEN NOT coalesce(lower(proto) IN {_PROTOCOLS}, false)
                    THEN 'proto is not one of {", ".join(_PROTOCOLS)}'
                WHEN duration IS NOT NULL AND NOT coalesce(abs(n_duration) <= {MAX_DURATION}, false)
                    THEN 'duration is not a number of seconds up to a year'
                {bad_counts}
                WHEN sent + received > {MAX_BYTES} THEN 'it has more than a petabyte'
            END AS fault,
            start,
            greatest(TRY_CAST(n_duration * 1e6 AS BIGINT) // 1000, 1) * 1000 AS lasts,
            TRY_CAST(sent AS BIGINT) AS sent,
            TRY_CAST(received AS BIGINT) AS received,
            if(wanted, lower(id_orig_h), NULL) AS orig_h, orig_p,
            if(wanted, lower(id_resp_h), NULL) AS resp_h, resp_p,
            if(wanted, lower(proto), NULL) AS proto,
            if(wanted, left(coalesce(service, ''), {_MOST_SERVICE_LETTERS}), NULL) AS service,
            TRY_CAST(local_orig AS BOOLEAN) AS local_orig,
            TRY_CAST(local_resp AS BOOLEAN) AS local_resp,
            duration IS NOT NULL AS timed,
            disagree(n_orig_bytes, n_orig_ip_bytes, n_orig_pkts, spillway_shunt)
                OR disagree(n_resp_bytes, n_resp_ip_bytes, n_resp_pkts, spillway_shunt) AS corrected
        FROM sizes"""
    return query, parameters


def _tsv(layout: Layout) -> tuple[str, dict[str, object]]:
    count = len(layout.columns)
    cells = ", ".join(
        f"nullif(c{layout.columns.index(name)}, $unset) AS {name}"
        if name in layout.columns
        else f"NULL::VARCHAR AS {name}"
        for name in _COLUMNS
    )
    # One more column than the header has shows which rows are too long.
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(count + 1))
    source = f"""
        SELECT {cells}, CASE
            WHEN c{count - 1} IS NULL AND trim(c0) = '' THEN 'empty'
            WHEN c0 = '' AND c1 = '' AND c2 = '' THEN 'empty'
            WHEN c{count - 1} IS NULL THEN 'it has fewer columns than the header'
            WHEN c{count} <> '' THEN 'it has more columns than the header' END AS broken
        FROM read_csv(
            $file, columns = {{{columns}}}, delim = $separator, quote = '', escape = '',
            nullstr = chr(10), new_line = '\\n', header = false, auto_detect = false,
            null_padding = true, strict_mode = false, buffer_size = 4000000,
            hive_partitioning = false)"""
    return source, {"separator": layout.separator, "unset": layout.unset}


def _json() -> tuple[str, dict[str, object]]:
    dotted = {name: '"' + name.replace("_", ".", 1) + '"' for name in _IDS}
    columns = ", ".join(f"{name}: 'VARCHAR'" for name in (*_COLUMNS, *dotted.values()))
    cells = ", ".join(
        f"coalesce({dotted[name]}, {name}) AS {name}" if name in dotted else name
        for name in _COLUMNS
    )
    source = f"""
        SELECT {cells}, CASE WHEN ts IS NULL THEN 'it is not a JSON row with a ts' END AS broken
        FROM read_json(
            $file, columns = {{{columns}}}, format = 'newline_delimited', records = true,
            ignore_errors = true, maximum_object_size = 2000000, hive_partitioning = false)"""
    return source, {}
