"""Gradient accumulation into `main_grad`, and its reduction over data-parallel replicas and tied embeddings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megalite.config.parallel import ParallelConfig
from megalite.core.kernels.gemm import Gemm
from megalite.core.units import Unit, WgradFn
from megalite.core.zero.buckets import Bucket, BucketEntry

DelayedWgrads = list[tuple[Tensor, WgradFn]]


class GradReducer:
    """The trainer's `GradientSink`. It does the work of Megatron's DDP wrapper and of `finalize_model_grads`.

    The order of reductions depends on the schedule alone, never on which gradients happened to be written.
    """

    def __init__(self, buckets_of: Mapping[Unit, Sequence[Bucket]], config: ParallelConfig, gemm: Gemm) -> None:
        self.gemm = gemm
        self._overlap = config.overlap_grad_reduce
        self._buckets_of = buckets_of
        self._last_writer: dict[Bucket, Unit] = {}  # a microbatch's backward reaches a bucket's first unit last
        for unit, buckets in buckets_of.items():
            for bucket in buckets:
                self._last_writer.setdefault(bucket, unit)
        self._buckets = list(self._last_writer)
        self._location: dict[Tensor, tuple[Bucket, BucketEntry]] = {
            bucket.parameters[entry.spec]: (bucket, entry) for bucket in self._buckets for entry in bucket.entries
        }
        self._zero2_in_flight: Sequence[Bucket] = []
        self._unfinished_writers: Counter[Bucket] = Counter()
        self._delayed: DelayedWgrads | None = None

    def zero_grad(self) -> None:
        self._unfinished_writers = Counter(bucket for buckets in self._buckets_of.values() for bucket in buckets)
        for bucket in self._buckets:
            bucket.grads.resident.zero_()

    def accumulate_wgrad(self, weight: Tensor, wgrad_fn: WgradFn) -> None:
        if self._delayed is None:
            wgrad_fn(self._main_grad(weight))
        else:
            self._delayed.append((weight, wgrad_fn))

    @property
    def delays_wgrad(self) -> bool:
        return self._delayed is not None

    @contextmanager
    def delaying_wgrads(self, into: DelayedWgrads | None) -> Iterator[None]:
        """For zero-bubble schedules: collect the wgrads of a backward pass, which the caller runs later."""
        self._delayed = into
        try:
            yield
        finally:
            self._delayed = None

    def accumulate_grads(self, parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """Add the gradients that autograd returned, such as those of biases and norms."""
        main_grads = []
        addends = []
        for parameter, grad in zip(parameters, grads, strict=True):
            if grad is not None:
                main_grads.append(self._main_grad(parameter))
                addends.append(grad)
        if addends:
            torch._foreach_add_(main_grads, addends)

    def unit_done(self, unit: Unit, *, last_microbatch: bool) -> None:
        """Start the reductions that are due once a unit has accumulated the gradients of one microbatch."""
        buckets = self._buckets_of[unit]
        if last_microbatch:
            self._unfinished_writers.subtract(buckets)
        complete = [bucket for bucket in buckets if not self._unfinished_writers[bucket]]
        due = [bucket for bucket in buckets if bucket in complete or self._last_writer[bucket] is unit]

        zero2_buckets = [bucket for bucket in due if bucket.grads.reduce_each_microbatch]
        if zero2_buckets:
            for bucket in self._zero2_in_flight:  # so at most two units' full gradients exist at once
                bucket.grads.wait_reduction()
            self._zero2_in_flight = zero2_buckets
        for bucket in due:
            if bucket.grads.reduce_each_microbatch or (self._overlap and bucket in complete):
                bucket.grads.start_reduction()

    def finalize_grads(self) -> None:
        """After the last backward pass: finish the sum over replicas, and then sum tied embeddings' gradients."""
        for bucket in self._buckets:
            if not bucket.grads.reduce_each_microbatch and not self._overlap:
                bucket.grads.start_reduction()
        hsdp_handles = []
        for bucket in self._buckets:
            bucket.grads.wait_reduction()
            hsdp_handles.append(bucket.grads.start_hsdp_all_reduce())
        for handle in hsdp_handles:
            handle.wait()
        self._all_reduce_tied_embedding_grads()

    def _all_reduce_tied_embedding_grads(self) -> None:
        """Sum the gradient of a tied embedding over the first and the last pipeline stage, which shard it alike.

        Without a pipeline the embedding and the output head accumulate into the same `main_grad`, and nothing is sent.
        """
        tied = [bucket for bucket in self._buckets if bucket.tied_group.size > 1]
        for bucket in sorted(tied, key=lambda bucket: bucket.name):  # one order on both stages
            bucket.tied_group.all_reduce(bucket.grads.shard).wait()

    def _main_grad(self, parameter: Tensor) -> Tensor:
        bucket, entry = self._location[parameter]
        return entry.view(bucket.grads.main_grad())
