"""Gradient accumulation into `main_grad`, and its reduction over data-parallel replicas and tied embeddings."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megalite.config.parallel import ParallelConfig
from megalite.core.kernels.gemm import Gemm
from megalite.core.replay import host_call
from megalite.core.units import Unit, WgradFn
from megalite.core.zero.buckets import Bucket, BucketEntry

DelayedWgrads = list[tuple[Tensor, WgradFn]]


class GradReducer:
    """The trainer's `GradientSink`. It does the work of Megatron's DDP wrapper and of `finalize_model_grads`.

    The order of reductions depends on the schedule alone, never on which gradients happened to be written.
    """

    def __init__(
        self, units: Sequence[Unit], buckets_of: Mapping[Unit, Sequence[Bucket]], config: ParallelConfig, gemm: Gemm
    ) -> None:
        self._units = units  # one that the model lists twice is here twice
        self.gemm = gemm
        self._overlap = config.overlap_grad_reduce
        self._buckets_of = {
            unit: [bucket for bucket in buckets if not bucket.param_group.frozen]
            for unit, buckets in buckets_of.items()
        }
        self._first_unit: dict[Bucket, Unit] = {}  # of those that use the bucket, so backward reaches it last
        for unit, buckets in self._buckets_of.items():
            for bucket in buckets:
                self._first_unit.setdefault(bucket, unit)
        self._buckets = list(self._first_unit)
        self._location: dict[Tensor, tuple[Bucket, BucketEntry]] = {
            bucket.parameters[entry.spec]: (bucket, entry) for bucket in self._buckets for entry in bucket.entries
        }
        frozen_buckets = [bucket for buckets in buckets_of.values() for bucket in buckets if bucket.param_group.frozen]
        self._frozen = {parameter for bucket in frozen_buckets for parameter in bucket.parameters.values()}
        for parameter in self._location:
            parameter.grad_dtype = None  # autograd is not to round an fp32 gradient
        self._resident_main_grads: dict[Tensor, Tensor] = {}
        self._in_flight: Sequence[Bucket] = []
        self._unfinished_writers: Counter[Bucket] = Counter()
        self.delays_wgrad = False
        self._leftover: DelayedWgrads = []  # of the unit whose backward is running
        self._finish_previous_unit: Callable[[], None] | None = None

    def zero_grad(self) -> None:
        self._unfinished_writers = Counter(bucket for unit in self._units for bucket in self._buckets_of[unit])
        for bucket in self._buckets:
            bucket.grads.resident.zero_()

    def is_frozen(self, parameter: Tensor) -> bool:
        return parameter in self._frozen

    def accumulate_wgrad(self, weight: Tensor, wgrad_fn: WgradFn) -> None:
        if self.delays_wgrad:
            self.postpone_wgrad(weight, wgrad_fn)
        else:
            wgrad_fn(self.main_grad(weight))

    def postpone_wgrad(self, weight: Tensor, wgrad_fn: WgradFn) -> None:
        self._leftover.append((weight, wgrad_fn))

    def run_postponed(self) -> None:
        self.finish_previous_unit()
        while self._leftover and not self.delays_wgrad:
            weight, wgrad_fn = self._leftover.pop(0)
            wgrad_fn(self.main_grad(weight))

    @contextmanager
    def backward_of_unit(self, *, delay_wgrad: bool) -> Iterator[DelayedWgrads]:
        """Yield a list, which afterwards has the wgrads that the caller must run. With `delay_wgrad` that is all."""
        self.delays_wgrad = delay_wgrad
        try:
            yield self._leftover
        finally:
            self.delays_wgrad = False
            self._leftover = []

    def postpone_unit(self, finish: Callable[[], None]) -> None:
        """Keep the end of a unit's backward pass, to run beside the first collective of the next."""
        self._finish_previous_unit = finish

    @host_call
    def finish_previous_unit(self) -> None:
        finish = self._finish_previous_unit
        self._finish_previous_unit = None
        if finish is not None:
            finish()

    def accumulate_grads(self, parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        """Add the gradients that autograd returned, such as those of biases and norms."""
        main_grads = []
        addends = []
        for parameter, grad in zip(parameters, grads, strict=True):
            if grad is None:
                continue
            main_grad = self.main_grad(parameter)
            unpadded = self._location[parameter][1].unpadded_index  # padding stays zero
            main_grads.append(main_grad if unpadded is None else main_grad[unpadded])
            if main_grad.is_cuda:  # the foreach kernel takes one dtype
                grad = grad.to(main_grad.dtype)
            addends.append(grad if unpadded is None else grad[unpadded])
        if addends:
            torch._foreach_add_(main_grads, addends)

    def unit_done(self, unit: Unit, *, last_microbatch: bool) -> None:
        """Start the reductions that are due once a unit has accumulated the gradients of one microbatch."""
        buckets = self._buckets_of[unit]
        if last_microbatch:
            self._unfinished_writers.subtract(buckets)
        due = []
        for bucket in buckets:
            done_for_step = not self._unfinished_writers[bucket]
            if bucket.grads.reduce_each_microbatch:  # ZeRO-2 and ZeRO-3
                if done_for_step or self._first_unit[bucket] is unit:
                    due.append(bucket)
            elif done_for_step and self._overlap:  # without overlap, this is left to `finalize_grads`
                due.append(bucket)

        per_microbatch = [bucket for bucket in due if bucket.grads.reduce_each_microbatch]
        if per_microbatch:
            for bucket in self._in_flight:  # so at most two units' full gradients exist at once
                bucket.grads.wait_reduction()
            self._in_flight = per_microbatch
        for bucket in due:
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
        """Sum the gradient of a tied embedding over the pipeline stages that hold it, which shard it alike.

        If one rank has both ends (PP = 1, or ZB-V), they accumulate into the same `main_grad`, and nothing is sent.
        """
        tied = [bucket for bucket in self._buckets if bucket.tied_group.size > 1]
        for bucket in sorted(tied, key=lambda bucket: bucket.name):  # one order on both stages
            bucket.tied_group.all_reduce(bucket.grads.shard).wait()

    @host_call
    def main_grad(self, parameter: Tensor) -> Tensor:
        if parameter in self._resident_main_grads:
            return self._resident_main_grads[parameter]
        bucket, entry = self._location[parameter]
        main_grad = entry.view(bucket.grads.main_grad())
        if not bucket.grads.reduce_each_microbatch:
            self._resident_main_grads[parameter] = main_grad
        return main_grad
