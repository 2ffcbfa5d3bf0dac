"""Tell a mistyped word from a name that only resembles it."""

from collections.abc import Iterator
from string import ascii_lowercase

_KEYBOARD = " qwertyuiop asdfghjkl zxcvbnm "
# Real names lie one letter from a word this short: lsst and nist from list, anl from all.
_SHORT = 4


def is_slip(typed: str, word: str) -> bool:
    """Whether it is `word` in any case, in the plural, or after one slip of a finger."""
    return typed.lower() in {word, word + "s", *_slips(word)}


def _slips(word: str) -> Iterator[str]:
    for at, letter in enumerate(word):
        head, tail = word[:at], word[at + 1 :]
        yield head + tail
        yield head + tail[:1] + letter + tail[1:]
        for wrong in ascii_lowercase if len(word) > _SHORT else _keys_around(letter):
            yield from (head + each + tail for each in (wrong, wrong + letter, letter + wrong))


def _keys_around(letter: str) -> str:
    at = _KEYBOARD.index(letter)
    return _KEYBOARD[at - 1 : at + 2].strip()
