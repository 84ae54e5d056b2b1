"""The hardware: a roofline model of kernels and a ring model of collectives. Units are bytes and seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megalite.config.flags import flag

GIB = 2**30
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


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """Cluster; the defaults follow --gpu-type."""

    gpus_per_node: int | None = flag(None, "GPUs that share the fast links (8)", at_least=1)
    gpu_memory_gib: float | None = flag(None, "memory of a GPU", above=0)
    gpu_tflops: float | None = flag(None, "dense 16-bit TFLOP/s of a GPU", above=0)
    intra_node_gbps: float | None = flag(None, "Gb/s from a GPU to the others of its node, one way", above=0)
    inter_node_gbps: float | None = flag(None, "Gb/s from a node to the network, one way", above=0)
    host_link_gbps: float | None = flag(None, "Gb/s from a GPU to host memory, one way", above=0)
    host_memory_gib: float | None = flag(None, "host memory of a node that offload may fill", above=0)
    without_flash_attention: bool = flag(False, "time attention as unfused kernels that write out all scores")


# GiB, TFLOP/s in 16, 32 and 64 bits, GB/s of memory; Gb/s within a node, out of one and to the host; host GiB.
_PRESETS = {
    "a100-40gb": (40, (312, 19.5, 19.5), 1555, 2400, 1600, 200, 900),
    "a100-80gb": (80, (312, 19.5, 19.5), 2039, 2400, 1600, 200, 1800),
    "h100": (80, (989, 67, 67), 3350, 3600, 3200, 400, 1800),
}


class CommCost(NamedTuple):
    seconds: float = 0
    sent: float = 0  # bytes, by each rank


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    gpus_per_node: int
    memory: float
    host_memory: float  # this and the rates are one GPU's share
    flops: tuple[float, ...]  # in 16, 32 and 64 bits
    memory_rate: float
    link_rate: float
    network_rate: float
    host_rate: float
    flash_attention: bool

    @classmethod
    def of(cls, gpu_type: str, flags: ClusterConfig | None = None) -> "Cluster":
        memory, tflops, memory_rate, link, network, host_link, host_memory = _PRESETS[gpu_type]
        flags = flags or ClusterConfig()
        gpus_per_node = flags.gpus_per_node or 8
        gbps = 1e9 / 8
        return cls(
            name=gpu_type,
            gpus_per_node=gpus_per_node,
            memory=(flags.gpu_memory_gib or memory) * GIB,
            host_memory=(flags.host_memory_gib or host_memory) * GIB / gpus_per_node,
            flops=tuple(1e12 * rate for rate in (flags.gpu_tflops or tflops[0], *tflops[1:])),
            memory_rate=memory_rate * 1e9 * MEMORY_EFFICIENCY,
            link_rate=(flags.intra_node_gbps or link) * gbps * LINK_EFFICIENCY,
            network_rate=(flags.inter_node_gbps or network) * gbps * NETWORK_EFFICIENCY / gpus_per_node,
            host_rate=(flags.host_link_gbps or host_link) * gbps,
            flash_attention=not flags.without_flash_attention,
        )

    @property
    def usable_memory(self) -> float:
        return self.memory * USABLE_MEMORY

    def kernel(self, moved: float, flops: float = 0, itemsize: int = 2, *, attention: bool = False) -> float:
        """Return a kernel's time. It is bound by the bytes that it reads and writes, or by its arithmetic."""
        rate = self.flops[itemsize // 4] * (ATTENTION_EFFICIENCY if attention else MATMUL_EFFICIENCY)
        return KERNEL_LATENCY + max(moved / self.memory_rate, flops / rate)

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
        return CommCost(latency + max(sent / self.link_rate, over_network / self.network_rate), sent)
