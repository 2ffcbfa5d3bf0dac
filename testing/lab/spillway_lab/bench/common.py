"""The parts that benchmarks share: options, the sandbox, progress, medians, tables and plots."""

import importlib.util
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from spillway_lab.cli import enter, inside, plain_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_REPEATS = 100


class Spread(NamedTuple):
    """A median, with the least and the greatest value. `f"{spread:.1f}"` is `2.0 (1.5-4.1)`."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        median, low, high = (format(value, spec) for value in self)
        return median if low == high else f"{median} ({low}\N{EN DASH}{high})"

    def as_json(self, digits: int = 3) -> dict[str, float]:
        return {name: round(value, digits) for name, value in self._asdict().items()}


def percentile(values: Iterable[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


def _check_plot(_context: click.Context, _option: object, path: Path | None) -> Path | None:
    """Check `--plot` before the benchmark runs, so that a mistake does not waste the run."""
    if path and (path.suffix not in (".png", ".svg") or not path.parent.is_dir()):
        raise click.BadParameter("name a .png or .svg file in a folder that exists")
    if path and importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs another package: pip install matplotlib")
    return path


quick_option = click.option("--quick", is_flag=True, help="Make a short run, of under 45 s.")
# The value is None unless it is given, because the default depends on --quick.
repeats_option = click.option(
    "--repeats", type=click.IntRange(1, MAX_REPEATS), help="How often to measure each case."
)
plot_option = click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_check_plot,
    help="Draw the results in this PNG or SVG file.",
)


@contextmanager
def sandboxed() -> Iterator[None]:
    """Check the machine, then run the same command line again in the sandbox."""
    with plain_errors():
        if click.get_current_context().find_root().command is not inside:
            enter(*sys.argv[1:])
        yield


def progress(step: str) -> None:
    click.echo(f"Measuring: {step}", err=True)


def print_markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table that reads well in a terminal and can be pasted into docs/performance.md."""
    lines = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        click.echo(f"| {' | '.join(map(str.ljust, line, widths))} |")


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure of this size in inches, and save it when the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Keeping text as text, with fixed ids and no date, makes an SVG small and its diffs readable.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "spillway"}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        try:
            figure.savefig(path, metadata={"Date": None})
        except OSError as error:
            raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
