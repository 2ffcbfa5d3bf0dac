"""A private etcd cluster, with the settings and the kind of certificates that the guide gives."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from spillway_lab.processes import Daemon, run, wait_for
from spillway_lab.requirements import LabError

_NEW = "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
_AS_CA = "-addext basicConstraints=critical,CA:true -addext keyUsage=keyCertSign"
PORT = 2379


class Etcd:
    def __init__(self, folder: Path, hosts: Mapping[str, str | None]) -> None:
        """Start a member at each of these addresses, on the host that has it."""
        self.folder, addresses = folder, list(hosts)
        self.endpoints = [f"https://{address}:{PORT}" for address in addresses]
        self._peers = [f"https://{address}:2380" for address in addresses]
        self._cluster = ",".join(f"m{number}={url}" for number, url in enumerate(self._peers))
        folder.mkdir()
        self._issue("etcd-ca", *_AS_CA.split())
        signed = "-CA", folder / "etcd-ca.pem", "-CAkey", folder / "etcd-ca.key"
        names = ",".join(f"IP:{address}" for address in addresses)
        self._issue("etcd", *signed, "-addext", f"subjectAltName={names}")
        self._issue("etcd-client", *signed, "-addext", "extendedKeyUsage=clientAuth")
        self.members = [self._start(number, host) for number, host in enumerate(hosts.values())]

    @property
    def section(self) -> dict[str, object]:
        """The keys of `[etcd]` that every controller has."""
        files = {"ca": "etcd-ca.pem", "certificate": "etcd-client.pem", "key": "etcd-client.key"}
        return {"endpoints": self.endpoints} | {k: str(self.folder / v) for k, v in files.items()}

    def ctl(self, *arguments: object) -> str:
        section = self.section
        login = "--cacert", section["ca"], "--cert", section["certificate"], "--key", section["key"]
        chosen = "--endpoints" in arguments
        endpoints = () if chosen else ("--endpoints", ",".join(self.endpoints))
        return run("etcdctl", *login, *endpoints, *arguments)

    def leader(self) -> Daemon:
        """Return the member that leads etcd's own consensus."""

        def find() -> Daemon | None:
            with suppress(LabError):
                states = json.loads(self.ctl("endpoint", "status", "-w", "json"))
                for each in states:
                    if each["Status"].get("leader") == each["Status"]["header"]["member_id"]:
                        return self.members[self.endpoints.index(each["Endpoint"])]
            return None

        return wait_for("etcd's leader", find)

    def save(self, snapshot: Path) -> None:
        self.ctl("--endpoints", self.endpoints[0], "snapshot", "save", snapshot)

    def restore(self, snapshot: Path | None) -> None:
        """Stop every member, and start it again from a snapshot, or with None from nothing."""
        self.stop()
        for number, member in enumerate(self.members):
            shutil.rmtree(data := self.folder / f"m{number}")
            if snapshot:
                run(
                    *("etcdctl", "snapshot", "restore", snapshot, f"--name=m{number}"),
                    *(f"--data-dir={data}", f"--initial-cluster={self._cluster}"),
                    f"--initial-advertise-peer-urls={self._peers[number]}",
                )
            member.start()

    def stop(self) -> None:
        for member in self.members:
            member.stop()

    def _issue(self, name: str, *options: object) -> None:
        files = "-keyout", self.folder / f"{name}.key", "-out", self.folder / f"{name}.pem"
        run(*_NEW.split(), "-days", "2", "-subj", f"/O={name}", *files, *options)

    def _start(self, number: int, host: str | None) -> Daemon:
        client, peer = self.endpoints[number], self._peers[number]
        settings = {
            "NAME": f"m{number}",
            "DATA_DIR": f"m{number}",
            "INITIAL_CLUSTER": self._cluster,
            **dict.fromkeys(("LISTEN_CLIENT_URLS", "ADVERTISE_CLIENT_URLS"), client),
            **dict.fromkeys(("LISTEN_PEER_URLS", "INITIAL_ADVERTISE_PEER_URLS"), peer),
            "AUTO_COMPACTION_RETENTION": "5m",
        }
        for side in ("", "PEER_"):
            settings |= {
                f"{side}CERT_FILE": "etcd.pem",
                f"{side}KEY_FILE": "etcd.key",
                f"{side}TRUSTED_CA_FILE": "etcd-ca.pem",
                f"{side}CLIENT_CERT_AUTH": "true",
            }
        variables = {f"ETCD_{key}": value for key, value in settings.items()}
        return Daemon(self.folder / f"m{number}.log", ["etcd"], host=host, env=variables)
