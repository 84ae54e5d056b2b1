"""Every collective and point-to-point call.

Calls return a `Pending`. On NCCL its `wait` orders the current stream and does not block the host.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megalite.core.comm_sanitizer import Launch, Monitor, Operation
from megalite.core.timers import Clock
from megalite.errors import CorruptCheckpointError, PeerError, UserError, explain

Result = TypeVar("Result")

# torch 2.13 renamed these two, and 2.11 lacks the new names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending:
    """An operation in flight. It owns its tensors, which nobody may write or read results from before `wait`."""

    def __init__(
        self,
        result: Tensor,
        work: Any = None,
        source: Tensor | None = None,
        timed: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._result, self._work, self._source, self._timed = result, work, source, timed
        self._finish: Callable[[Tensor], Tensor] | None = None

    def then(self, finish: Callable[[Tensor], Tensor]) -> "Pending":
        self._finish = finish
        return self

    def wait(self) -> Tensor:
        if self._work is not None:
            with self._timed():
                _guarded(self._work.wait)
            self._work = self._source = None
        if self._finish is not None:
            self._result, self._finish = self._finish(self._result), None
        return self._result


@dataclass(frozen=True, eq=False)
class Group:
    """Some ranks, seen from one of them. A group of one makes no calls."""

    ranks: tuple[int, ...]
    index: int  # this rank's place in `ranks`
    device: torch.device
    handle: Any = None  # torch's process group
    label: int = 0  # tells apart groups of the same ranks
    monitor: Monitor | None = None
    clock: Clock | None = None
    calls: Counter[int | None] = field(default_factory=Counter)  # begun, by peer; they show who waits for whom

    @property
    def size(self) -> int:
        return len(self.ranks)

    def shard(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's part, as a view."""
        length = whole.shape[dim] // self.size
        return whole.narrow(dim, self.index * length, length)

    def all_reduce(self, tensor: Tensor) -> Pending:
        """Sum in place."""
        if self.size == 1:
            return Pending(tensor)
        return self._start("all-reduce", lambda _, x: dist.all_reduce(x, **self._options), tensor, tensor)

    def all_gather(self, shard: Tensor, dim: int = 0, out: Tensor | None = None) -> Pending:
        """Join all ranks' shards. `out`, for dimension 0 only, may have `shard` as this rank's part."""
        if self.size == 1:
            return Pending(shard)
        if out is None:
            out = shard.new_empty(self.size * shard.shape[0], *shard.shape[1:])
        pending = self._start("all-gather", self._gather, shard.contiguous(), out)
        return pending if dim == 0 else pending.then(lambda joined: torch.cat(joined.chunk(self.size), dim))

    def reduce_scatter(self, whole: Tensor, dim: int = 0, out: Tensor | None = None) -> Pending:
        """Sum, and keep this rank's part. `out`, for dimension 0 only, may be that part of `whole`."""
        if self.size == 1:
            return Pending(whole)
        whole = whole.contiguous() if dim == 0 else torch.cat(whole.chunk(self.size, dim)).contiguous()
        if out is None:
            out = torch.empty_like(self.shard(whole))
        return self._start("reduce-scatter", self._scatter, whole, out)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Pending:
        """Give each rank in turn that many of the rows, and join what they give."""
        if self.size == 1:
            return Pending(rows)

        def launch(source: Tensor, out: Tensor) -> Any:
            return dist.all_to_all_single(out, source, list(received), list(sent), **self._options)

        return self._start("all-to-all", launch, rows.contiguous(), rows.new_empty(sum(received), *rows.shape[1:]))

    def send(self, tensor: Tensor, to: int) -> Pending:
        """Send to the rank at place `to`. NCCL has no tags: messages pair up by their order alone."""
        peer = self.ranks[to]
        return self._start("send", lambda x, _: self._message(dist.isend, x, peer), tensor, tensor.new_empty(0), peer)

    def receive(self, out: Tensor, source: int) -> Pending:
        peer = self.ranks[source]
        return self._start("receive", lambda _, x: self._message(dist.irecv, x, peer), out.new_empty(0), out, peer)

    def barrier(self) -> None:
        """Block the host until every rank has come."""
        if self.size > 1:
            self.all_reduce(torch.zeros(1, device=self.device)).wait().item()

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. It blocks the host."""
        texts = [json.dumps(value)] * self.size
        if self.size > 1:
            self.calls[None] += 1
            _guarded(dist.all_gather_object, texts, texts[0], group=self.handle)
        return [json.loads(text) for text in texts]

    @property
    def _options(self) -> dict[str, Any]:
        return {"group": self.handle, "async_op": True}

    def _message(self, call: Callable[..., Any], tensor: Tensor, peer: int) -> Any:
        if not tensor.is_cuda:
            return call(tensor, peer, self.handle)
        # A batch of one uses the group's communicator. A bare call would, before torch 2.15, make one for the pair.
        [work] = dist.batch_isend_irecv([dist.P2POp(call, tensor, peer, self.handle)])
        return work

    # gloo's own forms of these two copy through buffers of the whole size, and take several times as long.

    def _gather(self, shard: Tensor, out: Tensor) -> Any:
        if dist.get_backend(self.handle) != "gloo":
            return _all_gather(out, shard, **self._options)
        parts = list(out.detach().chunk(self.size))
        if (own := parts.pop(self.index)).data_ptr() != shard.data_ptr():
            own.copy_(shard.detach())
        return _Exchange(self, [shard] * len(parts), parts)

    def _scatter(self, whole: Tensor, out: Tensor) -> Any:
        if dist.get_backend(self.handle) != "gloo":
            return _reduce_scatter(out, whole, **self._options)
        parts = list(whole.detach().chunk(self.size))
        own = parts.pop(self.index)
        return _Exchange(self, parts, [torch.empty_like(part) for part in parts], sum_of=(own, out.detach()))

    def _start(self, kind: str, launch: Launch, source: Tensor, out: Tensor, peer: int | None = None) -> Pending:
        self.calls[peer] += 1
        launch, timed = partial(_guarded, launch), partial(self.clock.range, kind) if self.clock else nullcontext
        if self.monitor is None:
            return Pending(out, launch(source, out), source, timed)
        size = f"rows of {out.shape[1:].numel()}" if kind == "all-to-all" else max(source.numel(), out.numel())
        payload = f"{size} x {out.dtype}"
        self.monitor.trace.append(Operation(kind, self.ranks, self.label, payload, peer))
        return Pending(out, self.monitor.start(kind, launch, source, out), source, timed)


class _Exchange:
    """A message to each other rank, and one from it. With `sum_of=(own, out)`, `out` gets `own` plus those received."""

    def __init__(
        self,
        group: Group,
        sent: Sequence[Tensor],
        received: Sequence[Tensor],
        sum_of: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        peers = [rank for rank in group.ranks if rank != group.ranks[group.index]]
        self._works: list[Any] = [dist.irecv(x, peer, group.handle) for x, peer in zip(received, peers, strict=True)]
        self._works += [dist.isend(x, peer, group.handle) for x, peer in zip(sent, peers, strict=True)]
        self._received, self._sum_of = received, sum_of

    def wait(self) -> None:
        for work in self._works:
            work.wait()
        if self._sum_of:
            total, out = self._sum_of
            for x in self._received:
                total = torch.add(total, x, out=out)


def _guarded(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except RuntimeError as error:
        # gloo reports a lost peer as a plain RuntimeError that names its own source file.
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise PeerError(f"rank {dist.get_rank()} lost contact with another rank: {error}") from error
        raise


def all_ranks_or_raise(world: Group, action: Callable[[], Result]) -> list[Result]:
    """Every rank's result, through JSON; or else the same error on every rank. `action` makes no collective call."""
    result, failure = None, None
    try:
        result = action()
    except PeerError:
        raise
    except (UserError, OSError) as error:
        if world.size == 1:
            raise
        failure = (explain(error), isinstance(error, CorruptCheckpointError))
    outcomes = world.gather_json((result, failure))
    if failures := [(rank, *failure) for rank, (_, failure) in enumerate(outcomes) if failure]:
        rank, message, damage = failures[0]
        who = f"rank {rank}" + (f" and {len(failures) - 1} more" if len(failures) > 1 else "")
        raise CorruptCheckpointError(message) if damage else UserError(f"{message} ({who})")
    return [result for result, _ in outcomes]
