"""Distributed start-up: from a process to a rank that has a device, process groups and a watchdog.

`launch` and `initialize` connect the ranks that a launcher started. `LocalRanks` starts ranks on this machine itself.
"""

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, start_processes

from megalite import launcher_env
from megalite.cluster.device import choose_device, open_gpu, warn_of_unused_gpus
from megalite.cluster.env import adopt_launcher
from megalite.cluster.watchdog import watch_for_hangs
from megalite.config.job import Config
from megalite.config.parallel import ParallelConfig
from megalite.core.layout import Layout, layout_of
from megalite.core.mpu import MPU, connect
from megalite.errors import PeerError, UserError, reported_errors

# A rank that times out in NCCL writes this key, outside every prefix. A rank that finds it aborts eight minutes later.
_NCCL_TIMEOUT_KEY = "exception_dump"


@contextmanager
def launch(config: Config) -> Iterator[MPU]:
    """Connect this rank to its job. Running out of memory within the context becomes a `UserError` with advice."""
    if config.compute.deterministic_mode:
        make_deterministic()
    verifying = config.verify.verify_layout
    try:
        with _init_distributed(layout_of(config), config.parallel, strict=verifying, may_idle=verifying) as mpu:
            yield mpu
    except RuntimeError as error:
        # torch's CPU allocator has no exception type of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            f"{error}\nTry a smaller --micro-batch-size, --recompute-granularity full, a higher --zero-stage, "
            "or more tensor or pipeline parallelism"
        ) from error


@contextmanager
def initialize(
    tensor_model_parallel_size: int = 1, *, tensor_parallel_mode: str = "1d", sequence_parallel: bool = False
) -> Iterator[MPU]:
    """Connect the launched ranks, for a training loop of your own. The DP size is the world size over the TP size."""
    with reported_errors():
        adopt_launcher()
        world_size = launcher_env.world_size()
        tp_size = tensor_model_parallel_size
        if tp_size < 1 or world_size % tp_size:
            raise UserError(f"tensor_model_parallel_size {tp_size} does not divide the number of ranks, {world_size}")
        if tensor_parallel_mode not in ("1d", "2d"):
            raise UserError(f"tensor_parallel_mode is '1d' or '2d', not {tensor_parallel_mode!r}")
        parallel = ParallelConfig(
            tensor_model_parallel_size=tp_size,
            tensor_parallel_mode=tensor_parallel_mode,
            sequence_parallel=sequence_parallel,
        )
        rows, columns = parallel.tp_grid
        layout = Layout(
            dp=world_size // tp_size, row=rows, tp=columns, activation_sharding=parallel.activation_sharding
        )
        with _init_distributed(layout, parallel, strict=False, may_idle=True) as mpu:
            warn_of_unused_gpus(mpu.device)
            yield mpu


def make_deterministic() -> None:
    """Apply --deterministic-mode. Call this before cuBLAS and NCCL start, which is when they read their variables."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def _init_distributed(layout: Layout, parallel: ParallelConfig, *, strict: bool, may_idle: bool) -> Iterator[MPU]:
    """Create the process groups. `strict` turns on the communication sanitizer, which runs only on the CPU."""
    world_size = layout.size()
    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"):
        if world_size > 1 and name not in os.environ:
            raise UserError(f"WORLD_SIZE is {world_size}, but {name} is not set; use torchrun, srun or mpirun")
    rank = launcher_env.rank()
    if not 0 <= rank < world_size:
        raise UserError(f"RANK is {rank}, but the job has {world_size} ranks; set WORLD_SIZE too, or unset RANK")
    device = choose_device()
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    store = _rendezvous(rank, world_size, device, timeout) if world_size > 1 else None
    with connect(layout, rank, device, timeout, store, strict and device.type == "cpu") as mpu:
        if store is None:
            yield mpu
        else:
            with watch_for_hangs(mpu, store, timeout.total_seconds(), may_idle=may_idle):
                yield mpu


def _rendezvous(rank: int, world_size: int, device: torch.device, timeout: timedelta) -> dist.Store:
    """Wait for all ranks at MASTER_ADDR:MASTER_PORT, and return a store that has no keys from before a restart.

    torchrun keeps its store through restarts, with the addresses of dead ranks in it, and its nodes count restarts
    differently. So rank 0 numbers the attempt, and that number is the prefix of all keys. Every other rank asks for
    it by taking a new ticket, which rank 0 answers.
    """
    try:
        root_store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=timeout))
        if rank == 0:
            attempt = root_store.add("megalite/attempts", 1)
        else:
            ticket = root_store.add("megalite/tickets", 1)
            attempt = int(root_store.get(f"megalite/ticket/{ticket}"))
        store = dist.PrefixStore(f"megalite/{attempt}", root_store)
        store.set(f"device/{device.type}", f"rank {rank} on {socket.gethostname()}")
        store.set(f"arrived/{rank}", "")
        store.add("arrived", 1)
        if rank == 0:
            _answer_tickets(root_store, store, attempt, world_size, timeout)
            root_store.delete_key(_NCCL_TIMEOUT_KEY)  # only now is no rank of an earlier attempt left to write it
            store.set("problem", _device_mismatch(store))
        problem = store.get("problem").decode()
    except dist.DistError as error:
        raise PeerError(
            f"rank {rank} of {world_size} did not meet the others: {str(error).splitlines()[0]}\n"
            "Check that all ranks were started, that they reach MASTER_ADDR, and that MASTER_PORT is free"
        ) from error
    if problem:
        raise UserError(problem)
    return store


def _answer_tickets(root_store: dist.Store, store: dist.Store, attempt: int, size: int, timeout: timedelta) -> None:
    """Answer each new ticket with the attempt's number, until all `size` ranks have arrived."""
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add("arrived", 0) < size:  # adding 0 reads a counter
        unanswered = root_store.add("megalite/tickets", 0) - root_store.add("megalite/answered", 0)
        for _ in range(unanswered):
            ticket = root_store.add("megalite/answered", 1)
            root_store.set(f"megalite/ticket/{ticket}", str(attempt))
        if time.monotonic() > deadline:
            missing = [rank for rank in range(size) if not store.check([f"arrived/{rank}"])]
            raise PeerError(f"these ranks did not start within --distributed-timeout-minutes: {missing}")
        time.sleep(0.01)


