"""Step timers, torch profiler traces and manual garbage collection."""

import gc
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from megalite.config.job import Config
from megalite.core.mpu import MPU
from megalite.errors import UserError, error_message
from megalite.streams import print_line

_COMPUTE = ("forward", "backward", "weight gradients", "optimizer", "data", "other")


class Timers:
    def __init__(self, config: Config, mpu: MPU) -> None:
        self._level = config.profiling.timing_log_level
        self._interval = config.logging.log_interval
        self._mpu = mpu
        self._seconds: dict[str, float] = defaultdict(float)
        self._steps = 0

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        timer = self._mpu.timer
        timer.timing = self._level > 0
        with timer.range("other", f"of step {number}"):
            yield
        timer.timing = False
        if self._level:
            for name, seconds in timer.read().items():
                self._seconds[name if name in _COMPUTE else "exposed communication"] += seconds
                if name not in _COMPUTE and self._level == 2:
                    self._seconds[f"  in {name}"] += seconds
            self._steps += 1

    def log(self, number: int) -> None:
        if not self._level or number % self._interval or not self._steps:
            return
        ranks = self._mpu.world.gather_json({name: 1000 * x / self._steps for name, x in self._seconds.items()})
        self._seconds.clear()
        self._steps = 0
        if self._mpu.rank == len(ranks) - 1:
            found = {name for rank in ranks for name in rank}
            names = [name for name in _COMPUTE if name in found] + sorted(found.difference(_COMPUTE), key=str.strip)
            lines = [f" {'time of a step (ms)':<26}{'least':>10}{'mean':>10}{'most':>10}  slowest rank"]
            for name in names:
                times = [rank.get(name, 0) for rank in ranks]
                columns = "".join(f"{x:>10.1f}" for x in (min(times), statistics.fmean(times), max(times)))
                lines.append(f"   {name:<24}{columns}  {times.index(max(times))}")
            print_line("\n".join(lines))


class Profiler:
    def __init__(self, config: Config, mpu: MPU) -> None:
        flags = self._flags = config.profiling
        traces = flags.profile and mpu.rank in (flags.profile_ranks or mpu.world.ranks)
        self._steps = range(flags.profile_step_start + 1, flags.profile_step_end + 1) if traces else range(0)
        folder = Path(config.logging.tensorboard_dir or config.checkpoint.save or ".") / "torch_profile"
        self._path = folder / f"rank-{mpu.rank}.json"
        self._timer = mpu.timer
        self._running: torch.profiler.profile | None = None
        if traces:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(f"--profile cannot make {folder}: {error_message(error)}") from error

    def before_step(self, number: int) -> None:
        if number not in self._steps:
            self.close()
        elif self._running is None:
            self._running = torch.profiler.profile(
                record_shapes=self._flags.pytorch_profiler_collect_shapes,
                with_stack=self._flags.pytorch_profiler_collect_callstack,
            )
            self._timer.tracing = True
            self._running.start()

    def close(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._running.export_chrome_trace(str(self._path))
            self._running = None
            self._timer.tracing = False
            print_line(f"wrote a profile to {self._path}")


class ManualGC:
    """Left to itself, Python collects on each rank at another step, and every step waits for one of them."""

    def __init__(self, config: Config) -> None:
        self._flags = config.profiling
        if self._flags.manual_gc:
            gc.disable()
            gc.collect()

    def after_step(self, number: int, *, validated: bool) -> None:
        flags = self._flags
        at_interval = flags.manual_gc_interval and number % flags.manual_gc_interval == 0
        at_validation = validated and not flags.no_manual_gc_eval
        if flags.manual_gc and (at_interval or at_validation):
            gc.collect()

    def close(self) -> None:
        if self._flags.manual_gc:
            gc.enable()
