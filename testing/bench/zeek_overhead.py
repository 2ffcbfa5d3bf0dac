"""How many instructions the package adds to Zeek on ordinary traffic.

Run from a checkout, with Valgrind installed:

    .venv/bin/python testing/bench/zeek_overhead.py [CONNECTIONS]

Valgrind counts the same however busy the machine is. Start-up is included.
"""

import os
import random
import re
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from spillway_lab.requirements import find_zeek

BTEST = Path(__file__).resolve().parents[1] / "btest"
EXAMPLES = BTEST.parents[1] / "zeek-pkg/examples"
SCRIPTS = {
    "Zeek alone": [],
    "all the example policies": sorted(EXAMPLES.glob("*.zeek")),
    "a policy that covers every connection's hosts": [BTEST / "lib/project-x.zeek"],
}
MIX = {"tls": 40, "dns": 30, "http": 20, "unanswered": 10}


def escaped(data: bytes) -> str:
    return "".join(f"\\x{byte:02x}" for byte in data) + "\\c"


def client_hello() -> bytes:
    sent, context = ssl.MemoryBIO(), ssl.create_default_context()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="www.example.org").do_handshake()
    return sent.read()


def dialogue(count: int) -> Iterator[str]:
    """Short connections from any campus host: the fewer packets, the more the package shows."""
    chance = random.Random(1)
    hello = escaped(client_hello())
    answer = bytes.fromhex("16030300320200002e0303" + "11" * 32 + "001301000006002b00020304")
    record = b"\x17\x03\x03\x01\x00" + bytes(256)
    question = b"\x03www\x07example\x03org\0\0\x01\0\x01"
    address = bytes.fromhex("c00c000100010000003c0004c6336401")
    for n, kind in enumerate(chance.choices(list(MIX), list(MIX.values()), k=count)):
        near, far = chance.randint(1, 254), chance.randint(1, 254)
        ends = f"192.0.2.{near}:{10000 + n % 50000} 198.51.100.{far}"
        if kind == "tls":
            yield from (f"open A {ends}:443", f"A> {hello}", f"A< {escaped(answer + record)}")
            yield from (f"A> {escaped(record)}", "close A")
        elif kind == "dns":
            yield f"udp A {ends}:53"
            yield f"A> {escaped(bytes.fromhex('000101000001000000000000') + question)}"
            yield f"A< {escaped(bytes.fromhex('000181800001000100000000') + question + address)}"
        elif kind == "http":
            yield from (f"open A {ends}:80", r"A> GET / HTTP/1.1\x0d\x0aHost: example.org\x0d\x0a")
            yield from (r"A< HTTP/1.1 204 No Content\x0d\x0a", "close A")
        else:
            yield f"syn A {ends}:23"


def instructions(capture: Path, scripts: list[Path]) -> int:
    zeek = find_zeek()
    standard = subprocess.check_output([zeek.with_name("zeek-config"), "--zeekpath"], text=True)
    env = {
        "ZEEKPATH": f"{BTEST}/lib:{standard.strip()}",
        "ZEEK_SEED_FILE": f"{BTEST}/lib/random.seed",
    }
    valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*valgrind, str(zeek), "-Cr", str(capture), *map(str, scripts)],
            cwd=folder,
            env=os.environ | env,
            capture_output=True,
            text=True,
            check=True,
        )
    return int(re.findall(r"I +refs: +([\d,]+)", done.stderr)[-1].replace(",", ""))


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        text, capture = Path(folder, "dialogue"), Path(folder, "ordinary.pcap")
        text.write_text("\n".join(dialogue(count)))
        subprocess.run([BTEST / "tools/make-pcap", text, capture], check=True)
        counts = list(pool.map(lambda scripts: instructions(capture, scripts), SCRIPTS.values()))
    for name, total in zip(SCRIPTS, counts, strict=True):
        print(f"{total:>16,}  {total / counts[0] - 1:+7.2%}  {name}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50_000)
