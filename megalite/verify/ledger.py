"""The results of the comparisons, agreed between the ranks."""

import math
from typing import NamedTuple

from megalite.core.comm import Group

_ANOTHER_RUN = "the layout is another run"
_NARROWING_HINT = ". So small a difference usually comes from code that leaves fp64, as .float() does"


class Entry(NamedTuple):
    check: str
    limit: float
    difference: float
    subject: str
    order: int  # among the subjects of a check, causes come before their effects
    rank: int | None

    @property
    def fails(self) -> bool:
        return not self.difference <= self.limit  # as NaN does


class Ledger:
    def __init__(self, world: Group) -> None:
        self._world = world
        self._new: list[Entry] = []
        self._worst: dict[str, Entry] = {}
        self.failure: str | None = None

    def add(
        self, check: str, limit: float, difference: float, subject: str, order: int = 0, shared: bool = False
    ) -> None:
        """`shared` marks a figure of the whole job, which no one rank is to blame for."""
        self._new.append(Entry(check, limit, difference, subject, order, None if shared else self._world.index))

    def settle(self, when: str, verdict: str = _ANOTHER_RUN) -> bool:
        """All ranks call this together, after a stage of checks. Return whether everything has held so far."""
        worst = {entry.check: entry for entry in sorted(self._new, key=_severity)}
        own = [entry for entry in self._new if entry.fails or entry is worst[entry.check]]
        entries = [Entry(*fields) for part in self._world.gather_json(own) for fields in part]
        self._new.clear()
        for entry in entries:
            self._worst[entry.check] = max(self._worst.get(entry.check, entry), entry, key=_severity)
        if (failed := [entry for entry in entries if entry.fails]) and not self.failure:
            first, others = min(failed, key=lambda entry: entry.order), len({entry.subject for entry in failed}) - 1
            self.failure = (
                f"{verdict}. {when}, {first.check}: {first.subject}"
                + ("" if first.rank is None else f" on rank {first.rank}")
                + (f" is off by {first.difference:.2g} (limit {first.limit:g})" if first.difference != math.inf else "")
                + (f"; {others} more differ" if others else "")
                + (
                    _NARROWING_HINT
                    if first.limit and verdict == _ANOTHER_RUN and all(entry.difference < 1e-5 for entry in failed)
                    else ""
                )
            )
        return not self.failure

    def table(self) -> str:
        rows = [f"\n{'check':<52}{'difference':>11}{'limit':>8}"]
        for entry in self._worst.values():
            rows.append(
                f"{entry.check:<52}{entry.difference:>11.2g}{entry.limit:>8g}  {'FAILS' if entry.fails else 'ok'}"
            )
        return "\n".join(rows) + "\n"


def _severity(entry: Entry) -> float:
    return math.inf if math.isnan(entry.difference) else entry.difference
