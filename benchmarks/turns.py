"""Runs trainers in processes of their own, a step each in turn, so that a drift in the machine hits all alike."""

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
    flags: str = ""  # megalite's; a peer's only say how many ranks meet
    keeps_freed_memory: bool = True  # on a CPU; megalite does so by itself, and a peer's user would have to know


@dataclass
class Measurements:
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0  # of the fullest rank: allocated on a GPU, resident on a CPU
    kernels: list[str] = field(default_factory=list)  # megalite's optional ones that ran


def gpus_are_exclusive() -> bool:
    """Whether the first GPU takes one process at a time, as many clusters have it."""
    if not torch.cuda.is_available():
        return False
    mode, compute_mode_attribute = ctypes.c_int(), 20  # from cuda.h; torch does not tell
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(mode), compute_mode_attribute, 0)
    return mode.value != 0


def take_turns(sides: Mapping[str, Side], workload: Workload, warmup: int, cores: int) -> dict[str, Measurements]:
    context, results = multiprocessing.get_context("spawn"), {name: Measurements() for name in sides}
    pipes: dict[str, list[Connection]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for number, (name, side) in enumerate(sides.items()):
            for rank in range(workload.ranks):
                ours, theirs = context.Pipe()
                threads = max(cores // workload.ranks, 1)
                process = context.Process(
                    target=_serve, args=(theirs, side, workload, rank, threads, f"{folder}/{number}")
                )
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                theirs.close()
                pipes[name].append(ours)
        for step in range(workload.steps):
            for name in sides if step % 2 == 0 else reversed(list(sides)):
                for pipe in pipes[name]:
                    pipe.send(True)
                seconds, losses, peaks, kernels = zip(*(pipe.recv() for pipe in pipes[name]), strict=True)
                results[name].losses.append(losses[-1])
                results[name].peak_bytes = max(peaks)
                results[name].kernels = sorted(set().union(*kernels))
                results[name].seconds += [max(seconds)] * (step >= warmup)
    return results


def _serve(pipe: Connection, side: Side, workload: Workload, rank: int, threads: int, meeting: str) -> None:
    """Run a step whenever asked."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_RANK=str(rank))
    torch.set_num_threads(threads)
    if side.keeps_freed_memory:
        keep_freed_memory()
    config, on_gpu = workload.config(side.flags), torch.cuda.is_available()
    device = open_gpu(rank) if on_gpu else torch.device("cpu")
    with connect(layout_of(config), rank, device, timedelta(minutes=30), FileStore(meeting, workload.ranks)) as mpu:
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
