"""Says who waits for whom when a job hangs or loses a rank, and ends a rank whose job is over.

A thread of each rank watches that rank's count of communication calls, and talks to the others through the store.
The timeout itself is gloo's or NCCL's. NCCL aborts the process then, so the report has to come a little earlier.
They time only a rank that waits for another. If all are stuck elsewhere, as on a dead disk, this thread ends them.
"""

import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from megalite.cluster.rendezvous import Store
from megalite.core.mpu import MPU
from megalite.errors import PeerError, under_launcher

Account = Mapping[str, Any]  # a rank's host, its stack, and its calls as [label, members, peer, count]

_REPORT_AT = 0.8  # of the timeout
_TICKS_TO_ANSWER = 3


@contextmanager
def watched(mpu: MPU, store: Store, timeout: float, *, may_idle: bool) -> Iterator[None]:
    """With `may_idle`, the ranks can go for any time without communicating."""
    faulthandler.enable(2)  # stacks on a crash, and on NCCL's abort
    # A connection of its own, since one that waits is locked.
    watchdog = _Watchdog(mpu, store.clone(), timeout, may_idle)  # type: ignore[attr-defined]
    watchdog.start()
    try:
        yield
    except BaseException as error:
        if isinstance(error, PeerError) and isinstance(error.__cause__, RuntimeError):  # from gloo or NCCL
            watchdog.explain(error)
        else:
            watchdog.leave(failed=True)
        raise
    watchdog.leave(failed=False)


class _Watchdog(threading.Thread):
    """The store may be frozen with rank 0, so only this thread uses it, and nobody waits long for this thread."""

    def __init__(self, mpu: MPU, store: Store, timeout: float, may_idle: bool) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._mpu, self._store, self._timeout, self._tick = mpu, store, timeout, min(1.0, timeout / 20)
        self._may_idle = may_idle
        self._watched, self._parent = threading.get_ident(), os.getppid()
        self._leaving, self._failed = threading.Event(), False
        self._error_stack: str | None = None  # where contact was lost
        self._inquiry = 0  # the latest that this rank has answered
        self._explained = False  # since this rank's latest call

    def leave(self, *, failed: bool) -> None:
        self._failed = failed
        self._leaving.set()
        self.join(2 * _TICKS_TO_ANSWER * self._tick + 1)

    def explain(self, error: PeerError) -> None:
        self._error_stack = _format(traceback.extract_tb(error.__traceback__))
        with suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGTERM, lambda *_: None)  # the launcher would cut the report short
        self.leave(failed=True)
        if not self._explained:
            _warn(f"rank {self._mpu.rank} gets no answer from the first node. It waited at:\n{self._error_stack}")
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def run(self) -> None:
        calls, quiet, over = self._calls(), 0.0, False
        since = time.monotonic()
        while not self._leaving.wait(self._tick):
            now = time.monotonic()
            quiet, since = quiet + min(now - since, 2 * _TICKS_TO_ANSWER * self._tick), now  # not while suspended
            if (latest := self._calls()) != calls:
                calls, quiet, self._explained = latest, 0.0, False
            if quiet > 2 * self._timeout and not self._may_idle:
                self._abandon("it has made no communication call for twice --distributed-timeout-minutes")
            if under_launcher() and os.getppid() != self._parent:
                self._abandon("its launcher has ended")
            try:
                over = over or self._store.check(["failed"])
                if not over:
                    self._take_part(ask=quiet > _REPORT_AT * self._timeout)
            except RuntimeError:  # the store has gone with the first node
                over = True
            if over and quiet > min(30, self._timeout / 2) and not self._leaving.is_set():
                self._abandon("another rank has failed")
        with suppress(RuntimeError):
            if self._error_stack and self._store.check(["failed"]):  # that rank says why
                self._explained = True
            elif self._error_stack:
                self._take_part(ask=True)
            if self._failed:
                self._store.set("failed", "")

    def _take_part(self, *, ask: bool) -> None:
        """Answer the latest inquiry, or open one. The first rank to answer writes the report."""
        store, size = self._store, self._mpu.world.size
        inquiry = store.add("inquiries", 0)
        if inquiry == self._inquiry and ask and not self._explained:
            inquiry += 1
            store.compare_set("inquiries", str(inquiry - 1), str(inquiry))
        if inquiry == self._inquiry:
            return
        self._inquiry = inquiry
        account = {"host": socket.gethostname(), "stack": self._stack(), "calls": self._calls()}
        store.set(f"{inquiry}/{self._mpu.rank}", json.dumps(account))
        reports = store.add(f"{inquiry}/answers", 1) == 1
        deadline = time.monotonic() + (_TICKS_TO_ANSWER + (not reports)) * self._tick
        while time.monotonic() < deadline and not store.check([f"{inquiry}/done"]):  # an exit would end the reporter
            if reports and store.add(f"{inquiry}/answers", 0) == size:
                break
            time.sleep(self._tick / 4)
        if reports and not store.check(["failed"]):
            keys = {rank: f"{inquiry}/{rank}" for rank in range(size)}
            accounts = {rank: json.loads(store.get(key)) for rank, key in keys.items() if store.check([key])}
            _warn(describe_waits(accounts, size))
            store.set(f"{inquiry}/done", "")
        self._explained = True

    def _calls(self) -> list[Any]:
        return [[group.label, group.ranks, *item] for group in self._mpu.groups for item in dict(group.calls).items()]

    def _stack(self) -> str:
        if self._error_stack:
            return self._error_stack
        frames = sys._current_frames()
        stack = _format(traceback.extract_stack(frames.get(self._watched)))
        # On a GPU, backward runs on a thread of torch's. It has frames only while it is in a layer's Python code.
        for frame in frames.values():
            entries = traceback.extract_stack(frame)
            if frame is not frames.get(self._watched) and entries[0].filename != threading.__file__:
                stack += f"\n  and on the thread of backward, at\n{_format(entries)}"
        return stack

    def _abandon(self, reason: str) -> None:
        try:
            _warn(f"rank {self._mpu.rank} ends, because {reason}. It was at:\n{self._stack()}")
        finally:
            os._exit(1)


