"""The optimizer step over a rank's buckets, and its share of the global norms."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.optimizer.bf16_state import chunk_size
from megalite.core.optimizer.lr_scheduler import Rates
from megalite.core.optimizer.matrix_exchange import MatrixExchange
from megalite.core.optimizer.narrow_update import NarrowUpdate
from megalite.core.optimizer.update_rules import MatrixRule, StepSettings, UpdateTensors
from megalite.core.units import accumulation_dtype
from megalite.core.zero.buckets import Bucket, sum_of_squares
from megalite.core.zero.store import ParameterStore


def clip_coefficient(grad_norm: float, max_norm: float) -> float:
    """Return the factor of gradient clipping by the global norm. A `max_norm` of 0 turns clipping off."""
    return min(1.0, max_norm / (grad_norm + 1e-6)) if max_norm else 1.0


class Optimizer:
    """Each element has one owner, so the `local_*` sums of all ranks cover the model exactly once."""

    def __init__(self, store: ParameterStore, kernels: Kernels, mpu: MPU) -> None:
        self.store = store
        self._kernels = kernels
        self._narrow_update = NarrowUpdate(kernels)
        self._matrix_buckets: dict[MatrixRule, list[Bucket]] = defaultdict(list)
        for bucket in store.trained_buckets:
            if isinstance(bucket.param_group.rule, MatrixRule):
                self._matrix_buckets[bucket.param_group.rule].append(bucket)
        self._exchanges = {rule: MatrixExchange(rule, buckets, mpu) for rule, buckets in self._matrix_buckets.items()}

    @property
    def is_compiled(self) -> bool:
        """Whether a compiled kernel updates any of this rank's buckets."""
        return any(map(self._narrow_update.compiled_rule, self.store.trained_buckets))

    def local_grad_squares(self) -> Tensor:
        grads = [bucket.owned_part(bucket.grads.shard) for bucket in self.store.trained_buckets]
        if self._kernels.device.type == "cpu" or not grads:
            return self._sum(map(sum_of_squares, grads))
        # A GPU sums in a tree, which keeps its digits. So a bucket takes one launch.
        norms = [torch.linalg.vector_norm(grad, dtype=accumulation_dtype(grad.dtype)) for grad in grads]
        return torch.stack(norms).double().square().sum()

    def local_weight_squares(self) -> Tensor:
        return self._sum(sum_of_squares(values) for values in self._owned("weight"))

    def local_grad_zeros(self) -> Tensor:
        return self._sum((values == 0).sum() for values in self._owned("gradient"))

    def step(self, number: int, rates: Rates, grad_scale: float) -> None:
        """Make update `number`, counted from 1, with the gradients times `grad_scale`."""
        self.store.synchronize()
        settings_of = {bucket: _settings(bucket, number, rates, grad_scale) for bucket in self.store.trained_buckets}
        for rule, buckets in self._matrix_buckets.items():
            self._transform_grads(rule, buckets, settings_of)
            settings_of |= {bucket: settings_of[bucket]._replace(grad_scale=1.0) for bucket in buckets}

        # While the host updates one bucket, later gradients come down, earlier weights go up and the device updates.
        downloads = {}
        device_batches: dict[object, list[Bucket]] = defaultdict(list)
        for bucket in self.store.trained_buckets:
            if bucket.policy.offload_optimizer:
                downloads[bucket] = bucket.grads.start_download()
        # The largest comes first, because a compiled kernel is tuned for the size of its first call.
        for bucket in sorted(self.store.trained_buckets, key=lambda bucket: -len(bucket.shard_range)):
            if not bucket.policy.offload_optimizer:
                dtypes = tuple(flat.dtype for flat in (bucket.grads.shard, *bucket.state.values()))
                device_batches[bucket.param_group.rule, settings_of[bucket], dtypes].append(bucket)

        for buckets in device_batches.values():
            self._update(buckets, settings_of[buckets[0]])
        for bucket, download in downloads.items():
            download.synchronize()
            self._update([bucket], settings_of[bucket])
        self.store.param_gatherer.after_update()

    def _transform_grads(
        self, rule: MatrixRule, buckets: Sequence[Bucket], settings_of: Mapping[Bucket, StepSettings]
    ) -> None:
        """Replace the gradients by what `rule.update` takes. Even with offload, the device transforms them."""
        downloads = {bucket: bucket.grads.start_download() for bucket in buckets if bucket.policy.offload_optimizer}
        for bucket in buckets:
            if bucket not in downloads:
                _prepare(rule, bucket, settings_of[bucket])
        uploads = []
        for bucket, download in downloads.items():
            download.synchronize()
            _prepare(rule, bucket, settings_of[bucket])
            uploads.append(bucket.grads.start_upload())
        for upload in uploads:
            upload.wait()
        self._exchanges[rule]()

    def _update(self, buckets: Sequence[Bucket], settings: StepSettings) -> None:
        rule = buckets[0].param_group.rule
        if buckets[0].has_16_bit_state or buckets[0].grads.shard.itemsize == 2:
            self._narrow_update(buckets, settings)
        else:
            weights = [bucket.params.main for bucket in buckets]
            grads = [bucket.grads.for_update for bucket in buckets]
            states = {name: [bucket.state[name] for bucket in buckets] for name in rule.states}
            rule.update_many(UpdateTensors(weights, grads, states), settings, self._kernels)
        for bucket in buckets:
            bucket.params.copy_main_to_model()

    def _owned(self, state: str) -> Iterable[Tensor]:
        shards = self.store.local_shards(state, owned_only=True)
        return (shard.values for shard in shards if shard.spec.kind != "statistic")

    def _sum(self, terms: Iterable[Tensor]) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self._kernels.device)
        return torch.stack([zero, *(term.to(zero) for term in terms)]).sum()


def _settings(bucket: Bucket, number: int, rates: Rates, grad_scale: float) -> StepSettings:
    lr = rates.decoupled_lr if bucket.param_group.decoupled_lr else rates.lr
    weight_decay = rates.weight_decay if bucket.param_group.weight_decay else 0.0
    return StepSettings(number, lr * bucket.param_group.lr_scale, weight_decay, grad_scale)


def _prepare(rule: MatrixRule, bucket: Bucket, settings: StepSettings) -> None:
    """Call `rule.prepare`. A bf16 gradient is widened a chunk at a time."""
    grads = bucket.grads.for_update
    is_narrow = grads.itemsize == 2
    size = chunk_size(grads.device) if is_narrow else len(grads)
    for begin in range(0, len(grads), size):
        chunk = slice(begin, begin + size)
        grad = grads[chunk].float() if is_narrow else grads[chunk]
        if settings.grad_scale != 1:
            grad.mul_(settings.grad_scale)
        state = {name: bucket.state[name][chunk] for name in rule.states}
        rule.prepare(grad, state, settings._replace(grad_scale=1.0))
        if is_narrow:
            grads[chunk] = grad
