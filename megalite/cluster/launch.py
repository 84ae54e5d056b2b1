"""From a process that a launcher or a user started to a rank with a device and its groups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch

from megalite.cluster.device import choose_device, warn_of_unused_gpus
from megalite.cluster.env import adopt_launcher
from megalite.cluster.rendezvous import meet
from megalite.cluster.watchdog import watched
from megalite.config.execution import ParallelConfig
from megalite.config.job import Config
from megalite.core.layout import Layout, layout_of
from megalite.core.mpu import MPU, connect
from megalite.errors import UserError, reported_errors


@contextmanager
def launch(config: Config) -> Iterator[MPU]:
    if config.compute.deterministic_mode:
        make_deterministic()
    try:
        verifies = config.verify.verify_layout
        with _join(layout_of(config), config.parallel, check=verifies, may_idle=verifies) as mpu:
            yield mpu
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            f"{error}\nTry a smaller --micro-batch-size, --recompute-granularity full, a higher --zero-stage, "
            "or more tensor or pipeline ranks"
        ) from error


@contextmanager
def initialize(
    tensor_model_parallel_size: int = 1, *, tensor_parallel_mode: str = "1d", sequence_parallel: bool = False
) -> Iterator[MPU]:
    """Join the ranks that were launched, for a loop of your own. Ranks beyond the tensor size are data-parallel."""
    with reported_errors():
        adopt_launcher()
        world_size, size = int(os.environ.get("WORLD_SIZE", 1)), tensor_model_parallel_size
        if size < 1 or world_size % size:
            raise UserError(f"tensor_model_parallel_size {size} does not divide the number of ranks, {world_size}")
        if tensor_parallel_mode not in ("1d", "2d"):
            raise UserError(f"tensor_parallel_mode is '1d' or '2d', not {tensor_parallel_mode!r}")
        parallel = ParallelConfig(
            tensor_model_parallel_size=size,
            tensor_parallel_mode=tensor_parallel_mode,
            sequence_parallel=sequence_parallel,
        )
        rows, columns = parallel.grid
        with _join(Layout(dp=world_size // size, row=rows, tp=columns, stream=parallel.stream_cut), parallel) as mpu:
            warn_of_unused_gpus(mpu.device)
            yield mpu


@contextmanager
def _join(layout: Layout, parallel: ParallelConfig, *, check: bool = False, may_idle: bool = True) -> Iterator[MPU]:
    if layout.size() > 1 and (missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys()):
        raise UserError(f"WORLD_SIZE is {layout.size()}, but {min(missing)} is not set; use torchrun, srun or mpirun")
    rank = int(os.environ.get("RANK", 0))
    if not 0 <= rank < layout.size():
        raise UserError(f"RANK is {rank}, but the job has {layout.size()} ranks; set WORLD_SIZE too, or unset RANK")
    device, timeout = choose_device(), timedelta(minutes=parallel.distributed_timeout_minutes)
    store = meet(rank, layout.size(), device.type, timeout) if layout.size() > 1 else None
    with (
        connect(layout, rank, device, timeout, store, strict=check and device.type == "cpu") as mpu,
        watched(mpu, store, timeout.total_seconds(), may_idle=may_idle) if store is not None else nullcontext(),
    ):
        yield mpu


def make_deterministic() -> None:
    # cuBLAS and NCCL read these when they start, which is later.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
