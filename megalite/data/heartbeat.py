"""Waiting for ranks whose work outlasts --distributed-timeout-minutes, for as long as they make progress.

Ranks that are done keep an all-reduce open, and a rank at work joins it now and then, between two pieces of its work.
So no collective is open for long while the work goes on. If a rank dies or is stuck, the usual timeout ends the job,
and the watchdog shows where that rank is.
"""

import time

import torch

from megalite.core.comm import Group
from megalite.data.progress import REPORT_SECONDS
from megalite.errors import Report


class Heartbeat:
    def __init__(self, world: Group, timeout: float, report: Report) -> None:
        self._world, self._report = world, report
        self.interval = min(timeout / 10, REPORT_SECONDS)  # seconds between a working rank's beats

    def beat(self) -> None:
        """This rank is still at work."""
        self._count_working(True)

    def wait_for_all(self) -> None:
        """A barrier, at which the others may beat any number of times."""
        started = time.monotonic()
        while working := self._count_working(False):
            seconds = time.monotonic() - started
            self._report(f"  waiting for {working:,} of the ranks to prepare their data ({seconds:,.0f} s so far)")

    def _count_working(self, working: bool) -> int:
        if self._world.size == 1:
            return 0
        vote = torch.full((1,), float(working), device=self._world.device)
        return int(self._world.all_reduce(vote).wait().item())
