"""The process groups of a layout: what Megatron keeps in `parallel_state`, as an object that is passed around."""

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
from megalite.core.comm_sanitizer import CommOp, CommSanitizer, check_no_deadlock
from megalite.core.layout import Layout, expand_axes
from megalite.core.timers import RangeTimer
from megalite.errors import PeerError

_DENSE_AXES = ("dp", "cp", "row", "tp")
# The axes along which layers exchange activations.
_ACTIVATION_AXES = (("tp",), ("row",), ("cp",), ("row", "tp"), ("cp", "row", "tp"), ("ep", "etp"))


class MPU:
    """One rank's device and process groups. All ranks build theirs together.

    `strict` turns the communication sanitizer on. A `detached` MPU has no communicators behind its groups, and serves
    to look at a layout from one process.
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
        self.layout = layout
        self.rank = rank
        self.device = device
        self.coordinates = layout.coordinates(rank)
        self.sanitizer = CommSanitizer() if strict else None
        self.timer = RangeTimer(device)
        self._timeout = timeout
        self._detached = detached
        self._labels = itertools.count(1)

        self.world = Group(tuple(range(layout.size())), rank, device, sanitizer=self.sanitizer, timer=self.timer)
        self._by_ranks = {self.world.ranks: self.world}
        self._by_axes = {axes: self._shared_group(layout.peers(rank, axes)) for axes in _axis_sets()}
        self.tp = self.group("tp")  # in 2D, the grid's columns: the TP size is tp.size x row.size
        self.row = self.group("row")
        self.cp = self.group("cp")
        self.dp = self.group("dp")
        self.data = self.group("dp", "row")  # `dp`, and in 2D also `row`: the ranks that have different samples
        self.intra_stage = self.group(*_DENSE_AXES)  # all ranks with this PP rank

        # A communicator runs its calls in order. If ZeRO shared one with the layers, they would wait for its traffic.
        activation_ranks = {self.group(*axes).ranks for axes in _ACTIVATION_AXES}
        zero_ranks = dict.fromkeys(group.ranks for axes, group in self._by_axes.items() if _is_replica_group(axes))
        self._zero_groups = {ranks: self._new_group(ranks) for ranks in zero_ranks if ranks in activation_ranks}

        # No send may queue behind a receive, so in each of these groups a rank only sends or only receives.
        # The first three stages have every kind of link between them.
        pp_ranks = layout.peers(rank, ["pp"])
        pairs = itertools.permutations(range(min(layout.pp, 3)), 2)
        kinds = dict.fromkeys(_link_kind(sender, receiver) for sender, receiver in pairs)
        self._p2p_groups = {kind: self._new_group(pp_ranks) for kind in kinds}
        self.pp = self.p2p_group(0, 1) if layout.pp > 1 else self.group()

        # The stages that hold the embedding: the first and the last, and that of multi-token prediction. This group
        # comes last, because torch names a group by how many the rank has made, and other stages make none here.
        holders = tuple(pp_ranks[index] for index in layout.tied_pp_ranks)
        self.embedding_group = self._shared_group(holders if rank in holders else (rank,))

        # The first use of a communicator blocks the host, so it happens here, in the same order everywhere.
        if not detached:
            for group in self.groups:
                group.barrier()

    def group(self, *axes: str) -> Group:
        """Return the ranks that differ from this one only along `axes`: "dp", "cp", "row" or "tp"."""
        return self._by_axes[expand_axes(axes)]

    def zero_group(self, *axes: str) -> Group:
        """Return the same ranks as `group`, on a communicator that carries only gradients and weights."""
        group = self.group(*axes)
        return self._zero_groups.get(group.ranks, group)

    def p2p_group(self, sender: int, receiver: int) -> Group:
        """Return the PP group, on the communicator for messages between these two PP ranks."""
        return self._p2p_groups[_link_kind(sender, receiver)]

    @property
    def groups(self) -> list[Group]:
        return [*self._by_ranks.values(), *self._zero_groups.values(), *self._p2p_groups.values()]

    def _shared_group(self, ranks: tuple[int, ...]) -> Group:
        if ranks not in self._by_ranks:
            self._by_ranks[ranks] = self._new_group(ranks)
        return self._by_ranks[ranks]

    def _new_group(self, ranks: tuple[int, ...]) -> Group:
        """Only the members take part, so a rank's work does not grow with the number of other groups."""
        process_group = None
        if len(ranks) > 1 and not self._detached:
            options = _backend_options(self.device)
            process_group = dist.new_group(
                list(ranks), timeout=self._timeout, pg_options=options, use_local_synchronization=True
            )
        index = ranks.index(self.rank)
        return Group(ranks, index, self.device, process_group, next(self._labels), self.sanitizer, self.timer)


def _axis_sets() -> Iterator[frozenset[str]]:
    """Yield the sets of axes that a layer or a bucket can ask for. Those with the same ranks share a group."""
    dense = [axes for count in range(len(_DENSE_AXES) + 1) for axes in itertools.combinations(_DENSE_AXES, count)]
    expert = [("ep", "etp"), ("dp_replicate", "edp"), ("dp_replicate", "edp", "etp")]
    for axes in map(expand_axes, [*dense, *expert, ("dp_replicate",)]):
        yield axes
        if "cp" in axes or "edp" in axes:  # the replicas of a bucket, of which HSDP shards over a part
            yield axes - {"dp_replicate"}


def _is_replica_group(axes: frozenset[str]) -> bool:
    """Whether a bucket's gradients can be reduced over these axes."""
    return {"dp_shard", "cp"} <= axes or "edp" in axes or axes == {"dp_replicate"}


def _link_kind(sender: int, receiver: int) -> tuple[bool, int]:
    """Return the direction and the sender's parity. A middle stage's send is then never of the kind of its receive.

    Stages talk to their neighbours, and the two ends to each other. So an end can have two peers on one communicator,
    whose messages it takes in the schedule's order.
    """
    return receiver > sender, sender % 2


def _backend_options(device: torch.device) -> Any:
    """Give NCCL high-priority streams: a collective must get its SMs before the GEMM that it overlaps takes them all.

    Megatron ensures that with CUDA_DEVICE_MAX_CONNECTIONS=1, which costs other overlaps.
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
    world_size = layout.size()
    if world_size > 1 and backend == "gloo":
        # Where ranks share cores, gloo's waking threads preempt the ones whose locks they need, and then spin.
        with suppress(AttributeError, OSError):  # only Linux has this policy, which does not preempt on waking
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        if world_size > 1:
            options = _backend_options(device)
            dist.init_process_group(
                backend, timeout=timeout, world_size=world_size, rank=rank, store=store, pg_options=options
            )
        mpu = MPU(layout, rank, device, timeout, strict)
    except RuntimeError as error:
        raise PeerError(
            f"rank {rank} could not connect to the others: {error}\n"
            "If none has failed, name the network interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
        ) from error

    yield mpu

    # Not reached after an error, when other ranks may be inside a collective and these calls could hang.
    if mpu.sanitizer:
        mpu.sanitizer.check_all_waited()
        traces = mpu.world.gather_json(mpu.sanitizer.trace)
        if rank == 0:
            check_no_deadlock([[CommOp(*fields) for fields in trace] for trace in traces])
    mpu.world.barrier()
    if world_size > 1:
        dist.destroy_process_group()
