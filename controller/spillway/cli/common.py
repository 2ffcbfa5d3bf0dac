"""What the commands share: reaching the controller, and printing."""

import asyncio
import functools
import json
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click
from pydantic import ValidationError
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from spillway.api.access import Access, ca_option
from spillway.api.client import DEFAULT_URL, Unreachable, check_url
from spillway.api.messages import Action, Code, Done, Refusal
from spillway.api.values import explain, printable

T = TypeVar("T")

_UNKNOWN_TOKEN = (
    "the controller does not know this token; it comes from the first of --token-file, "
    "SPILLWAY_TOKEN and SPILLWAY_TOKEN_FILE, and a new one takes a reload"
)

PATH = click.Path(path_type=Path)
ACTION = click.Choice([action.value for action in Action])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Parsed(click.ParamType[T]):
    """An option that one of our own parsers reads."""

    def __init__(self, name: str, parse: Callable[[str], T]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> T:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(printable(f"{value}: {error}"), param, ctx)


def with_client(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Run an async command with a `Client` as its first argument."""

    @click.option(
        "--url",
        envvar="SPILLWAY_URL",
        default=DEFAULT_URL,
        type=Parsed("url", check_url),
        show_default=True,
        show_envvar=True,
        help="The controller's API.",
    )
    @click.option(
        "--token-file",
        type=PATH,
        help="A file with the token. Default: SPILLWAY_TOKEN, or the file SPILLWAY_TOKEN_FILE.",
    )
    @ca_option
    @functools.wraps(command)
    def run(url: str, token_file: Path | None, ca_file: Path | None, **options: object) -> None:
        async def call() -> None:
            async with access.client() as client:
                await command(client, **options)

        try:
            access = Access(url, token_file, ca_file)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        try:
            asyncio.run(call())
        except ValidationError as error:
            raise click.UsageError(explain(error)) from None
        except (Refusal, Unreachable) as error:
            if isinstance(error, Refusal) and error.code == Code.UNAUTHORIZED:
                raise click.ClickException(_UNKNOWN_TOKEN) from None
            raise click.ClickException(printable(str(error))) from None

    return run


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def fail_with(error: Exception, as_json: bool) -> NoReturn:
    """End a command that checks a file."""
    if not as_json:
        raise click.ClickException(str(error)) from None
    print_json({"ok": False, "errors": str(error).splitlines()})
    raise SystemExit(1) from None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells stay text: neither markup nor control characters take effect, and none is cut."""
    table = Table(*(Column(h, no_wrap=True) for h in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=20_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def find_name(kind: str, name: str, known: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """The domain and the name that [DOMAIN/]NAME stands for."""
    domain, _, last = name.rpartition("/")
    found = [each for each in known if each[1] == last and domain in ("", each[0])]
    if len(found) != 1:
        fault = "several domains have" if found else "there is no"
        names = ", ".join(map("/".join, found or known))
        hint = f"; name one of {names}" if names else ""
        raise click.ClickException(printable(f"{fault} {kind} {name}{hint}"))
    return found[0]


def report_done(done: Done, message: str, as_json: bool) -> None:
    if as_json:
        print_json(done.model_dump())
    elif done.confirmed:
        click.echo(message)
    if not done.confirmed:
        raise click.ClickException(
            "this is stored, but has not reached the switch; see `spillway status`"
        )
