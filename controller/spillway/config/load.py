"""Read a config file and the tokens it names, and word whatever is wrong with them."""

import codecs
import hashlib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from spillway.api.client import read_token
from spillway.api.values import ID_PATTERN, printable
from spillway.config.base import BadKey
from spillway.config.schema import Config
from spillway.core.default_paths import most_entries

MAX_FILE_BYTES = 4 * 1024 * 1024


class ConfigError(Exception):
    """One line for each fault: the file, the key, and what would be right."""

    def __init__(self, path: Path, *faults: str) -> None:
        super().__init__("\n".join(printable(f"{path}: {fault}") for fault in faults))


@dataclass(frozen=True)
class Site:
    """A checked config, with the files that it refers to resolved."""

    config: Config
    store_path: Path
    client_by_digest: Mapping[bytes, str]
    default_entry_counts: Mapping[str, int]


def token_digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def load(path: Path) -> Site:
    text = _read(path)
    try:
        config = Config.model_validate(tomllib.loads(text))
        return Site(
            config,
            store_path=_store_path(config, path.parent),
            client_by_digest=_read_tokens(config, path.parent),
            default_entry_counts={name: count_entries(config, name) for name in config.switches},
        )
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(path, f"not valid TOML: {error}{_unseen(text, error)}") from None
    except RecursionError:
        raise ConfigError(path, "not valid TOML: it is nested too deeply") from None
    except ValidationError as error:
        raise ConfigError(path, *describe_all(error.errors())) from None
    except BadKey as error:
        raise ConfigError(path, f"{error.key}: {error}") from None


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(path, f"cannot read it: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(path, f"larger than the limit of {MAX_FILE_BYTES} bytes")
    return content


def _read(path: Path) -> str:
    content = read_bytes(path)
    try:
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, f"line {line} is not UTF-8; save the file as UTF-8") from None


def _unseen(text: str, error: tomllib.TOMLDecodeError) -> str:
    """A no-break space or a lone carriage return does not show in an editor."""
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
    elif not isinstance(fault["input"], dict | list):
        message += f" (found {fault['input']!r:.80})"
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"{key.removeprefix('.')}: {message}"


def _store_path(config: Config, folder: Path) -> Path:
    path = folder / config.store.path
    try:
        if not path.parent.is_dir():
            raise BadKey("store.path", f"the folder {path.parent} does not exist; create it")
        if path.is_dir():
            raise BadKey("store.path", f"{path} is a folder; name a file in it")
    except OSError as error:
        raise BadKey("store.path", f"cannot be used: {error.strerror}") from None
    return path


def _read_tokens(config: Config, folder: Path) -> dict[bytes, str]:
    clients: dict[bytes, str] = {}
    for name, client in config.clients.items():
        if not client.has_token:
            continue
        if client.token_file is None:
            digest = bytes.fromhex(client.token_sha256 or "")
        else:
            try:
                digest = token_digest(read_token(folder / client.token_file))
            except ValueError as error:
                raise BadKey(f"clients.{name}.token_file", str(error)) from None
        if (owner := clients.setdefault(digest, name)) != name:
            raise BadKey(f"clients.{name}", f"has the same token as {owner}; each needs its own")
    return clients


def count_entries(config: Config, name: str) -> int:
    switch = config.switches[name]
    count = sum(map(most_entries, config.domains_on(name).values()))
    if count + switch.reserved_entries > switch.max_entries:
        raise BadKey(
            f"switches.{name}.max_entries",
            f"{switch.max_entries} is too few: the default paths need {count} entries, "
            f"and block_reserve keeps {switch.reserved_entries}; "
            "if the switch holds no more, lower balancer.max_prefixes",
        )
    return count
