"""Writes conn.log files whose right answers are known, and runs `spillway estimate`."""

import gzip
import json
from datetime import UTC, datetime

from click.testing import CliRunner

from spillway.cli.main import main

# This is a Thursday.
MIDNIGHT = 1_767_225_600
MB, GB = 10**6, 10**9
NODE, PEER = "192.0.2.10", "198.51.100.20"


def row(at, duration, sent, received=0, client=NODE, server=PEER, port=443, **more):
    packets = [size // 1448 + 5 for size in (sent, received)]
    return {
        "ts": MIDNIGHT + at,
        "uid": f"C{at}",
        "id.orig_h": client,
        "id.orig_p": 40000,
        "id.resp_h": server,
        "id.resp_p": port,
        "proto": "tcp",
        "service": None,
        "duration": duration,
        "orig_bytes": sent,
        "resp_bytes": received,
        "conn_state": "SF",
        "local_orig": client.startswith(("192.0.2.", "2001:db8:1:")),
        "local_resp": server.startswith(("192.0.2.", "2001:db8:1:")),
        "orig_pkts": packets[0],
        "orig_ip_bytes": sent + 52 * packets[0],
        "resp_pkts": packets[1],
        "resp_ip_bytes": received + 52 * packets[1],
        "tunnel_parents": None,
    } | more


def without(rows, *columns):
    return [{name: each[name] for name in each if name not in columns} for each in rows]


def with_times(rows, spell):
    return [each | {"ts": spell(each["ts"])} for each in rows]


def iso(at):
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def tsv(rows):
    def cell(value):
        return "-" if value is None else "FT"[value] if isinstance(value, bool) else str(value)

    lines = ["#separator \\x09", "#path\tconn", "\t".join(["#fields", *rows[0]])]
    lines += ["\t".join(map(cell, each.values())) for each in rows]
    return "\n".join([*lines, "#close\t2026-01-02-00-00-00", ""]).encode()


def json_lines(rows):
    present = ({name: value for name, value in each.items() if value is not None} for each in rows)
    return "".join(json.dumps(each) + "\n" for each in present).encode()


def write(path, content):
    """Write rows as TSV, or bytes as they are. A name that ends in .gz gets them gzipped."""
    data = content if isinstance(content, bytes) else tsv(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def run(*arguments, status=0):
    result = CliRunner(catch_exceptions=False).invoke(main, ["estimate", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


def estimate(*arguments):
    return json.loads(run("--json", *arguments).stdout)


def answer(found):
    """Return an estimate without what it says of the files."""
    return {name: value for name, value in found.items() if name != "input"}


def outcomes(gain):
    found = {}
    for each in gain["outcomes"]:
        found[each["code"]] = found.get(each["code"], 0) + each["bytes"]
    return found
