"""Where gradients are added, and when they are reduced."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megalite.config.parallel import ParallelConfig
from megalite.core.kernels.gemm import Matmuls
from megalite.core.units import Accumulate, Unit
from megalite.core.zero.buckets import Bucket

Deferred = list[tuple[Tensor, Accumulate]]


class Reducer:
    """The trainer's `GradientSink`, which accumulates straight into the buckets.

    The order of reductions depends on the program alone, never on which gradients happened to be written.
    """

    def __init__(self, buckets_of: Mapping[Unit, Sequence[Bucket]], config: ParallelConfig, matmuls: Matmuls) -> None:
        self.matmuls = matmuls
        self._overlap = config.overlap_grad_reduce
        self._buckets_of = buckets_of
        self._last_writer: dict[Bucket, Unit] = {}  # a microbatch's backward reaches a bucket's first unit last
        for unit, buckets in buckets_of.items():
            for bucket in buckets:
                self._last_writer.setdefault(bucket, unit)
        self._buckets = list(self._last_writer)
        tied = (bucket for bucket in self._buckets if bucket.tie.size > 1)
        self._tied = sorted(tied, key=lambda bucket: bucket.slots[0].spec.name)  # one order on both stages
        self._home: dict[Tensor, tuple[Bucket, int]] = {
            bucket.parameters[slot.spec]: (bucket, index)
            for bucket in self._buckets
            for index, slot in enumerate(bucket.slots)
        }
        self._temporaries_in_flight: Sequence[Bucket] = []
        self._unfinished_writers: Counter[Bucket] = Counter()
        self._deferred: Deferred | None = None

    def zero(self) -> None:
        self._unfinished_writers = Counter(bucket for buckets in self._buckets_of.values() for bucket in buckets)
        for bucket in self._buckets:
            bucket.grads.resident.zero_()

    def __call__(self, weight: Tensor, accumulate: Accumulate) -> None:
        if self._deferred is None:
            accumulate(self._gradient_of(weight))
        else:
            self._deferred.append((weight, accumulate))

    @property
    def defers(self) -> bool:
        return self._deferred is not None

    @contextmanager
    def deferring(self, into: Deferred | None) -> Iterator[None]:
        """Collect the calls that come meanwhile, for the caller to make later."""
        self._deferred = into
        try:
            yield
        finally:
            self._deferred = None

    def add(self, parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """Add the gradients that autograd returned."""
        pairs = [(self._gradient_of(p), grad) for p, grad in zip(parameters, grads, strict=True) if grad is not None]
        if pairs:
            torch._foreach_add_(*zip(*pairs, strict=True))

    def unit_done(self, unit: Unit, *, last: bool) -> None:
        """After a unit's gradients of one microbatch. `last` marks the unit's final one of the step."""
        buckets = self._buckets_of[unit]
        self._unfinished_writers.subtract(buckets if last else ())
        complete = [bucket for bucket in buckets if not self._unfinished_writers[bucket]]
        due = [bucket for bucket in buckets if bucket in complete or self._last_writer[bucket] is unit]
        if temporaries := [bucket for bucket in due if bucket.grads.temporary]:
            for bucket in self._temporaries_in_flight:  # so at most two units' whole gradients exist at once
                bucket.grads.finish_reduction()
            self._temporaries_in_flight = temporaries
        for bucket in due:
            if bucket.grads.temporary or (self._overlap and bucket in complete):
                bucket.grads.start_reduction()

    def finish(self) -> None:
        """Sum over replicas, and then over the two stages that hold a tied weight."""
        for bucket in self._buckets:
            if not bucket.grads.temporary and not self._overlap:
                bucket.grads.start_reduction()
        sums = []
        for bucket in self._buckets:
            bucket.grads.finish_reduction()
            sums.append(bucket.grads.start_sum_over_instances())
        for pending in sums:
            pending.wait()
        for bucket in self._tied:
            bucket.tie.all_reduce(bucket.grads.shard).wait()

    def _gradient_of(self, parameter: Tensor) -> Tensor:
        bucket, index = self._home[parameter]
        return bucket.slots[index].view(bucket.grads.whole())
