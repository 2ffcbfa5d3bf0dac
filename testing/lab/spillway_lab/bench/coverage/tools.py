"""The transfer tools: each one's real server and client, and the shipped policy that it runs under.

Each tool also has a forbidden twin, which is the same transfer between the same two hosts, but
differs in one thing that the policy names.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from spillway_lab import encrypted, gridftp
from spillway_lab.encrypted import Encrypted
from spillway_lab.gsi import Authority
from spillway_lab.lab import DOWNLOADS, FOLDER, Lab
from spillway_lab.network import DTN, REMOTE, Host
from spillway_lab.processes import Daemon, run

OBJECT_BYTES = 4_000_000
_PARALLEL_OBJECTS = 32
_DATA = FOLDER / "data"
# The key is whether the policy allows the port.
_HTTPS, _SSH, _XROOTD = {True: 443, False: 8443}, {True: 22, False: 2222}, {True: 1094, False: 1095}
SERVER_PORTS = [port for ports in (_HTTPS, _SSH, _XROOTD) for port in ports.values()]

# Starts a client that copies the files into DOWNLOADS, as the allowed transfer or as its twin.
Fetch = Callable[[Sequence[Path], bool], Daemon]


class Tool(NamedTuple):
    policy: str
    # What the policy forbids in the twin.
    twin: str
    serve: Callable[[Lab], Fetch]
    # Whether the data is many small files, and not one large one.
    objects: bool = False


def _served(file: Path) -> Path:
    return Path("/") / file.relative_to(_DATA)


def _start(lab: Lab, host: Host, port: int, *command: object) -> None:
    server = lab.spawn(f"server-{port}", *command, host=host.name)
    server.wait_until("a server", lambda: run("ss", "-Htln", f"sport = {port}", host=host.name))


def _gridftp(lab: Lab) -> Fetch:
    def fetch(files: Sequence[Path], _allowed: bool) -> Daemon:
        source = gridftp.url_of(gridftp.exported(files[0], FOLDER))
        return lab.copy("-p", 4, source, f"file://{DOWNLOADS}/").client

    return fetch


def _gridftp_encrypted(lab: Lab) -> Fetch:
    site = Encrypted(lab)

    def fetch(files: Sequence[Path], _allowed: bool) -> Daemon:
        source = encrypted.url_of(gridftp.exported(files[0], FOLDER))
        return site.copy("-p", 4, "-dcpriv", source, f"file://{DOWNLOADS}/").client

    return fetch


def _globus(lab: Lab) -> Fetch:
    site = Encrypted(lab)
    site.reporter.stop()

    def fetch(files: Sequence[Path], allowed: bool) -> Daemon:
        ports = gridftp.DATA_PORTS if allowed else "52000,53000"
        target = f"file://{DOWNLOADS}/"
        return site.copy("-p", 4, encrypted.url_of(files[0]), target, ports=ports).client

    return fetch


def _start_xrootd(lab: Lab, port: int, *directives: str) -> None:
    state = FOLDER / f"xrootd-{port}"
    state.mkdir()
    state.chmod(0o777)
    lines = "all.export /", f"oss.localroot {_DATA}", "xrd.network nodnr", *directives
    config = state / "xrootd.cfg"
    config.write_text("\n".join([*lines, f"all.adminpath {state}", f"all.pidpath {state}", ""]))
    _start(
        lab,
        DTN,
        port,
        *gridftp.without_dns(FOLDER),
        "xrootd",
        "-c",
        config,
        "-R",
        "nobody",
        "-p",
        port,
    )


def _xrdcp(lab: Lab, port: int, file: Path, query: str = "") -> Daemon:
    source = f"root://{DTN.ipv4}:{port}/{_served(file)}{query}"
    command = *gridftp.without_dns(FOLDER), "xrdcp", "--silent", source, DOWNLOADS
    return lab.spawn("xrdcp", *command, host=REMOTE.name)


def _xrootd(lab: Lab) -> Fetch:
    for port in _XROOTD.values():
        _start_xrootd(lab, port)
    return lambda files, allowed: _xrdcp(lab, _XROOTD[allowed], files[0])


def _scitags(lab: Lab) -> Fetch:
    activities = [{"activityName": "production", "activityId": 4}]
    experiments = [{"expName": f"e{n}", "expId": n, "activities": activities} for n in (2, 3)]
    registry = FOLDER / "scitags.json"
    registry.write_text(json.dumps({"modified": "never", "experiments": experiments}))
    # With `ffdest origin` the fireflies go to the client, and to no collector.
    marks = ["use firefly scitag", "domain any", "ffdest origin"]
    marks += [f"defsfile {registry}", "map2exp default e3"]
    _start_xrootd(lab, _XROOTD[True], *(f"xrootd.pmark {each}" for each in marks))

    def fetch(files: Sequence[Path], allowed: bool) -> Daemon:
        tag = (2 if allowed else 3) << 6 | 4
        return _xrdcp(lab, _XROOTD[True], files[0], f"?scitag.flow={tag}")

    return fetch


def _web(lab: Lab, server: Host, client: Host, protocol: str, *options: object) -> Fetch:
    keys = FOLDER / "gsi"
    Authority(keys)
    for port in _HTTPS.values():
        tls = "--cert", keys / "server.pem", "--key", keys / "server.key"
        serve = "rclone", "--config", "/dev/null", "serve", protocol, _DATA, "--read-only"
        _start(lab, server, port, *serve, "--addr", f"{server.ipv4}:{port}", *tls)

    def fetch(files: Sequence[Path], allowed: bool) -> Daemon:
        urls = [f"https://{server.ipv4}:{_HTTPS[allowed]}{_served(file)}" for file in files]
        curl = "curl", "--disable", "--no-progress-meter", "--fail", "--noproxy", "*", "--http1.1"
        saving = "--cacert", keys / "ca.pem", "--output-dir", DOWNLOADS, "--remote-name-all"
        return lab.spawn("curl", *curl, *saving, *options, *urls, host=client.name)

    return fetch


def _https(lab: Lab) -> Fetch:
    return _web(lab, DTN, REMOTE, "webdav")


def _objects(lab: Lab) -> Fetch:
    # Each object has a connection of its own, which is the hardest case for a threshold.
    options = "--parallel", "--parallel-immediate", "--parallel-max", _PARALLEL_OBJECTS
    return _web(lab, REMOTE, DTN, "http", *options, "--header", "Connection: close")


def _ssh(lab: Lab) -> Fetch:
    home = FOLDER / "ssh"
    (home / ".ssh").mkdir(parents=True)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "key")
    (home / "key.pub").rename(home / ".ssh/authorized_keys")
    run("dropbearkey", "-t", "ed25519", "-f", home / "host-key")
    # Only the server sees this list of accounts, so the host's own keys play no part.
    (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/sh\n")
    accounts = "sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"', home / "passwd"
    for port in _SSH.values():
        options = "-F", "-E", "-s", "-r", home / "host-key", "-P", home / "pid", "-p", port
        _start(lab, DTN, port, *accounts, "dropbear", *options)

    def fetch(files: Sequence[Path], allowed: bool) -> Daemon:
        scp = "scp", "-B", "-F", "/dev/null", "-i", home / "key", "-P", _SSH[allowed]
        unchecked = "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"
        source = f"root@{DTN.ipv4}:{files[0]}"
        return lab.spawn("scp", *scp, *unchecked, source, DOWNLOADS, host=REMOTE.name)

    return fetch


TOOLS = {
    "gridftp": Tool("gridftp.zeek", "another directory", _gridftp),
    "gridftp-encrypted": Tool("gridftp.zeek", "another directory", _gridftp_encrypted),
    "globus": Tool("globus.zeek", "other data ports", _globus),
    "xrootd": Tool("xrootd.zeek", "another port", _xrootd),
    "scitags": Tool("scitags.zeek", "another experiment", _scitags),
    "https": Tool("https.zeek", "another port", _https),
    "objects": Tool("s3.zeek", "another port", _objects, objects=True),
    "ssh": Tool("ssh.zeek", "another port", _ssh),
}
