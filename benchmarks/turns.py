"""Runs trainers in separate processes, a step each in turn, so that drift in the machine's speed affects all alike."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch.distributed import FileStore

from benchmarks.workloads import MegaliteStep, Step, Workload
from megalite.cluster.device import open_gpu
from megalite.config.job import Config
from megalite.core.kernels.backends import keep_freed_memory
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU, connect


class Side(NamedTuple):
    make: Callable[[Workload, Config, MPU], Step]
    flags: str = ""  # megalite's flags; for a peer they only set the process groups
    keeps_freed_memory: bool = True  # on a CPU; megalite does so by itself, and a peer's user would have to know


@dataclass
class Measurements:
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0  # of the fullest rank: allocated on a GPU, resident on a CPU
    kernels: list[str] = field(default_factory=list)  # megalite's optional kernels that ran


def gpus_are_exclusive() -> bool:
    """Return whether the first GPU is in exclusive-process mode, as on many clusters."""
    if not torch.cuda.is_available():
        return False
    mode = ctypes.c_int()
    compute_mode_attribute = 20  # from cuda.h; torch does not expose it
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(mode), compute_mode_attribute, 0)
    return mode.value != 0


def take_turns(sides: Mapping[str, Side], workload: Workload, warmup: int, cores: int) -> dict[str, Measurements]:
    context = multiprocessing.get_context("spawn")
    threads = max(cores // workload.ranks, 1)
    results = {name: Measurements() for name in sides}
    pipes: dict[str, list[Connection]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for number, (name, side) in enumerate(sides.items()):
            store_path = f"{folder}/{number}"
            for rank in range(workload.ranks):
                parent_end, child_end = context.Pipe()
                process = context.Process(target=_serve, args=(child_end, side, workload, rank, threads, store_path))
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                child_end.close()
                pipes[name].append(parent_end)
        for step in range(workload.steps):
            order = list(sides) if step % 2 == 0 else list(sides)[::-1]
            for name in order:
                for pipe in pipes[name]:
                    pipe.send(True)
                seconds, losses, peaks, kernels = zip(*(pipe.recv() for pipe in pipes[name]), strict=True)
                results[name].losses.append(losses[-1])
                results[name].peak_bytes = max(peaks)
                results[name].kernels = sorted(set().union(*kernels))
                if step >= warmup:
                    results[name].seconds.append(max(seconds))
    return results


def _serve(pipe: Connection, side: Side, workload: Workload, rank: int, threads: int, store_path: str) -> None:
    """Run a step whenever asked."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_RANK=str(rank))
    torch.set_num_threads(threads)
    if side.keeps_freed_memory:
        keep_freed_memory()
    config = workload.config(side.flags)
    on_gpu = torch.cuda.is_available()
    device = open_gpu(rank) if on_gpu else torch.device("cpu")
    with connect(layout_of(config), rank, device, timedelta(minutes=30), FileStore(store_path, workload.ranks)) as mpu:
        with contextlib.redirect_stdout(io.StringIO()):
            step = side.make(workload, config, mpu)
        while pipe.recv():
            started = time.perf_counter()
            loss = step()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - started
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            peak = torch.cuda.max_memory_allocated() if on_gpu else resident
            kernels = step.session.kernels.ran if isinstance(step, MegaliteStep) else set()
            pipe.send((seconds, loss, peak, kernels))
