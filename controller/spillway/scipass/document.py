"""Reads a SciPass.xml safely, parses its attributes, and tracks which of them have been used."""

import codecs
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from spillway.api.settings import BadKey, ConfigError, read_bytes
from spillway.api.values import ID_PATTERN
from spillway.model.units import format_rate, parse_rate

T = TypeVar("T")

# For each element, the attribute that tells it from its siblings, and what it may hold.
_ELEMENTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "SciPass": ("", ("switch",)),
    "switch": ("dpid", ("domain",)),
    "domain": ("name", ("port", "sensor_group")),
    "port": ("of_port_id", ("prefix",)),
    "prefix": ("", ()),
    "sensor_group": ("group_id", ("sensor",)),
    "sensor": ("sensor_id", ()),
}
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]{1,40})["']""")


class Node:
    """An XML element. Its errors are `BadKey`s that say where it is."""

    def __init__(self, element: Element, parent: str = "") -> None:
        self.tag, self.text = element.tag, (element.text or "").strip()
        label, allowed = _ELEMENTS[self.tag]
        own = f'{self.tag} "{element.attrib[label]:.80}"' if label in element.attrib else self.tag
        self.where = f"{parent}, {own}" if parent and self.tag not in ("switch", "domain") else own
        self._unread = {name: value.strip() for name, value in element.attrib.items()}
        # To ignore a misspelt element or stray text could leave a network out of the config.
        for child in element:
            if child.tag not in allowed:
                expected = " or ".join(f"<{tag}>" for tag in allowed) or "no element"
                raise self.fault(f"<{child.tag:.80}> does not belong here; expected {expected}")
        texts = [child.tail or "" for child in element] + [self.text] * (self.tag != "prefix")
        if stray := "".join(texts).strip():
            raise self.fault(f'the text "{stray:.80}" is in no element of its own; remove it')
        self._children = [Node(child, self.where) for child in element]

    def all(self, tag: str) -> list["Node"]:
        return [child for child in self._children if child.tag == tag]

    def peek(self, name: str) -> str:
        return self._unread.get(name, "")

    def fault(self, message: str) -> BadKey:
        return BadKey(self.where, message)

    def get(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Parse an attribute, and mark it as used. An empty one counts as missing."""
        text = self._unread.pop(name, "")
        return self.read(name, text, parse) if text else None

    def need(self, name: str, parse: Callable[[str], T]) -> T:
        if (value := self.get(name, parse)) is None:
            raise self.fault(f"{name} is missing; this attribute is required")
        return value

    def read(self, name: str, text: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise self.fault(f'{name} "{text:.80}": {error}') from None

    def unread(self) -> Iterator[tuple[str, str]]:
        """Yield the element and the name of each unused attribute, here or below."""
        yield from ((self.tag, name) for name, value in self._unread.items() if value)
        for child in self._children:
            yield from child.unread()


def read_document(path: Path) -> Node:
    try:
        root = fromstring(_decode(path), forbid_dtd=True)
    except DefusedXmlException:
        raise ConfigError(
            path, "XML entities and DOCTYPEs are refused; remove the DOCTYPE, and write values out"
        ) from None
    except (ParseError, UnicodeError) as error:
        raise ConfigError(path, f"not valid XML: {error}") from None
    if root.tag != "SciPass":
        raise ConfigError(path, f"not a SciPass config: it holds <{root.tag:.80}>, not <SciPass>")
    return Node(root)


def _decode(path: Path) -> str:
    """Decode the file. Its bytes outrank its declaration, which editors often leave stale."""
    content, encoding = read_bytes(path), "utf-8-sig"
    if not content.strip():
        raise ConfigError(path, "it is empty; name the site's SciPass.xml")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif content.startswith((b"<\0", b"\0<")):
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    elif (declared := _DECLARED.match(content)) and b"utf" not in declared[1].lower():
        encoding = declared[1].decode()
    try:
        return content.decode(encoding)
    except LookupError:
        raise ConfigError(path, f"unknown encoding {encoding}; save the file as UTF-8") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            path, f"line {line} is not {error.encoding}; declare the encoding that the file has"
        ) from None


_LONGEST_STEM = 56
_LEAST_BARE_RATE = 1e6


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parse


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for word in words:
            if word.lower() == text.lower():
                return word
        raise ValueError(f"expected one of {', '.join(words)}")

    return parse


def share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise ValueError("expected a number from 0 to 1, such as 0.1")


def bandwidth(text: str) -> str | int:
    """Parse `bw`. SciPass never read it, so sites wrote what they liked, such as 10GE."""
    rate = parse_rate(re.sub(r"(?i)(?<=g)b?e$", "", text))
    if rate < _LEAST_BARE_RATE and text[-1].isdigit():
        raise ValueError('give its unit, as in "500M" or "10G"')
    return format_rate(rate) if parse_rate(format_rate(rate)) == rate else round(rate)


class Ids:
    """Gives each name a unique id. A name that is a valid id keeps it at its first use."""

    def __init__(self, kind: str, names: Iterable[str]) -> None:
        self._kind = kind
        self._kept = {name for name in names if re.fullmatch(ID_PATTERN, name)}
        self._taken = set(self._kept)
        self._tries: Counter[str] = Counter()

    def take(self, name: str) -> str:
        if name in self._kept:
            self._kept.remove(name)
            return name
        letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
        words = re.sub(r"[^A-Za-z0-9._:-]+", "-", "".join(letters))
        made = stem = words[:_LONGEST_STEM].strip("._:-") or self._kind
        while made in self._taken:
            self._tries[stem] += 1
            # With a dash, worker-1-2 would be taken for a process of the sensor worker-1.
            made = f"{stem}_{self._tries[stem] + 1}"
        self._taken.add(made)
        return made
