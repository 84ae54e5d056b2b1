"""The process groups of a layout."""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megalite.core.comm import Group
from megalite.core.comm_sanitizer import Monitor, Operation, replay
from megalite.core.layout import Layout, expand
from megalite.core.timers import Clock
from megalite.errors import PeerError

_PUBLIC_AXES = ("dp", "cp", "row", "tp")
# The axes along which layers exchange activations.
_LAYER_AXES = (("tp",), ("row",), ("cp",), ("row", "tp"), ("cp", "row", "tp"), ("ep", "etp"))


class MPU:
    """One rank's view of a layout: its device and its groups. All ranks build theirs together.

    One that is `detached` has the same groups with no communicators behind them, for looking at a layout from outside.
    """

    def __init__(
        self,
        layout: Layout,
        rank: int,
        device: torch.device,
        timeout: timedelta | None = None,
        strict: bool = False,
        *,
        detached: bool = False,
    ) -> None:
        self.layout, self.rank, self.device = layout, rank, device
        self.coordinates = layout.coordinates(rank)
        self.monitor, self.clock = Monitor() if strict else None, Clock(device)
        self._timeout, self._detached, self._labels = timeout, detached, itertools.count(1)

        self.world = Group(tuple(range(layout.size())), rank, device, monitor=self.monitor, clock=self.clock)
        self._by_ranks = {self.world.ranks: self.world}
        self._by_axes = {axes: self._shared_group(layout.peers(rank, axes)) for axes in _axis_sets()}
        self.tp, self.row, self.cp, self.dp = (self.group(axis) for axis in ("tp", "row", "cp", "dp"))
        self.data = self.group("dp", "row")  # the ranks that compute on different samples, in the samples' order
        self.stage = self.group(*_PUBLIC_AXES)

        # A communicator runs its calls in order. Sharing one, a layer would wait for an "overlapped" reduction.
        of_layers = {self.group(*axes).ranks for axes in _LAYER_AXES}
        of_buckets = dict.fromkeys(group.ranks for axes, group in self._by_axes.items() if _spans_replicas(axes))
        self._for_buckets = {ranks: self._new_group(ranks) for ranks in of_buckets if ranks in of_layers}

        pipeline = layout.peers(rank, ["pp"])
        # No send may queue behind a receive. In each of these groups, a rank only sends or only receives.
        # The first three stages have every kind of link between them.
        kinds = dict.fromkeys(_link_kind(*pair) for pair in itertools.permutations(range(min(layout.pp, 3)), 2))
        self._links = {kind: self._new_group(pipeline) for kind in kinds}
        self.pp = self.pipeline_link(0, 1) if self._links else self.group()
        # Last, because torch names a group by how many the rank has made, and the middle stages make none here.
        ends = tuple(sorted({pipeline[0], pipeline[-1]}))
        self.pipeline_ends = self._shared_group(ends if rank in ends else (rank,))

        # The first use of a communicator blocks the host, so it happens here, in the same order everywhere.
        for group in () if detached else self.groups:
            group.barrier()

    def group(self, *axes: str) -> Group:
        """The ranks of this pipeline stage that differ from this one only along `axes`: "dp", "cp", "row" or "tp"."""
        return self._by_axes[expand(axes)]

    def bucket_group(self, *axes: str) -> Group:
        """The ranks of `group`, on a communicator that no layer uses: for gradients and weights."""
        group = self.group(*axes)
        return self._for_buckets.get(group.ranks, group)

    def pipeline_link(self, sender: int, receiver: int) -> Group:
        """The ranks of `pp`, on the communicator for messages between these places in it."""
        return self._links[_link_kind(sender, receiver)]

    @property
    def groups(self) -> list[Group]:
        return [*self._by_ranks.values(), *self._for_buckets.values(), *self._links.values()]

    def _shared_group(self, ranks: tuple[int, ...]) -> Group:
        if ranks not in self._by_ranks:
            self._by_ranks[ranks] = self._new_group(ranks)
        return self._by_ranks[ranks]

    def _new_group(self, ranks: tuple[int, ...]) -> Group:
        """Only its members take part, so a rank's work does not grow with the number of other groups."""
        handle = None
        if len(ranks) > 1 and not self._detached:
            options = _backend_options(self.device)
            handle = dist.new_group(
                list(ranks), timeout=self._timeout, pg_options=options, use_local_synchronization=True
            )
        return Group(ranks, ranks.index(self.rank), self.device, handle, next(self._labels), self.monitor, self.clock)


def _axis_sets() -> Iterator[frozenset[str]]:
    """Those that a layer or a bucket can ask for. Most are the same ranks as another, and share its group."""
    subsets = [axes for count in range(len(_PUBLIC_AXES) + 1) for axes in itertools.combinations(_PUBLIC_AXES, count)]
    experts = [("ep", "etp"), ("instance", "edp"), ("instance", "edp", "etp")]
    for axes in map(expand, [*subsets, *experts, ("instance",)]):
        yield axes
        if "cp" in axes or "edp" in axes:  # a bucket's replicas, whose shards stay within an instance
            yield axes - {"instance"}


def _spans_replicas(axes: frozenset[str]) -> bool:
    """Whether a bucket can be reduced over these axes."""
    return {"shard", "cp"} <= axes or "edp" in axes or axes == {"instance"}


def _link_kind(sender: int, receiver: int) -> tuple[bool, int]:
    """The direction, and the sender's parity: a middle stage's send is then never of the kind of its receive.

    Stages talk to their neighbours, and the two ends to each other. So an end can have two peers on one communicator,
    whose messages it takes in the schedule's order.
    """
    return receiver > sender, sender % 2


def _backend_options(device: torch.device) -> Any:
    """A collective must get its SMs before the matmul that it overlaps takes them all.

    Megatron ensures that with CUDA_DEVICE_MAX_CONNECTIONS=1, which costs other overlaps. A stream's priority does not.
    """
    if device.type != "cuda":
        return None
    # Torch warns that the group's timeout replaces the one in the options, which is as intended.
    warnings.filterwarnings("ignore", r"(backend|pg)_options\._timeout was specified")
    options = dist.ProcessGroupNCCL.Options()
    options.is_high_priority_stream = True
    return options


@contextmanager
def connect(
    layout: Layout,
    rank: int,
    device: torch.device,
    timeout: timedelta,
    store: dist.Store | None = None,
    strict: bool = False,
) -> Iterator[MPU]:
    """Connect the ranks of `store`, over NCCL on GPUs and gloo on CPUs. A single rank needs no store."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    if layout.size() > 1 and backend == "gloo":
        # Where ranks share cores, gloo's waking threads preempt the ones whose locks they need, and then spin.
        with suppress(AttributeError, OSError):  # only Linux has this policy, which does not preempt on waking
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        if layout.size() > 1:
            size, options = layout.size(), _backend_options(device)
            dist.init_process_group(
                backend, timeout=timeout, world_size=size, rank=rank, store=store, pg_options=options
            )
        mpu = MPU(layout, rank, device, timeout, strict)
    except RuntimeError as error:
        raise PeerError(
            f"rank {rank} could not connect to the others: {error}\n"
            "If none has failed, name the network interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
        ) from error
    yield mpu
    # Not reached after an error, when other ranks may be inside a collective and these calls could hang.
    if mpu.monitor:
        mpu.monitor.check_all_waited()
        traces = mpu.world.gather_json(mpu.monitor.trace)
        if rank == 0:
            replay([[Operation(*fields) for fields in trace] for trace in traces])
    mpu.world.barrier()
    if layout.size() > 1:
        dist.destroy_process_group()
