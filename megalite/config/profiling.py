"""Flags that look at a step's time, or keep Python's collector out of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from megalite.config.flags import OnResume, flag


@dataclass(frozen=True, kw_only=True)
class ProfilingConfig:
    """Timers, profiles and garbage collection."""

    RESUME: ClassVar[OnResume] = "free"

    timing_log_level: int = flag(0, "1 logs where the time goes; 2 splits communication by kind", at_least=0, at_most=2)
    profile: bool = flag(False, "write a torch profiler trace to torch_profile in --tensorboard-dir, --save or here")
    profile_step_start: int = flag(10, "the trace begins after this step", at_least=0)
    profile_step_end: int = flag(12, "and ends with this one", at_least=1)
    profile_ranks: tuple[int, ...] = flag((), "ranks that write one (all)", at_least=0)
    pytorch_profiler_collect_shapes: bool = flag(False, "record tensors' shapes", aliases=("--record-shapes",))
    pytorch_profiler_collect_callstack: bool = flag(False, "record Python's stacks")
    manual_gc: bool = flag(False, "collect garbage only at steps that all ranks share")
    manual_gc_interval: int = flag(0, "steps between collections (only at validations)", at_least=0)
    no_manual_gc_eval: bool = flag(False, "do not collect at validations", aliases=("--disable-manual-gc-eval",))

    def problems(self) -> Iterator[str]:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            yield f"--profile-step-end {self.profile_step_end} must be above --profile-step-start"
