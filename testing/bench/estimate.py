"""How much time and memory `spillway estimate` takes.

Run from a checkout:

    .venv/bin/python testing/bench/estimate.py [--json] [--gzip] [--large PERCENT] ROWS...

The log is one generated day of a campus, in 24 hourly files. It is deleted afterwards.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb

MIDNIGHT = 1_767_225_600
# Most rows are DNS or small web requests, between 20,000 campus hosts and a million others.
# Of the rows in large transfers, a tenth are 50 MB to 5 GB each. The others are objects of 1 to
# 5 MB, which add up to 50 busy services.
ROWS = """
    WITH dice AS (
        SELECT i, hash(i, 1) % 100000 / 1000 AS kind, (hash(i, 2) >> 8)::BIGINT AS a,
            (hash(i, 3) >> 8)::BIGINT AS b, hash(i, 4) % 1000000 / 1e6 AS size
        FROM range($first::BIGINT, $last::BIGINT) AS numbers(i)),
    shapes AS (
        SELECT *, kind < $large / 10 AS single, kind < $large AS large,
            kind > 65 AND NOT large AS dns,
            CASE WHEN single THEN 5e7 * 100 ** size WHEN large THEN 1e6 + 4e6 * size
                WHEN dns THEN 60 + 400 * size ELSE 500 * 2000 ** (size * size) END::BIGINT AS bytes
        FROM dice)
    SELECT round($midnight + i * 86400 / $rows, 6) AS ts, 'C' || left(md5(i::VARCHAR), 17) AS uid,
        CASE WHEN large THEN '192.0.2.' || a % 5
            WHEN a % 10 = 0 THEN '2001:db8:1::' || a % 2000
            ELSE '10.1.' || a % 20000 // 250 || '.' || a % 250 END AS "id.orig_h",
        32768 + b % 28000 AS "id.orig_p",
        CASE WHEN large THEN '198.51.100.' || b % if(single, 200, 10)
            WHEN a % 10 = 0 THEN '2001:db8:2::' || b % 9000
            ELSE '100.' || 64 + b % 16 || '.' || b // 16 % 250 || '.' || b // 4000 % 250
            END AS "id.resp_h",
        CASE WHEN single THEN 50000 + a % 1000 WHEN dns THEN 53 ELSE 443 END AS "id.resp_p",
        if(dns, 'udp', 'tcp') AS proto,
        CASE WHEN dns THEN 'dns' WHEN NOT single THEN 'ssl' END AS service,
        round(0.01 + bytes / 2e7 + if(dns, 0, b % 50 / 10), 6) AS duration,
        40 + a % 900 AS orig_bytes, bytes AS resp_bytes, 'SF' AS conn_state,
        if($json, 'true', 'T') AS local_orig, if($json, 'false', 'F') AS local_resp,
        0 AS missed_bytes, if(dns, 'Dd', 'ShADadFf') AS history,
        1 + bytes // 3000 AS orig_pkts, orig_bytes + 52 * orig_pkts AS orig_ip_bytes,
        1 + bytes // 1448 AS resp_pkts, bytes + 52 * resp_pkts AS resp_ip_bytes,
        NULL AS tunnel_parents, if(dns, 17, 6) AS ip_proto
    FROM shapes"""


def generate(folder: Path, rows: int, large: float, as_json: bool, gzipped: bool) -> None:
    db = duckdb.connect(config={"temp_directory": str(folder / "spill")})
    for hour in range(24):
        path = folder / f"conn.{hour:02}:00:00-{hour + 1:02}:00:00.log"
        span = {"first": rows * hour // 24, "last": rows * (hour + 1) // 24, "rows": rows}
        values = span | {"midnight": MIDNIGHT, "large": large, "json": as_json}
        db.execute(f"CREATE OR REPLACE TABLE hour AS {ROWS}", values)
        if as_json:
            flags = "local_orig::BOOLEAN AS local_orig, local_resp::BOOLEAN AS local_resp"
            db.execute(
                f"COPY (SELECT * REPLACE ({flags}) FROM hour) TO ? (FORMAT json)", [str(path)]
            )
        else:
            db.table("hour").write_csv(str(path), sep="\t", na_rep="-", header=True)
            path.write_bytes(b"#separator \\x09\n#fields\t" + path.read_bytes())
        if gzipped:
            subprocess.run(["gzip", "-1", path], check=True)


def measure(folder: Path, rows: int, options: list[str]) -> None:
    command = [sys.executable, "-m", "spillway", "estimate", "--json", str(folder), *options]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    wall = time.monotonic() - began
    if status or (found := json.loads(output))["connections"] != rows:
        sys.exit("spillway estimate did not read every row")
    size = sum(path.stat().st_size for path in folder.glob("conn*"))
    print(
        f"{rows:,} rows in {size / 1e6:,.0f} MB, {found['large']['connections']:,} of them in "
        f"large transfers: {wall:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of processor "
        f"time, {usage.ru_maxrss * 1024 / 1e6:.0f} MB at the peak, "
        f"load average {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure spillway estimate on a generated log.")
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--json", action="store_true", help="write JSON, not TSV")
    parser.add_argument("--gzip", action="store_true")
    parser.add_argument("--large", type=float, default=3, help="percent of rows in large transfers")
    parser.add_argument("--policy", help="a Zeek script to pass on")
    given = parser.parse_args()
    for rows in given.rows:
        with tempfile.TemporaryDirectory() as name:
            # A child's peak memory starts at its parent's, so the log is made in another process.
            arguments = Path(name), rows, given.large, given.json, given.gzip
            with ProcessPoolExecutor(1) as generator:
                generator.submit(generate, *arguments).result()
            measure(Path(name), rows, ["--policy", given.policy] if given.policy else [])


if __name__ == "__main__":
    main()
