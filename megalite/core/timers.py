"""Named ranges of a rank's time, for --timing-log-level and for profiler traces."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_NO_RANGE = nullcontext()


class RangeTimer:
    """Time counts for the innermost open range only. On a GPU it is measured by events on the compute stream."""

    def __init__(self, device: torch.device) -> None:
        self.timing = False
        self.tracing = False
        self._on_gpu = device.type == "cuda"
        self._open_ranges: list[str] = []  # shared by threads, since CUDA's backward thread runs while its caller waits
        self._marks: list[tuple[Any, str | None]] = []  # a time or an event, and the range that follows it

    def range(self, name: str, detail: object = "") -> AbstractContextManager[None]:
        return self._range(name, detail) if self.timing or self.tracing else _NO_RANGE

    def read(self) -> dict[str, float]:
        """Return the seconds spent under each name since the last call. This synchronizes the device."""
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
        self._open_ranges.append(name)
        self._mark()
        try:
            with torch.profiler.record_function(f"{name} {detail}".strip()) if self.tracing else _NO_RANGE:
                yield
        finally:
            self._open_ranges.pop()
            self._mark()

    def _mark(self) -> None:
        if not self.timing:
            return
        innermost = self._open_ranges[-1] if self._open_ranges else None
        if self._on_gpu:
            event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            self._marks.append((event, innermost))
        else:
            self._marks.append((time.perf_counter(), innermost))
