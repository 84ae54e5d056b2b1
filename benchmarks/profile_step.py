"""Profiles one of the benchmark's training steps with torch's profiler."""

import contextlib
import io
import time
from typing import Any

import torch
from torch.autograd import DeviceType

from benchmarks.workloads import Workload, megalite
from megalite.core.mpu import MPU

_LISTED = 25


def profile_step(workload: Workload, mpu: MPU) -> dict[str, Any]:
    """Return the last step's slowest kernels (on a CPU, operators), and the unprofiled time of the step before it."""
    on_gpu = mpu.device.type == "cuda"
    with contextlib.redirect_stdout(io.StringIO()):
        step = megalite(workload, workload.config(), mpu)

    def timed_step() -> float:
        started = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    seconds = [timed_step() for _ in range(workload.steps - 1)]
    with torch.profiler.profile() as profile:
        timed_step()

    rows = []
    for event in profile.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation:
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            rows.append({"name": event.key, "calls": event.count, "ms": microseconds / 1000})
    rows.sort(key=lambda row: -row["ms"])
    return {
        "step_ms": 1000 * seconds[-1],
        "kernel_ms": sum(row["ms"] for row in rows),  # if far below step_ms, the GPU waits for Python
        "launches": sum(row["calls"] for row in rows),
        "slowest": rows[:_LISTED],
        "kernels": sorted(step.session.kernels.ran),
    }
