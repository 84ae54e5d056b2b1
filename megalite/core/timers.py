"""Named ranges of a rank's time, for timers and for profiler traces."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_NOTHING = nullcontext()


class Clock:
    """A moment counts for the innermost range only. On a GPU, moments are those of the compute stream."""

    def __init__(self, device: torch.device) -> None:
        self.timing = self.tracing = False
        self._on_gpu = device.type == "cuda"
        self._open: list[str] = []  # shared by threads, since CUDA's backward thread runs while its caller waits
        self._marks: list[tuple[Any, str | None]] = []  # a moment, and the range that follows it

    def range(self, name: str, detail: object = "") -> AbstractContextManager[None]:
        return self._range(name, detail) if self.timing or self.tracing else _NOTHING

    def read(self) -> dict[str, float]:
        """Each name's seconds since the last call. It waits for the device."""
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (start, name), (end, _) in itertools.pairwise(self._marks):
            if name:
                seconds[name] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        self._marks.clear()
        return seconds

    @contextmanager
    def _range(self, name: str, detail: object) -> Iterator[None]:
        self._open.append(name)
        self._mark()
        try:
            with torch.profiler.record_function(f"{name} {detail}".strip()) if self.tracing else _NOTHING:
                yield
        finally:
            self._open.pop()
            self._mark()

    def _mark(self) -> None:
        if self.timing:
            now = (
                torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
                if self._on_gpu
                else time.perf_counter()
            )
            self._marks.append((now, self._open[-1] if self._open else None))
