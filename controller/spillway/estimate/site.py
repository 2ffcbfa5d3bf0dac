"""Have Zeek judge the large transfers by the site's own policy."""

import json
from collections.abc import Iterator, Sequence
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from spillway.estimate.border import Hosts
from spillway.estimate.gain import GRANTS, GainCounter, Span
from spillway.estimate.load import SECOND
from spillway.estimate.ranking import protocols_in
from spillway.estimate.result import EstimateError
from spillway.estimate.transfers import Connection, Thresholds, Transfer
from spillway.explain.site_policy import TIMEOUT, run_driver

_CASES_PER_FILE = 10_000
# Zeek is taken to hang if it needs longer than this for each case.
_SECONDS_PER_CASE = 0.05
_MOST_PROBLEMS = 10
_FIELDS = (
    *("service", "client", "orig_p", "server", "resp_p", "tcp", "client_sends", "size", "start"),
    *("end", "passes_at", "shown", "identified"),
)
# The triggers that stock Zeek's names for protocols prove.
_SHOWN = {"gridftp-data": "Spillway::GRIDFTP_DATA", "ftp-data": "Spillway::FTP"}


class Site:
    """A site's policy. `ask` each transfer, then `judge`, then `count` each in the same order."""

    def __init__(self, scripts: Sequence[Path], folder: Path) -> None:
        """With no scripts, the policy is the one that zeekctl last deployed."""
        self._scripts, self._folder = scripts, folder
        self.problems: list[str] = []
        self._lines: list[str] = []
        self._files = self.cases = 0
        found = self._run("describe.zeek", {}, TIMEOUT)
        self.limits = Thresholds(
            threshold_bytes=max(found["threshold_bytes"], 1),
            threshold_time=max(round(found["threshold_time"] * SECOND), 1),
            idle_timeout=round(found["idle_timeout"] * SECOND),
        )
        self.switched_off: list[str] = sorted(found["switched_off"])
        self.unanswerable: dict[str, list[str]] = dict(sorted(found["unanswerable"].items()))
        self._local, self._remote = _hosts(found["local_hosts"]), _hosts(found["remote_hosts"])

    def _run(self, driver: str, question: dict[str, object], timeout: float) -> Any:
        script = Path(__file__).with_name(driver)
        found = run_driver(script, json.dumps(question), self._scripts, self._folder, timeout)
        self.problems = list(dict.fromkeys(self.problems + found["problems"]))[:_MOST_PROBLEMS]
        return found["answers"]

    def _names(self, transfer: Transfer) -> bool:
        client, server, local, remote = *transfer.service[:2], self._local, self._remote
        return (client in local and server in remote) or (server in local and client in remote)

    def ask(self, transfer: Transfer) -> None:
        if not self._names(transfer):
            return
        client, server, port, proto = transfer.service
        tcp = proto == "tcp"
        if tcp:
            whole = transfer.size, transfer.connections[0].start, transfer.end, transfer.passes_at
            self._add_case(True, client, None, server, port, tcp, False, *whole, None, False)
        for each in transfer.connections:
            names = protocols_in(each.protocols)
            shown = next((_SHOWN[name] for name in _SHOWN if name in names), None)
            ends = client, each.orig_p, server, port, tcp, each.client_sends
            times = each.start, each.end, each.passes_at(self.limits)
            self._add_case(False, *ends, each.size, *times, shown, bool(names))

    def _add_case(self, *cells: object) -> None:
        self.cases += 1
        self._lines.append("\t".join(map(_cell, cells)))
        if len(self._lines) >= _CASES_PER_FILE:
            self._flush()

    def _flush(self) -> None:
        if self._lines:
            lines = ["\t".join(("#fields", *_FIELDS)), *self._lines, ""]
            (self._folder / f"cases-{self._files}").write_text("\n".join(lines))
            self._files += 1
            self._lines.clear()

    def judge(self, *, switch_on: bool) -> Iterator[str]:
        """Run Zeek, and return its answers, which `count` takes."""
        self._flush()
        question: dict[str, object] = {"files": self._files, "switch_on": switch_on}
        self._run("judge.zeek", question, TIMEOUT + self.cases * _SECONDS_PER_CASE)
        answers = (self._folder / "spans").rename(self._folder / f"spans-{switch_on}")
        if sum(1 for _ in _lines(answers)) != self.cases:
            raise EstimateError("Zeek could not judge every transfer: " + "; ".join(self.problems))
        return _lines(answers)

    def count(self, transfer: Transfer, answers: Iterator[str], gain: GainCounter) -> None:
        if not self._names(transfer):
            gain.stay(transfer, "other_hosts")
            return
        whole = _parse(next(answers)) if transfer.service.proto == "tcp" else []
        if covered := any(span["code"] in GRANTS for span in whole):
            gain.add_service(transfer, _spans(whole, transfer))
        for each in transfer.connections:
            answer = next(answers)
            if not covered:
                gain.add_connection(transfer.service, each, _spans(_parse(answer), each))


def _parse(answer: str) -> Any:
    return json.loads(answer, strict=False)


def _spans(answer: Any, of: Transfer | Connection) -> list[Span]:
    """Read Zeek's answer. Zeek judged by the final size, so a grant waits here for `min_size`."""
    first = of.start if isinstance(of, Connection) else of.connections[0].start
    continues = isinstance(of, Transfer) and of.continues
    spans = []
    for each in answer:
        start, end = each["start"], each["end"]
        reached = min(first + (of.end - first) * each["min_size"] // of.size, end)
        if each["min_size"] and start < reached and not continues:
            spans.append(Span(start, reached, "min_size", each["policy"]))
            start = reached
        if start < end:
            spans.append(Span(start, end, each["code"], each["policy"]))
    return spans


def _hosts(subnets: Sequence[str]) -> Hosts:
    # Zeek counts IPv4 addresses as part of [::]/0.
    return Hosts(map(ip_network, [*subnets, *["0.0.0.0/0"] * ("::/0" in subnets)]))


def _cell(value: object) -> str:
    return "-" if value is None else "FT"[value] if isinstance(value, bool) else str(value)


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        yield from file
