"""Make an estimate: read the logs, find the large transfers, and add up what they would gain."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from rich.filesize import decimal

from spillway.api.values import IPNetwork, printable
from spillway.estimate.border import Border, crosses
from spillway.estimate.database import SIZE_CLASSES, Database, Totals, open_database
from spillway.estimate.files import ConnLogs
from spillway.estimate.gain import GainCounter, Span
from spillway.estimate.load import SECOND, bits_per_second
from spillway.estimate.ranking import Ranking
from spillway.estimate.result import (
    Estimate,
    EstimateError,
    Input,
    Large,
    PolicyGain,
    Settings,
    Side,
    SizeClass,
)
from spillway.estimate.site import Site
from spillway.estimate.starting_policy import starting_policy
from spillway.estimate.transfers import Thresholds, Transfer, find_transfers

# This is told the present step, how much of it is done, and its size if that is known.
Progress = Callable[[str, int, int | None], object]


@dataclass(frozen=True)
class Question:
    places: Sequence[Path]
    local: Sequence[IPNetwork] = ()
    limits: Thresholds = field(default_factory=Thresholds)
    # The site's scripts, whose settings replace `limits`. An empty list stands for those that
    # zeekctl deployed, and None for no policy.
    scripts: Sequence[Path] | None = None
    limit: int = 20


def make_estimate(question: Question, progress: Progress) -> Estimate:
    progress("Finding the logs", 0, None)
    logs = ConnLogs(question.places)
    if not logs.paths:
        places = ", ".join(map(str, question.places))
        raise _error(f"there is no conn.log in {places}", logs.problems())
    try:
        with TemporaryDirectory(prefix="spillway-") as name:
            folder, scripts = Path(name), question.scripts
            site = None if scripts is None else Site(scripts, folder)
            limits = site.limits if site else question.limits
            with open_database(folder, limits) as database:
                _read(logs, database, progress)
                return _Run(question, limits, database, folder, progress).estimate(logs, site)
    except OSError as error:
        raise EstimateError(
            f"cannot work in {gettempdir()}, which TMPDIR sets: {error.strerror}"
        ) from None


def _read(logs: ConnLogs, database: Database, progress: Progress) -> None:
    database.read(logs.blocks(lambda done: progress("Reading the logs", done, logs.size)))
    if not database.totals.connections:
        damage = [each.describe() for each in database.totals.damage.values()]
        raise _error("the logs have no connections", logs.problems() + damage)


def _error(message: str, causes: Sequence[str]) -> EstimateError:
    return EstimateError("\n".join(map(printable, [message, *causes])))


class _Run:
    """Makes an estimate from a database that has read the logs."""

    def __init__(
        self,
        question: Question,
        limits: Thresholds,
        database: Database,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._question, self._limits, self._database = question, limits, database
        self._folder, self._progress = folder, progress
        self._border = Border(question.local, logs_know=database.totals.crossing > 0)
        progress("Sorting the connections", 0, None)
        self._candidates = database.narrow()

    def _transfers(self, step: str) -> Iterator[tuple[Transfer, Side]]:
        done = shown = 0
        for service, connections in self._database.services():
            for transfer in find_transfers(service, connections, self._limits):
                yield transfer, self._border.local_side(transfer)
                if (done := done + len(transfer.connections)) >= shown:
                    self._progress(step, done, self._candidates)
                    shown = done + 10_000

    def estimate(self, logs: ConnLogs, site: Site | None) -> Estimate:
        limits, totals = self._limits, self._database.totals
        ranking = Ranking(self._question.limit)
        possible = GainCounter(limits, self._folder / "possible")
        sides = set[Side]()
        for transfer, side in self._transfers("Finding the large transfers"):
            sides.add(side)
            bypassed = 0
            if not crosses(side):
                possible.stay(transfer, "not_crossing")
            elif transfer.passes_at is None:
                possible.stay(transfer, "unrecognised")
            else:
                span = Span(transfer.passes_at, transfer.end, "bypass")
                bypassed = possible.add_service(transfer, [span])
            ranking.add(transfer, side, bypassed)
            if site and crosses(side):
                site.ask(transfer)
        large, pairs, (services, more_services) = ranking.total, ranking.pairs(), ranking.services()
        policy = self._policy_gain(site) if site else None
        return Estimate(
            input=Input(
                files=len(totals.files),
                damaged_lines=totals.damaged_lines,
                damage=list(totals.damage.values()),
                problems=[printable(each) for each in logs.problems()],
            ),
            settings=Settings(
                threshold_bytes=limits.threshold_bytes,
                threshold_time=limits.threshold_time / SECOND,
                idle_timeout=limits.idle_timeout / SECOND,
            ),
            since=totals.since / SECOND,
            until=totals.until / SECOND,
            connections=totals.connections.total(),
            corrected_connections=totals.corrected,
            bytes=totals.bytes.total(),
            peak_bits_per_second=bits_per_second(totals.load.peak()[1]),
            sizes=[
                SizeClass(least_bytes=n, connections=totals.connections[i], bytes=totals.bytes[i])
                for i, n in enumerate(SIZE_CLASSES)
            ],
            large=Large(
                transfers=large.transfers,
                connections=large.connections,
                bytes=large.bytes,
                share=large.bytes / (totals.bytes.total() or 1),
            ),
            pairs=pairs,
            more_pairs=large.pairs - len(pairs),
            services=services,
            more_services=more_services,
            possible=possible.finish(self._database),
            policy=policy,
            starting_policy=starting_policy(pairs, limits),
            notes=[*_notes(totals, sides, limits), *(site.problems if site else ())],
        )

    def _policy_gain(self, site: Site) -> PolicyGain:
        self._progress(f"Judging {site.cases:,} cases in Zeek", 0, None)
        runs = [
            (site.judge(switch_on=on), GainCounter(self._limits, self._folder / f"policy-{on}"))
            for on in ((False, True) if site.switched_off else (False,))
        ]
        for transfer, side in self._transfers("Adding up the policy's shunts"):
            for answers, gain in runs:
                if crosses(side):
                    site.count(transfer, answers, gain)
                else:
                    gain.stay(transfer, "not_crossing")
        gains = [gain.finish(self._database) for _, gain in runs]
        return PolicyGain(
            as_written=gains[0],
            switched_off=site.switched_off,
            switched_on=gains[1] if site.switched_off else None,
            unanswerable=site.unanswerable,
        )


def _notes(totals: Totals, sides: set[Side], limits: Thresholds) -> Iterator[str]:
    if "unknown" in sides:
        yield (
            "The logs do not always say which host is local, so such transfers are taken to cross "
            "the border. Name your prefixes with --local."
        )
    elif sides and not any(map(crosses, sides)):
        yield "No large transfer has one local host and one remote host. Check --local."
    if totals.corrected:
        yield (
            f"Connections whose orig_bytes or resp_bytes is far from the IP bytes that Zeek saw: "
            f"{totals.corrected:,}. They count by their IP bytes."
        )
    if totals.untimed:
        yield (
            f"Connections of {decimal(limits.threshold_bytes)} or more that have no duration: "
            f"{totals.untimed:,}. Their bytes count at their start, so the peaks may be too high."
        )
