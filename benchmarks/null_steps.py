"""Measures a trainer's step on the null GPU, where one process plays the first rank of a job of any size."""

import contextlib
import dataclasses
import functools
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from benchmarks.counts import Counts, counting, is_launch
from benchmarks.turns import Side, read_in_turns
from benchmarks.workloads import MegaliteStep, Step, Workload, flags_for_layers
from tests import null_gpu
from tests.null_gpu.experts import assume_even_load

_COMPILING_STEPS = 2
_UNTIMED_STEPS = _COMPILING_STEPS + 2  # and then the counted step, and the one that checks its replay


@dataclass
class NullMeasurements:
    counts: Counts
    peak_bytes: int  # that torch's allocator handed out during the counted step
    host_seconds: list[float]


def measure(sides: Mapping[str, Side], workload: Workload, rounds: int, sm: int = 90) -> dict[str, NullMeasurements]:
    """Count a step of each side, and time `rounds` more of each in turn."""
    workload = dataclasses.replace(workload, steps=_UNTIMED_STEPS + rounds)
    readings = _read(sides, workload, _count_and_time, sm)
    results = {}
    for name, each in readings.items():
        counts, peak_bytes = each[_COMPILING_STEPS]
        results[name] = NullMeasurements(counts, peak_bytes, each[_UNTIMED_STEPS:])
    return results


def block_launches(side: Side, workload: Workload, sm: int = 90) -> int:
    """Return megalite's launches for one block and one microbatch, forward and backward.

    That is what a second block adds to a second microbatch, which leaves out the embedding, the head and the optimizer.
    Of a model with several kinds of block, it is the commonest.
    """
    model = workload.config(side.flags).model
    specs = model.layer_specs
    layer = specs.index(statistics.mode(specs))
    sides = {}
    for depth in (1, 2):
        sides[f"{depth} layers"] = side._replace(flags=f"{side.flags} {flags_for_layers(model, [layer] * depth)}")
    readings = _read(sides, dataclasses.replace(workload, steps=1, microbatches=2), _microbatch_launches, sm)
    [one_block], [two_blocks] = readings.values()
    return two_blocks - one_block


def _read(
    sides: Mapping[str, Side], workload: Workload, meter: Callable[[Step], Iterator[Any]], sm: int
) -> dict[str, list[Any]]:
    readings: dict[str, list[Any]] = {name: [] for name in sides}
    null_sides = {name: side._replace(make=functools.partial(_make, side.make)) for name, side in sides.items()}
    machine = null_gpu.Machine(sm=sm, values=False, alone=True)
    with tempfile.TemporaryDirectory() as folder:
        new_process = functools.partial(machine.process, folder)
        for name, [reading] in read_in_turns(null_sides, workload, meter, ranks=1, threads=1, new_process=new_process):
            readings[name].append(reading)
    return readings


def _make(make: Callable[..., Step], *args: Any) -> Step:
    # cuDNN cannot start here, and its stand-in is Python that launches kernels of its own. So all sides get flash.
    torch.backends.cuda.enable_cudnn_sdp(False)
    assume_even_load()
    # The gradient norm comes from stale memory, so it must not decide whether the update clips.
    mock.patch("megalite.training.trainer.clip_coefficient", lambda grad_norm, max_norm: 1.0).start()
    return make(*args)


def _count_and_time(step: Step) -> Iterator[Any]:
    """Yield nothing for the steps that compile, the counts and peak memory, nothing, and then each step's seconds."""
    for _ in range(_COMPILING_STEPS):
        step()
        yield None

    host_clock = start_host_clock()
    torch.cuda.reset_peak_memory_stats()
    with _with_update(step), null_gpu.recording(), counting() as counts:
        step()
    yield counts, torch.cuda.max_memory_allocated()

    with null_gpu.replaying(), null_gpu.tracing(full=True) as trace:
        step()
    replayed = sum(map(is_launch, trace))
    if replayed != counts.launches.total():
        raise RuntimeError(f"the counted step made {counts.launches.total()} launches, and the next one {replayed}")
    yield None

    while True:
        with null_gpu.replaying():
            started = host_clock()
            step()
            seconds = host_clock() - started
        yield seconds


def start_host_clock() -> Callable[[], float]:
    """Return a clock of the CPU time of the threads that launch kernels: this one, and autograd's for the GPU.

    They take turns, so a GPU waits for their sum. NCCL's watchdogs and the data loader run beside them.
    """
    threads = {threading.get_ident()}
    x = torch.zeros(1, device="cuda", requires_grad=True)
    x.register_hook(lambda _: threads.add(threading.get_ident()))
    (2 * x).backward()
    clocks = [time.pthread_getcpuclockid(thread) for thread in threads]
    return lambda: sum(map(time.clock_gettime, clocks))


@contextlib.contextmanager
def _with_update(step: Step) -> Iterator[None]:
    """Fail if megalite skips the optimizer, as it would if stale memory gave a gradient norm that is not finite."""
    yield
    if isinstance(step, MegaliteStep) and step.session.trainer.progress.skipped_in_a_row:
        raise RuntimeError("megalite skipped the update of the counted step")


def _microbatch_launches(step: Step) -> Iterator[int]:
    """Yield the launches that a second microbatch adds to megalite's step."""
    assert isinstance(step, MegaliteStep)
    microbatches = step.session.data.train.load(0)

    def launches(count: int) -> int:
        with _with_update(step), null_gpu.tracing(full=True) as trace:
            step.session.trainer.train_step(lambda _: microbatches[:count])
        return sum(map(is_launch, trace))

    for _ in range(_COMPILING_STEPS):
        launches(2)
    yield launches(2) - launches(1)
