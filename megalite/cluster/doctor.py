"""What a job would run with, and how fast each rank computes and communicates."""

import importlib.metadata
import math
import platform
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from megalite import __version__
from megalite.cluster.device import device_notices, has_gpus
from megalite.config.execution import ComputeConfig
from megalite.core.comm import Group
from megalite.core.kernels.backends import Kernels, Packages
from megalite.core.mpu import MPU
from megalite.errors import UserError
from megalite.streams import print_line

_PACKAGES = ("triton", "flash-attn", "apex", "tensorboard", "wandb", "transformers")
_SLOW = 0.7  # of the median rank's speed


def examine(mpu: MPU, compute: ComputeConfig, matmul_size: int | None, megabytes: float | None) -> None:
    world, on_gpu = mpu.world, mpu.device.type == "cuda"
    own: dict[str, Any] = {"host": socket.gethostname(), "facts": facts_of(Kernels(compute, mpu.device))}
    if world.size > 1:
        own["speeds"] = {"matmul": _matmul_speed(mpu.device, matmul_size or (8192 if on_gpu else 512))}
        own["speeds"] |= _message_speeds(world, megabytes or (256 if on_gpu else 4))
    ranks = world.gather_json(own)
    if mpu.rank == 0:
        print_line("\n".join(describe(ranks)))


def describe(ranks: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for name, fact in ranks[0]["facts"].items():
        yield f"{name:<15}{fact}"
        others = defaultdict(set)
        for rank in ranks:
            others[rank["facts"][name]].add(rank["host"])
        yield from (f"  but on {', '.join(sorted(hosts))}: {it}" for it, hosts in others.items() if it != fact)
    if len(ranks) == 1:
        yield "Under torchrun, srun or mpirun, each rank's matmul and collectives are timed too."
        return
    names, width = list(ranks[0]["speeds"]), max(len(rank["host"]) for rank in ranks) + 4
    yield "\nTFLOP/s of the matmul, and GB/s of the whole message. send is to the next rank."
    yield f"rank  {'host':<{width}}" + "".join(f"{name:>16}" for name in names)
    for number, rank in enumerate(ranks):
        yield f"{number:>4}  {rank['host']:<{width}}" + "".join(f"{rank['speeds'][name]:16.3f}" for name in names)
    for name in names:
        # Links between nodes are slower than those within one, and are compared with each other.
        crossing = [
            name == "send" and a["host"] != b["host"] for a, b in zip(ranks, [*ranks[1:], ranks[0]], strict=True)
        ]
        speeds = [rank["speeds"][name] for rank in ranks]
        medians = {
            kind: statistics.median(speed for speed, own in zip(speeds, crossing, strict=True) if own == kind)
            for kind in set(crossing)
        }
        for number, rank in enumerate(ranks):
            if (share := speeds[number] / medians[crossing[number]]) < _SLOW:
                yield f"slow: rank {number} on {rank['host']} has {share:.0%} of the median speed in {name}"


def check_gpus() -> None:
    """Where they do not start, the versions come before the error: the driver may be too old for this torch."""
    try:
        has_gpus()
    except UserError:
        print_line("\n".join(f"{name:<15}{version}" for name, version in _versions().items()))
        raise


def _versions() -> dict[str, str]:
    versions = {"megalite": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | {name: _version(name) for name in _PACKAGES}


def facts_of(kernels: Kernels) -> dict[str, str]:
    notices = [*kernels.notices, *Packages(kernels.device).try_all(), *device_notices(kernels.device, None)]
    facts = _versions() | {"device": f"CPU ({torch.backends.cpu.get_cpu_capability()})", "backend": "gloo"}
    if kernels.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(kernels.device)
        facts["device"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        facts["backend"] = f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
    return facts | {
        "precision": kernels.config.precision,
        "kernels": kernels.describe(attention_dropout=False, experts=True),
        "notices": "; ".join(dict.fromkeys(notices)) or "none",
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _matmul_speed(device: torch.device, size: int) -> float:
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    return 2 * size**3 / _seconds(lambda: matrix @ matrix, device) / 1e12


def _message_speeds(world: Group, megabytes: float) -> dict[str, float]:
    parts = [math.ceil(megabytes * 1e6 / 4 / world.size)] * world.size
    whole = torch.zeros(sum(parts), device=world.device)
    collectives = {
        "all-reduce": lambda: world.all_reduce(whole).wait(),
        "all-gather": lambda: world.all_gather(world.shard(whole)).wait(),
        "reduce-scatter": lambda: world.reduce_scatter(whole).wait(),
        "all-to-all": lambda: world.all_to_all(whole, parts, parts).wait(),
    }
    seconds = {name: _seconds(call, world.device) for name, call in collectives.items()}
    # A collective is as slow as its slowest member on every rank. Separate pairs show which link that is.
    after, before = (world.index + 1) % world.size, (world.index - 1) % world.size
    turns = [rank % 2 if rank < world.size - 1 else 2 for rank in range(world.size)]
    for turn in range(3):
        world.barrier()
        if turns[world.index] == turn:
            seconds["send"] = _seconds(lambda: world.send(whole, after).wait(), world.device)
        elif turns[before] == turn:
            _seconds(lambda: world.receive(whole, before).wait(), world.device)
    return {name: whole.nbytes / taken / 1e9 for name, taken in seconds.items()}


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of five calls, after one that warms up."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])
