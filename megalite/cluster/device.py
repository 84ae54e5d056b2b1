"""A rank's device. A job that was given GPUs runs on them or not at all."""

import os
import re
import socket
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from megalite.errors import LAUNCHER, UserError

_ASK_FOR_CPU = 'set CUDA_VISIBLE_DEVICES="" to run on the CPU'
_DEVICE_FILES = Path("/dev")
# How SLURM, LSF and NVIDIA's containers say that a job has GPUs, with the values that say it has none.
_GRANTS = {
    "SLURM_STEP_GPUS": ("",),
    "SLURM_JOB_GPUS": ("",),
    "SLURM_GPUS_ON_NODE": ("", "0"),
    "CUDA_VISIBLE_DEVICES_ORIG": ("",),
    "NVIDIA_VISIBLE_DEVICES": ("", "none", "void"),
}


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def choose_device() -> torch.device:
    if not has_gpus():
        return torch.device("cpu")
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    # With no LOCAL_RANK, the ranks were started by hand, and are taken to fill one node after another.
    index = local_rank() if "LOCAL_RANK" in os.environ else int(os.environ.get("RANK", 0)) % gpus
    if gpus == 1 and LAUNCHER in os.environ and "CUDA_VISIBLE_DEVICES" in os.environ:
        ranks, index = 1, 0  # as with srun --gpus-per-task 1, each rank sees only its own
    if max(ranks, index + 1) > gpus:
        raise UserError(
            f"this node has {gpus} GPUs, and NCCL needs one for each rank; start fewer on a node, or {_ASK_FOR_CPU}"
        )
    return open_gpu(index)


def has_gpus() -> bool:
    """It is an error if the job was given some, and a CUDA build of torch cannot use them. It opens no context."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of the cause, which the error below gives
        if torch.cuda.is_available():
            return True
        if torch.backends.cuda.is_built() and (grant := _given_gpus()):
            try:
                torch.cuda.init()
            except RuntimeError as error:
                raise _cannot_start(f"the job has GPUs ({grant}), but CUDA does not start", error) from None
            return True
    return False


def open_gpu(index: int) -> torch.device:
    """Make it this thread's device, and run a kernel: a GPU that is busy or broken is still counted."""
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise _cannot_start(f"GPU {index} does not start", error) from None
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def device_notices(device: torch.device, wanted_backend: str | None) -> Iterator[str]:
    if device.type == "cuda":
        if wanted_backend == "gloo":
            yield f"warning: GPUs use NCCL in spite of --distributed-backend gloo; {_ASK_FOR_CPU}"
        if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
            yield (
                "CUDA_DEVICE_MAX_CONNECTIONS=1 is not needed here. It puts all streams in one queue, where sharding's "
                "collectives and offload's copies can hold up compute; unset it"
            )
    elif grant := _given_gpus():
        yield f"warning: THIS JOB RUNS ON THE CPU although it has GPUs ({grant}): torch {torch.__version__} has no CUDA"
    elif wanted_backend == "nccl":
        yield "warning: THIS JOB RUNS ON THE CPU, over gloo, in spite of --distributed-backend nccl: it sees no GPU"


def warn_of_unused_gpus(device: torch.device) -> None:
    """For the entry points that print no `device_notices` of their own."""
    if device.type == "cpu" and local_rank() == 0:
        for notice in device_notices(device, None):
            print(notice, file=sys.stderr)


def _given_gpus() -> str | None:
    """What shows that this process was given a GPU, if anything does."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:  # CUDA reads the list up to its first entry that is neither an index nor a UUID
        return f"CUDA_VISIBLE_DEVICES={visible}" if re.match(r"\s*(\d|GPU-|MIG-)", visible) else None
    for name, none in _GRANTS.items():
        if os.environ.get(name, "") not in none:
            return f"{name}={os.environ[name]}"
    # A scheduler's control group denies access to the GPUs of other jobs.
    files = (path for path in sorted(_DEVICE_FILES.glob("nvidia[0-9]*")) if os.access(path, os.R_OK | os.W_OK))
    return next(map(str, files), None)


def _cannot_start(what: str, error: RuntimeError) -> UserError:
    reason = str(error).strip().splitlines()[0]  # torch's later lines are advice on debugging kernels
    return UserError(
        f"on {socket.gethostname()}, {what}: {reason}\n"
        f"Check the node's driver, and that a container was started with its GPUs; or {_ASK_FOR_CPU}"
    )


# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that the device's name contains applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "A800": 312}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype.itemsize != 2:
        return None
    name = torch.cuda.get_device_name(device)
    return next((tflops * 1e12 for model, tflops in _PEAK_TFLOPS.items() if model in name), None)
