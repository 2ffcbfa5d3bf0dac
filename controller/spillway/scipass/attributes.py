"""The values of SciPass's attributes, and ids for its names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

from spillway.api.values import ID_PATTERN
from spillway.model.units import format_rate, parse_rate

_LONGEST_STEM = 56
_LEAST_BARE_RATE = 1e6


def whole(least: int, most: int) -> Callable[[str], int]:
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
    """SciPass never read `bw`, so sites wrote what they liked, such as the link's name: 10GE."""
    rate = parse_rate(re.sub(r"(?i)(?<=g)b?e$", "", text))
    if rate < _LEAST_BARE_RATE and text[-1].isdigit():
        raise ValueError('give its unit, as in "500M" or "10G"')
    return format_rate(rate) if parse_rate(format_rate(rate)) == rate else round(rate)


class Ids:
    """Gives each name an id of its own. A name that is a valid id keeps it, the first time."""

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
            # Not a dash: worker-1-2 would pass for a process of the sensor worker-1.
            made = f"{stem}_{self._tries[stem] + 1}"
        self._taken.add(made)
        return made
