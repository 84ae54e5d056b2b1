"""Signs of life while corpora are opened and sample indices are built, which can take an hour."""

import time
from collections.abc import Callable

from megalite.errors import Report

REPORT_SECONDS = 30.0

Advance = Callable[[float], None]  # takes the share of a stage that is done


def unreported(share: float) -> None:
    pass


class BuildProgress:
    """The work calls `tick`, or a stage's `Advance`, after each small piece. Only one thread may, until `close`."""

    def __init__(
        self,
        report: Report = lambda line: None,
        heartbeat: Callable[[], object] = lambda: None,
        interval: float = REPORT_SECONDS,
    ) -> None:
        """Every `interval` seconds of work, `report` gets a line and `heartbeat` is called."""
        self._report, self._heartbeat, self._interval = report, heartbeat, interval
        self._started = time.monotonic()
        self._due = self._started + interval
        self._task = self._stage = ""
        self._share: float | None = None

    def begin(self, task: str) -> None:
        self._task = task
        self._stage = ""
        self._share = None
        self.tick()

    def stage(self, name: str) -> Advance:
        def advance(share: float) -> None:
            self._stage = name
            self._share = share
            self.tick()

        return advance

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        detail = "" if self._share is None else f": {self._stage}, {self._share:.0%}"
        self._report(f"  [{now - self._started:,.0f} s] {self._task}{detail}")
        self._heartbeat()
        self._due = time.monotonic() + self._interval

    def close(self) -> None:
        """Later ticks do nothing."""
        self._due = float("inf")
