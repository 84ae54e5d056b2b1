"""The words of a command line, read flag by flag. Unlike argparse, this can go on after a mistake."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megalite.errors import UserError

PLACEHOLDERS: dict[type, str] = {int: "N", float: "X", str: "TEXT"}


@dataclass(frozen=True)
class Phrase:
    """A flag and the words up to the next one. Words before the first flag have the name ""."""

    name: str
    values: tuple[str, ...]
    words: tuple[str, ...]  # as they were written

    def __str__(self) -> str:
        return " ".join([self.name, *self.values])


def split_phrases(argv: Sequence[str]) -> list[Phrase]:
    argv = [_without_carriage_returns(word) for word in argv]
    starts = [index for index, word in enumerate(argv) if re.match(r"--?[A-Za-z][^\s=]*(=|$)", word)]
    leading = tuple(argv[: starts[0]] if starts else argv)
    phrases = [Phrase("", leading, leading)] if leading else []
    for start, end in zip(starts, [*starts[1:], len(argv)], strict=False):
        name, *attached = argv[start].split("=", 1)
        phrases.append(Phrase(name, (*attached, *argv[start + 1 : end]), tuple(argv[start:end])))
    return phrases


def _without_carriage_returns(word: str) -> str:
    """A script with CRLF line ends leaves one on each line's last word, and in each variable that it sets."""
    if word == "\r":  # a backslash before it does not continue the line, so the flags that follow never arrive
        raise UserError("the command line has a carriage return for a word; save the script with LF line ends")
    if "\r" in word and os.path.exists(word):  # an earlier run of that script may have saved there
        return word
    return re.sub(r"\r(?!\n)", "", word)


@dataclass(frozen=True)
class Syntax:
    """What follows a flag. `count` is a number of values or, as in argparse, + or *."""

    count: Literal[0, 1, "+", "*"] = 0
    kind: type = str
    choices: Sequence[str] | None = None

    def read(self, phrase: Phrase) -> Any:
        """The flag's value. A mistake raises `ValueError`, with a message for the user."""
        name, words = phrase.name, phrase.values
        if isinstance(self.count, int) and len(words) > self.count:
            takes = "one value" if self.count else "no value"
            raise ValueError(f"{words[self.count]!r} belongs to no flag: {name} takes {takes}")
        if not words and self.count in (1, "+"):
            raise ValueError(f"{name} needs a value")
        values = [self._convert(name, word) for word in words]
        return True if self.count == 0 else values[0] if self.count == 1 else values

    def _convert(self, name: str, word: str) -> Any:
        if self.choices and word not in self.choices:
            raise ValueError(describe_bad_choice(name, word, self.choices))
        try:
            return self.kind(word)
        except ValueError:
            raise ValueError(f"{name}: invalid {self.kind.__name__} value {word!r}") from None

    def __str__(self) -> str:
        value = "{" + ",".join(self.choices) + "}" if self.choices else PLACEHOLDERS[self.kind]
        return {0: "", 1: value, "+": f"{value} ...", "*": f"[{value} ...]"}[self.count]


def describe_bad_choice(name: str, value: str, choices: Sequence[str]) -> str:
    close = _closest(value, choices)
    return f"{name} {value} is not supported; " + (
        f"did you mean {close}?" if close else f"choose from {', '.join(choices)}"
    )


def describe_unknown(name: str, known: Iterable[str]) -> str:
    known = sorted(known, key=len)
    close = next((flag for flag in known if flag.startswith(name) and len(name) > 4), None) or _closest(name, known)
    return f"{name} is not supported" + (f"; did you mean {close}?" if close else ": there is no such flag")


def _closest(word: str, candidates: Iterable[str]) -> str | None:
    def plain(text: str) -> str:
        return "--" + text.lower().replace("_", "-").lstrip("-")  # the dashes forgive a short word its typo

    originals = {plain(candidate): candidate for candidate in candidates}
    close = difflib.get_close_matches(plain(word), originals, n=1, cutoff=0.8)
    return originals[close[0]] if close else None
