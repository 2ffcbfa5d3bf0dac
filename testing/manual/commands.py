"""Describes a program's commands, from their click declarations."""

import inspect
import textwrap
from collections.abc import Iterator

import click

from manual.markdown import anchor, code, one_line, paragraphs, table


def describe(name: str, command: click.Command) -> str:
    return paragraphs(*_sections(click.Context(command, info_name=name)))


def _sections(context: click.Context) -> Iterator[str]:
    command = context.command
    children = list(_children(context))
    yield f"{'###' if context.parent else '##'} {context.command_path}"
    yield f"```\n{' '.join([context.command_path, *command.collect_usage_pieces(context)])}\n```"
    yield from _help(command.help)
    options = (each for each in command.params if isinstance(each, click.Option))
    records = filter(None, (each.get_help_record(context) for each in options))
    yield table(["Option", "Meaning"], ((code(flags), text) for flags, text in records))
    yield from _help(command.epilog)
    yield table(["Command", "Purpose"], map(_summary, children))
    for child in children:
        yield from _sections(child)


def _children(context: click.Context) -> Iterator[click.Context]:
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (child := group.get_command(context, name)) and not child.hidden:
                yield click.Context(child, context, name)


def _summary(context: click.Context) -> tuple[str, str]:
    link = f"[{code(context.info_name)}](#{anchor(context.command_path)})"
    return link, context.command.get_short_help_str(limit=200)


def _help(text: str | None) -> Iterator[str]:
    """Yield a help text's paragraphs. In click, a backspace marks one that keeps its layout."""
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        marker, _, rest = paragraph.partition("\n")
        if marker.strip() == "\b":
            yield f"```\n{textwrap.dedent(rest)}\n```"
        else:
            yield one_line(paragraph)
