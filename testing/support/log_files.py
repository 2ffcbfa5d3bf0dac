"""Writes Zeek's logs from rows, and runs `spillway why` and `spillway report` on them."""

import gzip
import json
from datetime import UTC, datetime

from click.testing import CliRunner

from spillway.api import messages as m
from spillway.cli.main import main

# Friday 2026-03-13, 00:00 UTC.
DAY = 1773360000.0
NODE, PEER = "192.0.2.10", "198.51.100.20"
ENDS = {"orig_h": NODE, "orig_p": 41000, "resp_h": PEER, "resp_p": 50000}


def step(at, status, **columns):
    row = {"ts": DAY + at, "uid": "Cdata", "status": status, "policy": "one", **ENDS, "peer": PEER}
    return {name: value for name, value in (row | columns).items() if value is not None}


def bypass(at, until, size, shunt_id="S1", **columns):
    """Return the rows of a whole bypass."""
    columns |= {"shunt_id": shunt_id, "action": columns.get("action", "bypass")}
    ended = {"reason": "its connection has closed", "bytes": size} | columns
    first = {name: value for name, value in columns.items() if name not in ("code", "reason")}
    return [
        step(at, "requested", **first),
        step(at, "installed", **first),
        step(until, "ended", **ended),
    ]


def connection(at, duration, size, uid="Cdata", **ends):
    names = {f"id.{name}": value for name, value in (ENDS | ends).items()}
    sizes = {"orig_ip_bytes": size, "resp_ip_bytes": 0}
    return {"ts": DAY + at, "uid": uid, **names, "duration": duration, **sizes}


def status(since, at, rows=0, policies=("one",)):
    return {"ts": DAY + at, "since": DAY + since, "rows": rows, "policies": list(policies)}


def shunt_view(shunt_id, **fields):
    labels = dict.fromkeys(("policy", "user", "path", "note"), "")
    counts = {"bytes_out": 0, "bytes_in": 0, "bytes_complete": True}
    kind = {
        "action": "bypass",
        "match": m.Flow(proto="tcp", **ENDS),
        "mirror": False,
        "watched": False,
    }
    times = {"installed_at": DAY, "deadline": None, "idle_timeout": None}
    known = {
        "client": "zeek",
        "id": shunt_id,
        "domain": "campus",
        **labels,
        **counts,
        **kind,
        **times,
    }
    return m.ShuntView(**known | fields)


def _cell(value):
    if isinstance(value, list):
        return ",".join(_cell(each).replace(",", "\\x2c") for each in value) or "(empty)"
    raw = str(value).replace("\\", "\\\\").encode()
    return "".join(chr(byte) if 32 <= byte < 127 else f"\\x{byte:02x}" for byte in raw)


def as_tsv(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = ["\t".join(_cell(row.get(name, "-")) for name in columns) for row in rows]
    return "\n".join(["#separator \\x09", "\t".join(["#fields", *columns]), *lines, ""])


def as_json(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_iso_json(rows):
    def iso(row):
        times = (name for name in ("ts", "since") if name in row)
        return row | {name: datetime.fromtimestamp(row[name], UTC).isoformat() for name in times}

    return as_json(map(iso, rows))


def write_log(path, rows, form=as_tsv):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = form(sorted(rows, key=lambda row: row["ts"])).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def run_on(folder, *arguments, status=0, **environment):
    """Run a command on the logs in a folder, or else zeekctl's. It has no token unless given."""
    unset = dict.fromkeys(("SPILLWAY_TOKEN", "SPILLWAY_TOKEN_FILE", "SPILLWAY_LOGS"))
    runner = CliRunner(env=unset | environment, catch_exceptions=False)
    result = runner.invoke(main, [*map(str, arguments), *["--logs", str(folder)] * bool(folder)])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output
