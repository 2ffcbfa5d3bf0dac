"""Reads a TOML file into a model, and describes its errors. The firewall agent uses this too."""

import codecs
import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from spillway.api.values import ID_PATTERN, parse_duration, printable

MAX_FILE_BYTES = 4 * 1024 * 1024


class ConfigError(Exception):
    """An unusable file. Each line names the file and a key, and says what would be right."""

    def __init__(self, path: Path, *faults: str) -> None:
        super().__init__("\n".join(printable(f"{path}: {fault}") for fault in faults))


class BadKey(ValueError):
    """An error in one key of a section. `key` is the key's path below the section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _need_list(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list in square brackets")
    return value


Listed = BeforeValidator(_need_list)
Duration = Annotated[float, PlainValidator(parse_duration)]


class Section(BaseModel):
    """A table of a config. An unknown key is refused, with a suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _know_every_key(cls, table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError(f"expected a table with the keys {', '.join(cls.model_fields)}")
        for key in table:
            if key not in cls.model_fields:
                close = difflib.get_close_matches(key, cls.model_fields, n=1)
                hint = (
                    f"did you mean {close[0]}?" if close else f"use {', '.join(cls.model_fields)}"
                )
                raise BadKey(key, f"unknown key; {hint}")
        return table


Model = TypeVar("Model", bound=BaseModel)


def read_settings(path: Path, model: type[Model]) -> Model:
    text = read_text(path)
    try:
        return model.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        hint = _invisible_character(text, error)
        raise ConfigError(path, f"not valid TOML: {error}{hint}") from None
    except RecursionError:
        raise ConfigError(path, "not valid TOML: it is nested too deeply") from None
    except ValidationError as error:
        raise ConfigError(path, *describe_all(error.errors())) from None


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(path, f"cannot read it: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(path, f"larger than the limit of {MAX_FILE_BYTES} bytes")
    return content


def read_text(path: Path) -> str:
    content = read_bytes(path)
    try:
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, f"line {line} is not UTF-8; save the file as UTF-8") from None


def _invisible_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Name the character at fault if an editor would not show it, as with a no-break space."""
    place = re.search(r"line (\d+), column (\d+)\)$", str(error))
    found = text.split("\n")[int(place[1]) - 1].rstrip("\r")[int(place[2]) - 1 :] if place else ""
    return "" if found[:1].isprintable() else f"; remove the invisible {found[0]!r} there"


def describe_all(faults: list[ErrorDetails]) -> list[str]:
    # A list whose only item is wrong is also reported as too short, which would mislead.
    parents = {fault["loc"][:n] for fault in faults for n in range(len(fault["loc"]))}
    return [_describe(fault) for fault in faults if fault["loc"] not in parents]


def _describe(fault: ErrorDetails) -> str:
    path = [part for part in fault["loc"] if part != "[key]"]
    message = fault["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if isinstance(cause := fault.get("ctx", {}).get("error"), BadKey):
        path.append(cause.key)
    elif fault["type"] == "missing":
        message = "missing; this key is required"
    elif fault["type"] == "too_short":
        message = "empty; give at least one"
    elif fault["type"] == "dict_type":
        message = "expected a table of names"
    elif fault["loc"][-1:] == ("[key]",) or fault.get("ctx", {}).get("pattern") == ID_PATTERN:
        message = (
            "a name is up to 64 letters, digits and . _ : -, and starts with one of the first two"
        )
    elif "token_sha256" in path:
        message += " (what was found is not shown, as it may be the token itself)"
    elif not isinstance(fault["input"], dict | list):
        message += f" (found {fault['input']!r:.80})"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{key.removeprefix('.')}: {message}"