def describe_waits(accounts: Mapping[int, Account], size: int) -> str:
    """A rank waits for those that have made fewer calls in a group that they share. Alike ranks are told once."""
    counts = {
        (rank, label, tuple(members), peer): count
        for rank, account in accounts.items()
        for label, members, peer, count in account["calls"]
    }
    silent = set(range(size)) - accounts.keys()
    behind: dict[Any, set[int]] = {}  # found once for all members of a group that have the same count
    awaited: dict[int, set[int]] = defaultdict(set)
    for (rank, label, members, peer), count in counts.items():
        partners, back = (members, None) if peer is None else ((peer,), rank)
        if (key := (label, members, peer, back, count)) not in behind:
            behind[key] = {other for other in partners if counts.get((other, label, members, back), 0) < count}
        awaited[rank] |= behind[key]
    alike = defaultdict(list)
    for rank, account in accounts.items():
        alike[frozenset(awaited[rank]), account["stack"]].append(rank)

    lines = ["the job is not moving."]
    if silent:
        lines.append(f"{_ranks(silent)}: no answer, so dead or frozen")
    for (others, stack), ranks in sorted(alike.items(), key=lambda entry: len(entry[0][0])):
        hosts = sorted({accounts[rank]["host"] for rank in ranks})
        where = ", ".join(hosts[:4]) + ", ..." * (len(hosts) > 4)
        lines.append(f"{_ranks(ranks)} on {where}: waiting for {_ranks(others) if others else 'no rank'}, at\n{stack}")
    return "\n".join(lines)


def _ranks(ranks: Iterable[int]) -> str:
    """As in "ranks 0-3, 7"."""
    members = set(ranks)
    firsts, lasts = (sorted(rank for rank in members if rank + step not in members) for step in (-1, 1))
    runs = (str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
    return f"rank{'s' * (len(members) > 1)} {', '.join(runs)}"


def _format(stack: traceback.StackSummary) -> str:
    return "\n".join(f"    {frame.filename}:{frame.lineno} in {frame.name}" for frame in stack)


def _warn(text: str) -> None:
    os.write(2, f"megalite: {text}\n".encode(errors="replace"))  # the stuck thread may hold sys.stderr's lock
