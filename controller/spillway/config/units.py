"""Durations, rates, datapath ids and listening addresses, as people write them."""

import re
from typing import NamedTuple

from spillway.api.values import MAX_SECONDS, IPAddress, parse_address

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SCALES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1.0}
_TERM = r"(\d+(?:\.\d+)?) *([dhms]) *"


def parse_duration(value: object) -> float:
    """Read seconds, or terms such as `90s`, `15m`, `1h30m` and `7d`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        seconds = float(text)
    elif re.fullmatch(f"({_TERM})+", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text))
    else:
        raise ValueError('expected a duration such as "90s", "15m", "1h30m" or "7d"')
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError("a duration must be above zero and at most ten years")
    return seconds


def format_duration(seconds: float) -> str:
    """Write a duration to the second, the way `parse_duration` reads it."""
    rest, terms = max(0, round(seconds)), []
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count:
            terms.append(f"{count}{unit}")
    return "".join(terms) or "0s"


def parse_rate(value: object) -> float:
    """Read bits a second, or text such as `500M`, `10G` and `2.5 Gb/s`."""
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:b|bps|b/s|bit|bit/s)?", str(value).lower())
    # A capital B would mean bytes, and be wrong by a factor of eight.
    if parts is None or re.search("B(?![iI]|PS)", str(value)):
        raise ValueError('expected bits a second, such as "500M" or "10G"')
    rate = float(parts[1]) * _SCALES[parts[2].upper()]
    if not 1e3 <= rate <= 1e15:
        raise ValueError('a rate must be from "1k" to "1000T"; did you leave out the M or G?')
    return rate


def format_rate(rate: float) -> str:
    """Write bits a second to three digits, the way `parse_rate` reads them."""
    rate = float(f"{rate:.3g}")
    unit = next((unit for unit, size in _SCALES.items() if rate >= size), "")
    return f"{round(rate / _SCALES[unit], 2):g}{unit}"


def parse_dpid(value: object) -> int:
    """Read a TOML integer, or a string of hex digits as switches print them."""
    if type(value) is int and 0 <= value < 2**64:
        return value
    if isinstance(value, str):
        digits = re.sub(r"^(?:dpid:)?(?:0x)?|[:. -]", "", value.strip().lower())
        if re.fullmatch(r"[0-9a-f]{1,16}", digits):
            return int(digits, 16)
    raise ValueError('expected a datapath id of up to 16 hex digits, such as "0000aabbccddeeff"')


class Listen(NamedTuple):
    host: IPAddress
    port: int

    def __str__(self) -> str:
        return f"{f'[{self.host}]' if self.host.version == 6 else self.host}:{self.port}"


def parse_listen(value: object) -> Listen:
    parts = re.fullmatch(r"(?:\[(.+)\]|([0-9.]+)):([0-9]{1,5})", str(value))
    if not parts or not 0 < int(parts[3]) < 65536:
        raise ValueError('expected an address and a port, such as "127.0.0.1:6653" or "[::1]:6653"')
    return Listen(parse_address(parts[1] or parts[2]), int(parts[3]))
