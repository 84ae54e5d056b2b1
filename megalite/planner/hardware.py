"""The hardware: a roofline model of kernels, a ring model of collectives, and the host's time to launch them.

Units are bytes and seconds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megalite.config.flags import flag

GIB = 2**30
INTER_NODE = "inter-node"  # in a count of traffic by axis, the key of what all axes send across nodes
USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL's buffers and the allocator's gaps

# Shares of the data sheets' rates. The first two are fitted; docs/planning.md names the runs.
MATMUL_EFFICIENCY = 0.68
LINK_EFFICIENCY = 0.6
MEMORY_EFFICIENCY = 0.8
ATTENTION_EFFICIENCY = 0.55
NETWORK_EFFICIENCY = 0.85

KERNEL_LATENCY = 5e-6
COLLECTIVE_LATENCY = 15e-6
HOP_LATENCY = 2e-6
HOST_MEMORY_RATE = 150e9  # of a node, whose ranks all update their offloaded state at once

# The host's microseconds for a call in a replayed unit, and in one that runs as written. Fitted on the null GPU.
HOST_MICROSECONDS = {
    "operator": (6, 22),
    "layer kernel": (12, 45),  # a matmul, a compiled function or attention
    "dynamic attention": (200, 200),  # with dropout, documents or CP: a replay runs it as written
    "collective": (55, 80),
    "CP collective": (120, 120),  # with the copies and the autograd calls around it
    "token dispatch": (125, 125),  # the dispatcher's and the experts' Python, for each all-to-all
    "ZeRO collective": (110, 110),  # with its buffer, in each microbatch of ZeRO-2 and 3
    "unit": (65, 65),  # the stage's own work, for a unit's forward or backward
    "update": (250, 250),  # of a bucket, with its collectives that come once a step
}
DRIVER_LATENCY = 5e-6  # what a real driver adds to each call; an estimate


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """Cluster; the defaults follow --gpu-type."""

    gpus_per_node: int | None = flag(None, "GPUs that share the fast links (8)", at_least=1)
    gpu_memory_gib: float | None = flag(None, "memory of a GPU", above=0)
    gpu_tflops: float | None = flag(None, "dense 16-bit TFLOP/s of a GPU; other precisions scale with it", above=0)
    intra_node_gbps: float | None = flag(None, "Gb/s from a GPU to the others of its node, one way", above=0)
    inter_node_gbps: float | None = flag(None, "Gb/s from a node to the network, one way", above=0)
    host_link_gbps: float | None = flag(None, "Gb/s from a GPU to host memory, one way", above=0)
    host_memory_gib: float | None = flag(None, "host memory of a node that offload may fill", above=0)
    cpu_speed: float = flag(1.0, "speed of a host's core, over that of the planner's reference", above=0)
    without_flash_attention: bool = flag(False, "time attention as unfused kernels that write out all scores")


class _Preset(NamedTuple):
    memory_gib: float
    tflops: Mapping[int, float]  # dense, by the operands' itemsize
    memory_rate: float
    intra_node_gbps: float
    inter_node_gbps: float
    host_link_gbps: float
    host_memory_gib: float
    grouped_mm: bool  # whether torch has a grouped GEMM for it


_AMPERE_TFLOPS = {2: 312, 4: 19.5, 8: 19.5}
_HOPPER_TFLOPS = {1: 1979, 2: 989, 4: 67, 8: 67}
_PRESETS = {
    "a100-40gb": _Preset(40, _AMPERE_TFLOPS, 1555e9, 2400, 1600, 200, 900, grouped_mm=False),
    "a100-80gb": _Preset(80, _AMPERE_TFLOPS, 2039e9, 2400, 1600, 200, 1800, grouped_mm=False),
    "h100": _Preset(80, _HOPPER_TFLOPS, 3350e9, 3600, 3200, 400, 1800, grouped_mm=True),
    "h200": _Preset(140, _HOPPER_TFLOPS, 4800e9, 3600, 3200, 400, 1800, grouped_mm=True),
}


class CommCost(NamedTuple):
    seconds: float = 0
    sent: float = 0  # bytes, by each rank
    inter_node: float = 0  # those of them that leave the node, on average over its ranks

    def traffic(self, axis: str, times: int = 1) -> dict[str, int]:
        return {axis: int(times * self.sent), INTER_NODE: int(times * self.inter_node)}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    gpus_per_node: int
    memory: float
    host_memory: float  # this and the rates are one GPU's share
    flops: Mapping[int, float]  # by the operands' itemsize
    memory_rate: float
    link_rate: float
    network_rate: float
    host_rate: float
    cpu_speed: float
    flash_attention: bool
    grouped_mm: bool

    @classmethod
    def of(cls, gpu_type: str, flags: ClusterConfig | None = None) -> "Cluster":
        preset = _PRESETS[gpu_type]
        flags = flags or ClusterConfig()
        gpus_per_node = flags.gpus_per_node or 8
        gbps = 1e9 / 8
        speedup = flags.gpu_tflops / preset.tflops[2] if flags.gpu_tflops else 1
        return cls(
            name=gpu_type,
            gpus_per_node=gpus_per_node,
            memory=(flags.gpu_memory_gib or preset.memory_gib) * GIB,
            host_memory=(flags.host_memory_gib or preset.host_memory_gib) * GIB / gpus_per_node,
            flops={itemsize: 1e12 * rate * speedup for itemsize, rate in preset.tflops.items()},
            memory_rate=preset.memory_rate * MEMORY_EFFICIENCY,
            link_rate=(flags.intra_node_gbps or preset.intra_node_gbps) * gbps * LINK_EFFICIENCY,
            network_rate=(flags.inter_node_gbps or preset.inter_node_gbps) * gbps * NETWORK_EFFICIENCY / gpus_per_node,
            host_rate=(flags.host_link_gbps or preset.host_link_gbps) * gbps,
            cpu_speed=flags.cpu_speed,
            flash_attention=not flags.without_flash_attention,
            grouped_mm=preset.grouped_mm,
        )

    @property
    def usable_memory(self) -> float:
        return self.memory * USABLE_MEMORY

    @property
    def has_fp8(self) -> bool:
        return 1 in self.flops

    def kernel(self, moved: float, flops: float = 0, itemsize: int = 2, *, attention: bool = False) -> float:
        """Return a kernel's time. It is bound by the bytes that it reads and writes, or by its arithmetic."""
        peak = self.flops.get(itemsize, self.flops[2])  # a dry run counts the memory of FP8 on any --gpu-type
        rate = peak * (ATTENTION_EFFICIENCY if attention else MATMUL_EFFICIENCY)
        return KERNEL_LATENCY + max(moved / self.memory_rate, flops / rate)

    def host_call(self, kind: str, *, replayed: bool = False) -> float:
        """Return the host's time for a call of one of the kinds in `HOST_MICROSECONDS`."""
        in_replay, as_written = HOST_MICROSECONDS[kind]
        return (1e-6 * (in_replay if replayed else as_written) + DRIVER_LATENCY) / self.cpu_speed

    def collective(self, kind: str, ranks: Sequence[int], size: float) -> CommCost:
        """Return the cost of a collective or a send. `size` is that of the unsharded tensor."""
        count = len(ranks)
        if count == 1:
            return CommCost()
        sent = size * {"send": 1, "all-reduce": 2 - 2 / count}.get(kind, 1 - 1 / count)
        ranks_in_node = count / len({rank // self.gpus_per_node for rank in ranks})
        if ranks_in_node == count:
            over_network = 0.0
        elif kind == "all-to-all":
            over_network = size * (1 - ranks_in_node / count)
        else:  # a ring leaves a node once, over the network cards of all its members there
            over_network = sent / ranks_in_node
        latency = COLLECTIVE_LATENCY + HOP_LATENCY * (count - 1)
        return CommCost(latency + max(sent / self.link_rate, over_network / self.network_rate), sent, over_network)
