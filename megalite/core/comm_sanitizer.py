"""A mode in which a CPU punishes what only NCCL and CUDA streams otherwise would. It is slow, and meant for checks.

The result of an asynchronous operation is NaN until it is waited for, its tensors may not change in flight, released
weights are NaN, and at the end all ranks' calls are replayed under NCCL's ordering rules.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.errors import UserError

Launch = Callable[[Tensor, Tensor], Any]  # (source, out) -> something to wait for, or None if it is done


class HazardError(UserError):
    """Communication that gloo forgives and a GPU would not."""


class Operation(NamedTuple):
    kind: str
    ranks: Sequence[int]
    label: int
    payload: str
    peer: int | None

    def __str__(self) -> str:
        return f"{self.kind} of {self.payload} with {list(self.ranks) if self.peer is None else self.peer}"


class Monitor:
    """Watches one rank's asynchronous operations."""

    def __init__(self) -> None:
        self.trace: list[Operation] = []
        self.in_flight: set[_Flight] = set()

    def start(self, kind: str, launch: Launch, source: Tensor, out: Tensor) -> "_Flight":
        return _Flight(self, kind, launch, source, out)

    def check_all_waited(self) -> None:
        if self.in_flight:
            raise HazardError(f"never waited for: {', '.join(sorted(flight.kind for flight in self.in_flight))}")


def poison(tensor: Tensor) -> None:
    """Written through `data`, which autograd does not count as a change."""
    tensor.data.fill_(torch.nan if tensor.is_floating_point() else -1)


class _Flight:
    """The real operation runs on private copies."""

    def __init__(self, monitor: Monitor, kind: str, launch: Launch, source: Tensor, out: Tensor) -> None:
        self.kind, self._monitor, self._tensors = kind, monitor, (source, out)
        self._source, self._result = source.detach().clone(), out.detach().clone()
        self._work = launch(self._source, self._result)
        poison(out)
        if source.numel() < out.numel():  # a gather in place leaves this rank's own part readable
            source.data.copy_(self._source)
        self._before = self._fingerprints()
        monitor.in_flight.add(self)

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
        if any(x.numel() and not x.untyped_storage().nbytes() for x in self._tensors):
            raise HazardError(f"a tensor was freed during its {self.kind}")
        if self._fingerprints() != self._before:
            raise HazardError(f"a tensor was changed during its {self.kind}")
        self._tensors[1].data.copy_(self._result)
        self._monitor.in_flight.remove(self)

    def _fingerprints(self) -> list[tuple[int, bytes]]:
        # The version shows an addition to NaN, and the bytes a write through an alias.
        # NumPy gets a clone, because it would make the storage unresizable.
        return [(x._version, x.detach().flatten().clone().view(torch.uint8).numpy().tobytes()) for x in self._tensors]


def replay(traces: Sequence[Sequence[Operation]]) -> None:
    """Fail unless all ranks' calls complete with one queue for each rank, no tags and no buffering."""
    queues = [deque(trace) for trace in traces]
    while any(queues):
        before = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue and _pop_if_matched(rank, queues):
                pass
        if sum(map(len, queues)) == before:
            waits = [f"rank {rank} is in a {queue[0]}" for rank, queue in enumerate(queues) if queue]
            raise HazardError(f"this could hang on NCCL: {'; '.join(waits[:4])}")


def _pop_if_matched(rank: int, queues: Sequence[deque[Operation]]) -> bool:
    own = queues[rank][0]
    if own.peer is None:
        wanted = dict.fromkeys(own.ranks, own)
    else:
        wanted = {rank: own, own.peer: own._replace(kind="send" if own.kind == "receive" else "receive", peer=rank)}
    if not all(queues[member] and queues[member][0] == operation for member, operation in wanted.items()):
        return False
    for member in wanted:
        queues[member].popleft()
    return True
