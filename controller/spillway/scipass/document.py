"""Read an XML file safely, and keep track of which parts of it have been used."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from spillway.api.settings import BadKey, ConfigError, read_bytes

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
    """An element. Its faults are `BadKey`s that say where it is."""

    def __init__(self, element: Element, parent: str = "") -> None:
        self.tag, self.text = element.tag, (element.text or "").strip()
        label, allowed = _ELEMENTS[self.tag]
        own = f'{self.tag} "{element.attrib[label]:.80}"' if label in element.attrib else self.tag
        self.where = f"{parent}, {own}" if parent and self.tag not in ("switch", "domain") else own
        self._unread = {name: value.strip() for name, value in element.attrib.items()}
        # A misspelt port, or a prefix without its tags, would leave a network uncabled.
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
        """Take an attribute. An empty one is as good as none."""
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
        """The element and name of each attribute, here or below, that was never taken."""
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
    """Editors change a file's encoding and leave its declaration, so the bytes count for more."""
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
