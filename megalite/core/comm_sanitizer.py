"""A communication sanitizer: it makes a CPU run fail on races and deadlocks that only NCCL and CUDA would show.

The result of an asynchronous operation is NaN until it is waited for, its tensors may not change in flight, freed
ZeRO-3 weights are NaN, and at the end all ranks' calls are replayed under NCCL's ordering rules. It is slow, and is
used by `megalite verify` and the tests.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalite.errors import UserError

Launch = Callable[[Tensor, Tensor], Any]  # (source, out) -> torch's Work, or None if the operation is done


class HazardError(UserError):
    """Communication that gloo forgives and a GPU would not."""


class CommOp(NamedTuple):
    """An entry of a rank's trace."""

    kind: str
    ranks: Sequence[int]
    communicator: int
    payload: str
    peer: int | None  # None for a collective

    def __str__(self) -> str:
        return f"{self.kind} of {self.payload} with {list(self.ranks) if self.peer is None else self.peer}"


class CommSanitizer:
    """Tracks one rank's asynchronous operations."""

    def __init__(self) -> None:
        self.trace: list[CommOp] = []
        self.in_flight: set[_CheckedWork] = set()

    def start(self, kind: str, launch: Launch, source: Tensor, out: Tensor) -> "_CheckedWork":
        return _CheckedWork(self, kind, launch, source, out)

    def check_all_waited(self) -> None:
        if self.in_flight:
            raise HazardError(f"never waited for: {', '.join(sorted(work.kind for work in self.in_flight))}")


def poison(tensor: Tensor) -> None:
    """Fill a tensor with NaN, through `data` so that autograd does not count it as a change."""
    tensor.data.fill_(torch.nan if tensor.is_floating_point() else -1)


class _CheckedWork:
    """Runs the real operation on private copies, and delivers the result in `wait`."""

    def __init__(self, sanitizer: CommSanitizer, kind: str, launch: Launch, source: Tensor, out: Tensor) -> None:
        self.kind = kind
        self._sanitizer = sanitizer
        self._source = source
        self._out = out
        self._private_source = source.detach().clone()
        self._private_out = out.detach().clone()
        self._work = launch(self._private_source, self._private_out)
        poison(out)
        if source.numel() < out.numel():  # an in-place all-gather leaves this rank's shard readable
            source.data.copy_(self._private_source)
        self._fingerprints_at_launch = self._fingerprints()
        sanitizer.in_flight.add(self)

    def wait(self) -> None:
        if self._work is not None:
            self._work.wait()
        if any(x.numel() and not x.untyped_storage().nbytes() for x in (self._source, self._out)):
            raise HazardError(f"a tensor was freed during its {self.kind}")
        if self._fingerprints() != self._fingerprints_at_launch:
            raise HazardError(f"a tensor was changed during its {self.kind}")
        self._out.data.copy_(self._private_out)
        self._sanitizer.in_flight.remove(self)

    def _fingerprints(self) -> list[tuple[int, bytes]]:
        # The version shows an addition to NaN, and the bytes a write through an alias.
        # NumPy gets a clone, because it would make the storage unresizable.
        tensors = (self._source, self._out)
        return [(x._version, x.detach().flatten().clone().view(torch.uint8).numpy().tobytes()) for x in tensors]


def check_no_deadlock(traces: Sequence[Sequence[CommOp]]) -> None:
    """Fail unless all ranks' calls complete with one queue for each rank, no tags and no buffering."""
    queues = [deque(trace) for trace in traces]
    while any(queues):
        remaining = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue and _pop_if_matched(rank, queues):
                pass
        if sum(map(len, queues)) == remaining:
            waits = [f"rank {rank} is in a {queue[0]}" for rank, queue in enumerate(queues) if queue]
            raise HazardError(f"this could hang on NCCL: {'; '.join(waits[:4])}")


def _pop_if_matched(rank: int, queues: Sequence[deque[CommOp]]) -> bool:
    """Complete a rank's next operation, if it is also the next one of all ranks that take part."""
    op = queues[rank][0]
    if op.peer is None:
        expected = dict.fromkeys(op.ranks, op)
    else:
        other_end = op._replace(kind="send" if op.kind == "receive" else "receive", peer=rank)
        expected = {rank: op, op.peer: other_end}
    if not all(queues[member] and queues[member][0] == wanted for member, wanted in expected.items()):
        return False
    for member in expected:
        queues[member].popleft()
    return True