def _device_mismatch(store: dist.Store) -> str:
    """Return an error message if some ranks would use gloo and others NCCL, and so hang. Otherwise return ""."""
    if not store.check(["device/cpu", "device/cuda"]):
        return ""
    on_cpu = store.get("device/cpu").decode()
    on_gpu = store.get("device/cuda").decode()
    return (
        f"the ranks disagree on the device: {on_cpu} has no GPU, but {on_gpu} has one. "
        'Give every rank a GPU, or set CUDA_VISIBLE_DEVICES="" on all to run on the CPU'
    )


@dataclass(frozen=True, kw_only=True)
class LocalRanks:
    """Runs a function on all ranks of a layout on this machine, through `torch.multiprocessing`."""

    start_method: str = "fork"  # so the function need not be picklable, and no rank imports torch again
    strict: bool = False  # turns on the communication sanitizer
    on_gpus: bool = False
    first_gpu: int = 0
    timeout: timedelta = timedelta(minutes=10)

    def run(self, layout: Layout, function: Callable[[MPU], Any]) -> list[Any]:
        """Return each rank's result, or raise the exception of the first rank that fails."""
        logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it logs each rank that it kills
        sys.stdout.flush()  # or each forked rank would print the buffer again
        with tempfile.TemporaryDirectory(prefix="megalite-") as directory:
            folder = Path(directory)
            args = (folder, layout, function)
            ranks = start_processes(self._run_rank, args, layout.size(), join=False, start_method=self.start_method)
            try:
                while not ranks.join(grace_period=0):
                    pass
            except ProcessExitedException as failure:
                error = _load_rank_error(folder, failure.error_index, failure.exit_code)
            else:
                return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(layout.size())]
            finally:
                for process in ranks.processes:  # after Ctrl-C, they may still be running
                    process.kill()
                    process.join()
        raise error

    def _run_rank(self, rank: int, folder: Path, layout: Layout, function: Callable[[MPU], Any]) -> None:
        """Pickle the result or the exception into `folder`. torch would pass on only a traceback's text."""
        local_rank = self.first_gpu + rank
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, LOCAL_RANK=str(local_rank))
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        torch.set_num_threads(1)
        try:
            device = open_gpu(local_rank) if self.on_gpus else torch.device("cpu")
            store = dist.FileStore(str(folder / "store"), layout.size())
            with connect(layout, rank, device, self.timeout, store, self.strict) as mpu:
                result = function(mpu)
            (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        except KeyboardInterrupt:
            os._exit(130)
        except BaseException as error:
            _save_rank_error(folder, rank, error)
            if isinstance(error, PeerError):
                time.sleep(5)  # the rank that caused this must be seen to exit first, and then this one is killed
            os._exit(1)


def _exit_with_parent() -> None:
    """Exit when the parent does. torch only sends SIGINT then, which a rank may ignore, or miss inside a collective."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _save_rank_error(folder: Path, rank: int, error: BaseException) -> None:
    trace = f"on rank {rank}:\n{traceback.format_exc()}"
    error.add_note(trace)
    try:
        pickled = pickle.dumps(error)
        pickle.loads(pickled)
    except Exception:  # not every exception can be pickled and unpickled
        pickled = pickle.dumps(RuntimeError(trace))
    (folder / f"{rank}.error").write_bytes(pickled)


def _load_rank_error(folder: Path, rank: int, exit_code: int) -> BaseException:
    path = folder / f"{rank}.error"
    if exit_code == 1 and path.exists():
        return pickle.loads(path.read_bytes())
    message = f"rank {rank} ended with status {exit_code}"
    if exit_code == -signal.SIGABRT:
        message += "; gloo aborts when ranks make different collective calls"
    return UserError(message)
