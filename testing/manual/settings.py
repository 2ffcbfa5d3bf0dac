"""Describes the keys of a TOML config, from its pydantic models."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from manual.markdown import code, table
from spillway.api.values import format_duration, parse_duration
from spillway.model.units import Listen, format_rate, parse_rate

# A switch port's upper bound is OpenFlow's, and tells a reader nothing.
_LARGEST_USEFUL_BOUND = 1e9
# The keys below these are described once, with those of a domain.
_AS_FOR_A_DOMAIN = ("domains.NAME.links.NAME.lan", "domains.NAME.links.NAME.firewall")
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def describe(model: type[BaseModel], section: str, sections: Collection[str]) -> str:
    """Return the keys that begin with `section`, and with no longer one of the `sections`."""
    return table(
        ["Key", "Default", "Allowed", "Meaning"],
        (
            _row(key.removeprefix(section), field)
            for key, field in _keys(model)
            if max(filter(key.startswith, sections), key=len) == section
        ),
    )


def _row(key: str, field: FieldInfo) -> tuple[str, ...]:
    return code(key), _default(field), _allowed(field), field.description or ""


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in model.model_fields.items():
        key = prefix + name
        parts = list(_parts(field))
        inner = next((p for p in parts if isinstance(p, type) and issubclass(p, BaseModel)), None)
        # A table that is always there needs no row beside those of its keys.
        if not isinstance(field.default, BaseModel):
            yield key, field
        if inner is not None and key not in _AS_FOR_A_DOMAIN:
            below = ".NAME." if dict in parts else "[]." if tuple in parts else "."
            yield from _keys(inner, key + below)


def _parts(field: FieldInfo) -> Iterator[Any]:
    """Yield every type and constraint in a field's annotation, at any depth."""

    def walk(part: Any) -> Iterator[Any]:
        yield get_origin(part) or part
        for each in get_args(part):
            yield from walk(each)

    yield from field.metadata
    yield from walk(field.annotation)


def _constraints(field: FieldInfo) -> Iterator[Any]:
    """Yield the constraints on the value itself, and not those on its items."""
    yield from field.metadata
    if type(None) in get_args(field.annotation):
        for choice in get_args(field.annotation):
            if get_origin(choice) is Annotated:
                yield from FieldInfo.from_annotation(choice).metadata


def _allowed(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(code(_toml(each)) for each in get_args(field.annotation))
    limits = []
    for constraint in _constraints(field):
        for name, words in _BOUNDS.items():
            bound = getattr(constraint, name, None)
            if bound is not None and bound < _LARGEST_USEFUL_BOUND:
                limits.append(f"{words} {_with_unit(field, bound) or f'{bound:,.10g}'}")
        if length := getattr(constraint, "max_length", None):
            limits.append(f"up to {length:,} {'characters' if field.annotation is str else ''}")
    return ", ".join(limits)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", (), {}):
        return ""
    return code(_toml(_with_unit(field, value) or value))


def _with_unit(field: FieldInfo, value: Any) -> str | None:
    """Return a duration or a rate as people write it, or None if the field is neither."""
    parsers = [getattr(each, "func", None) for each in _parts(field)]
    if parse_rate in parsers:
        return format_rate(value)
    if parse_duration in parsers:
        return format_duration(value) if value >= 1 else f"{value * 1000:g}ms"
    return None


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, float):
        return f"{value:g}"
    return json.dumps(str(value) if isinstance(value, Path | Listen) else value)
