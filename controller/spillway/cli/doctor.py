"""The command `spillway doctor`."""

import asyncio
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from spillway.api.access import ca_option
from spillway.api.client import check_url
from spillway.api.values import printable
from spillway.cli.common import PATH, Parsed, json_option, print_json
from spillway.doctor.checks import CHECKS, examine
from spillway.doctor.facts import USUAL_CONFIG, gather

_COLOURS = {"ok": "green", "broken": "red", "unknown": "yellow"}


@click.command()
@click.option(
    "-c",
    "--config",
    type=click.Path(path_type=Path, readable=False),
    help=f"The controller's config. Default: {USUAL_CONFIG}, if this host has it.",
)
@click.option(
    "--url",
    envvar="SPILLWAY_URL",
    show_envvar=True,
    type=Parsed("url", check_url),
    help="The controller's API. Default: the config's, or else that in zeekctl.cfg.",
)
@click.option(
    "--token-file",
    type=PATH,
    help="A file with the token. Default: SPILLWAY_TOKEN, the file SPILLWAY_TOKEN_FILE, "
    "admin.token or prometheus.token beside the config, or else that in zeekctl.cfg.",
)
@ca_option
@json_option
def doctor(
    config: Path | None,
    url: str | None,
    token_file: Path | None,
    ca_file: Path | None,
    as_json: bool,
) -> None:
    """Check every link from Zeek to the switch, and say what to fix.

    Run it on the controller's host and on Zeek's manager. A link that cannot be seen from this
    host is unknown. It changes nothing, sends no traffic, and exits with 1 if a link is broken.
    """
    found = list(examine(asyncio.run(gather(config, url, token_file, ca_file))))
    counts = Counter(finding.state for _, finding in found)
    if as_json:
        links = [{"link": link, **asdict(finding)} for link, finding in found]
        print_json({"ok": not counts["broken"], "links": links})
    else:
        width = max(len(link) for link, _ in CHECKS)
        for link, finding in found:
            state = click.style(f"{finding.state:7}", fg=_COLOURS[finding.state])
            click.echo(f"{state}  {link:{width}}  {printable(finding.detail)}")
            if finding.remedy:
                click.echo(f"{'':7}  {'':{width}}  -> {printable(finding.remedy)}")
        summary = f"{counts['ok']} ok, {counts['broken']} broken, {counts['unknown']} unknown."
        click.echo(f"\n{summary}{' Mend the first broken link first.' * (counts['broken'] > 1)}")
    raise click.exceptions.Exit(1 if counts["broken"] else 0)
