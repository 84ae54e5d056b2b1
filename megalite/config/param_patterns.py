"""The flags that choose parameters by name: to freeze them, or to change their weight decay or learning rate.

A pattern is a shell glob over the whole name, in which `*` also matches dots, and `{0..11}` any of those numbers.
"""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from megalite.config.flags import Requirement, Section, flag, flag_name

_PLAIN_FIELDS = ("freeze_params", "train_only_params", "weight_decay_params", "no_weight_decay_params")
_QK_NORMS = "*[qk]_layernorm.*"
_RANGE = re.compile(r"\{(\d{1,4})\.\.(\d{1,4})\}")
_BRACKETED_NUMBERS = re.compile(r"\[(\d+)-(\d\d+)\]")  # to a glob, [0-11] is the digits 0 and 1


class ParamSettings(NamedTuple):
    frozen: bool = False
    weight_decay: bool | None = None  # None leaves it to the parameter's spec
    lr_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class ParamPatternConfig(Section):
    """Parameters by name."""

    freeze_params: tuple[str, ...] = flag((), "do not train the parameters that match, as in 'embedding.*'")
    train_only_params: tuple[str, ...] = flag((), "freeze all parameters but those that match")
    weight_decay_params: tuple[str, ...] = flag((), "give weight decay to the parameters that match")
    no_weight_decay_params: tuple[str, ...] = flag((), "no weight decay for those that match, whatever else says")
    apply_wd_to_qk_layernorm: bool = flag(
        False,
        "give weight decay to the QK norms",
        needs=Requirement("--qk-layernorm", lambda c: c.model.qk_layernorm),
    )
    lr_scale_params: tuple[str, ...] = flag((), "PATTERN=FACTOR: multiply the learning rate; the last match counts")

    def settings(self, name: str) -> ParamSettings:
        is_left_out = bool(self.train_only_params) and not _matches(name, self.train_only_params)
        if is_left_out or _matches(name, self.freeze_params):
            return ParamSettings(frozen=True)
        weight_decay = None
        if _matches(name, self.no_weight_decay_params):
            weight_decay = False
        elif _matches(name, self.weight_decay_params) or (
            self.apply_wd_to_qk_layernorm and _matches(name, [_QK_NORMS])
        ):
            weight_decay = True
        scales = [scale for pattern, scale in map(_parse_scale, self.lr_scale_params) if _matches(name, [pattern])]
        return ParamSettings(weight_decay=weight_decay, lr_scale=scales[-1] if scales else 1.0)

    def patterns(self) -> dict[str, list[str]]:
        """Return the patterns of each flag, by field name."""
        scaled = [pattern for pattern, _ in map(_parse_scale, self.lr_scale_params)]
        return {name: list(getattr(self, name)) for name in _PLAIN_FIELDS} | {"lr_scale_params": scaled}

    def problems(self) -> Iterator[str]:
        for name in (*_PLAIN_FIELDS, "lr_scale_params"):
            for match in _BRACKETED_NUMBERS.finditer(" ".join(getattr(self, name))):
                yield f"{flag_name(name)}: {match[0]} matches a single digit; write {{{match[1]}..{match[2]}}}"
        for word in self.lr_scale_params:
            try:
                _parse_scale(word)
            except ValueError:
                yield f"--lr-scale-params {word}: expected PATTERN=FACTOR, above 0, as in 'embedding.*=0.1'"

    def unmatched(self, names: Collection[str]) -> Iterator[str]:
        """Yield a message for each pattern that matches none of a model's parameters."""
        for field, patterns in self.patterns().items():
            for pattern in patterns:
                if not any(_matches(name, [pattern]) for name in names):
                    yield f"{flag_name(field)} '{pattern}' matches no parameter; {_advice(pattern, names)}"


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for pattern in patterns for glob in _expand_ranges(pattern))


def _expand_ranges(pattern: str) -> Iterator[str]:
    match = _RANGE.search(pattern)
    if not match:
        yield pattern
        return
    for number in range(int(match[1]), int(match[2]) + 1):
        yield from _expand_ranges(f"{pattern[: match.start()]}{number}{pattern[match.end() :]}")


def _parse_scale(word: str) -> tuple[str, float]:
    pattern, factor = word.rsplit("=", 1)
    if not 0 < float(factor) < math.inf:
        raise ValueError(factor)
    return pattern, float(factor)


def _advice(pattern: str, names: Collection[str]) -> str:
    if any(_matches(name, [f"*{pattern}*"]) for name in names):
        return f"it must match the whole name, as '*{pattern.strip('*')}*' does"
    if "output_layer" in pattern:
        return "a tied head has the embedding's name"
    return f"the nearest name is {difflib.get_close_matches(pattern, names, n=1, cutoff=0)[0]}"
