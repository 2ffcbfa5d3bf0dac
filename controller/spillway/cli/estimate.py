"""The command `spillway estimate`."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import click
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.console import Console
from rich.progress import Progress as ProgressBar

from spillway.api.settings import ConfigError
from spillway.api.values import IPNetwork, parse_network, printable
from spillway.cli.common import Parsed, json_option, print_json, print_table
from spillway.config.networks import read_networks
from spillway.estimate.page import estimate_page
from spillway.estimate.result import Estimate, EstimateError
from spillway.estimate.rows import MAX_BYTES
from spillway.estimate.run import Progress, Question, make_estimate
from spillway.estimate.tables import NO_POLICY, sections, summary, tables, warnings
from spillway.estimate.transfers import Thresholds
from spillway.explain.zeekctl import ZeekError, find_installation

# Where there is no terminal, a line of progress is printed this often, in seconds.
PROGRESS_INTERVAL = 5.0


def _parse_size(text: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if not 1000 <= size <= MAX_BYTES:
        raise ValueError("give a size from 1kB to 1PB, such as 100MB")
    return size


def _parse_prefixes(text: str) -> list[IPNetwork]:
    return [parse_network(each.strip()) for each in text.split(",")]


def _deployed_networks(deployed: bool) -> list[IPNetwork]:
    """Zeek's own columns count all private address space as local, which Spillway does not."""
    with suppress(ZeekError, ConfigError):
        return read_networks(find_installation().config_dir / "networks.cfg") if deployed else []
    return []


@click.command()
@click.argument(
    "places",
    metavar="PATH...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
@click.option(
    "--local",
    type=Parsed("prefixes", _parse_prefixes),
    multiple=True,
    help="The site's prefixes. Repeat it, or use commas.  "
    "[default: networks.cfg with --deployed, or else local_orig and local_resp]",
)
@click.option(
    "--threshold",
    type=Parsed("size", _parse_size),
    help="The size of a large transfer.  [default: 10MB, or the policy's threshold_bytes]",
)
@click.option(
    "--policy",
    "scripts",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="Also say what this Zeek script would have bypassed. Repeat it for more.",
)
@click.option("--deployed", is_flag=True, help="Do so for the scripts that zeekctl last deployed.")
@click.option(
    "--limit",
    type=click.IntRange(1, 1000),
    default=20,
    show_default=True,
    help="The number of pairs and of services to list. The starting policy has those pairs.",
)
@json_option
@click.option("--html", "as_html", is_flag=True, help="Print one web page with charts.")
@click.option(
    "--starting-policy", "as_policy", is_flag=True, help="Print only the starting policy."
)
def estimate(
    places: Sequence[Path],
    local: Sequence[Sequence[IPNetwork]],
    threshold: int | None,
    scripts: Sequence[Path],
    deployed: bool,
    limit: int,
    as_json: bool,
    as_html: bool,
    as_policy: bool,
) -> None:
    """Estimate from conn.log what Spillway would take off the firewall and the sensors.

    Each PATH is a conn.log, or a folder that has some at any depth. They may be TSV or JSON, and
    plain or gzipped. Only --policy and --deployed need Zeek.

    \b
      spillway estimate /opt/zeek/logs
      spillway estimate /opt/zeek/logs --starting-policy > start.zeek
      spillway estimate /opt/zeek/logs --policy start.zeek --html > gain.html
    """
    if as_json + as_html + as_policy > 1:
        raise click.UsageError("give only one of --json, --html and --starting-policy")
    if scripts and deployed:
        raise click.UsageError("give only one of --policy and --deployed")
    if threshold and (scripts or deployed):
        raise click.UsageError(
            "a policy has its own threshold; leave out --threshold, and redef "
            "Spillway::threshold_bytes in the policy"
        )
    question = Question(
        places,
        local=[prefix for each in local for prefix in each] or _deployed_networks(deployed),
        limits=Thresholds(threshold) if threshold else Thresholds(),
        scripts=scripts if scripts or deployed else None,
        limit=limit,
    )
    try:
        with _show_progress() as progress:
            found = make_estimate(question, progress)
    except (EstimateError, ZeekError) as error:
        raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None
    if as_json:
        print_json(found)
    elif as_html:
        click.echo(estimate_page(found))
    elif as_policy:
        for line in warnings(found):
            click.echo(printable(line), err=True)
        if not found.starting_policy:
            raise click.ClickException("no listed pair of hosts would have had a bypass")
        click.echo(found.starting_policy, nl=False)
    else:
        _print_text(found)


@contextmanager
def _show_progress() -> Iterator[Progress]:
    """Show a bar on a terminal. Elsewhere, print a line now and then if the run is long."""
    if sys.stderr.isatty():
        with ProgressBar(console=Console(stderr=True), transient=True) as bar:
            tasks = {}

            def move_bar(step: str, done: int, size: int | None) -> None:
                if step not in tasks:
                    for task in bar.task_ids:
                        bar.remove_task(task)
                    tasks[step] = bar.add_task(step, total=size)
                bar.update(tasks[step], completed=done)

            yield move_bar
        return
    printed = time.monotonic()

    def print_line(step: str, done: int, size: int | None) -> None:
        nonlocal printed
        if time.monotonic() - printed >= PROGRESS_INTERVAL:
            printed = time.monotonic()
            click.echo(f"{step}: {min(done / size, 1):.0%}" if size else step, err=True)

    yield print_line


def _print_text(found: Estimate) -> None:
    for line in summary(found) + warnings(found):
        click.echo(printable(line))
    for section in sections(found):
        click.echo(f"\n{section.title}")
        for line in section.lines:
            click.echo(printable(line))
        if section.outcomes.rows:
            print_table(section.outcomes.headings, section.outcomes.rows)
    for table in tables(found):
        click.echo(f"\n{table.title}")
        if table.rows:
            print_table(table.headings, table.rows)
        else:
            click.echo(table.empty)
    click.echo(f"\nStarting policy\n{found.starting_policy.rstrip() or NO_POLICY}")
