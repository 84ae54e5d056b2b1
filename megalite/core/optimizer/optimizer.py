"""The optimizer: norms of the whole model, clipping and the update of the master weights."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megalite.config.training import OptimizerConfig
from megalite.core.kernels.backends import Kernels
from megalite.core.optimizer import update_rules as updates
from megalite.core.optimizer.lr_scheduler import Rates
from megalite.core.units import accumulation_dtype
from megalite.core.zero.buckets import ALIGNMENT, Bucket
from megalite.core.zero.store import ParameterStore

MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum",)}


class Optimizer:
    """Each element has one owner, so a sum over owned elements and all ranks covers the model exactly once."""

    def __init__(self, store: ParameterStore, config: OptimizerConfig, kernels: Kernels) -> None:
        self.store, self.config, self._kernels = store, config, kernels
        self.moments = MOMENTS[config.optimizer]
        for bucket in store.buckets:
            bucket.state.update({name: torch.zeros_like(bucket.state["weight"]) for name in self.moments})

    def owned_gradient_squares(self) -> Tensor:
        return self._sum(_squares(bucket.owned_part(bucket.grads.shard)) for bucket in self.store.buckets)

    def owned_weight_squares(self) -> Tensor:
        return self._sum(_squares(values) for values in self._owned("weight"))

    def owned_gradient_zeros(self) -> Tensor:
        return self._sum((values == 0).sum() for values in self._owned("gradient"))

    def step(self, number: int, rates: Rates, grad_norm: float, loss_scale: float) -> None:
        """Make update `number`, counted from 1. The gradients are still scaled; their norm is not."""
        config, buckets = self.config, self.store.buckets
        unscale = (min(1.0, config.clip_grad / (grad_norm + 1e-6)) if config.clip_grad else 1.0) / loss_scale

        def settings_of(bucket: Bucket) -> updates.Settings:
            lr = rates.decoupled_lr if bucket.decoupled else rates.lr
            return updates.Settings(config, number, lr, rates.weight_decay * bucket.decay, unscale)

        self.store.synchronize()
        # While the host updates one bucket, later gradients come down, earlier weights go up and the device updates.
        downloads = {bucket: bucket.grads.start_download() for bucket in buckets if bucket.placement.host_optimizer}
        calls: dict[object, list[Bucket]] = {}
        for bucket in buckets:
            if bucket not in downloads:  # 16-bit gradients are widened for the call, so they go a bucket at a time
                calls.setdefault(bucket if bucket.grads.shard.itemsize == 2 else settings_of(bucket), []).append(bucket)
        for together in calls.values():
            self._update(together, settings_of(together[0]))
        for bucket, download in downloads.items():
            download.finish()
            self._update([bucket], settings_of(bucket))
        self.store.gatherer.refresh()

    def _update(self, buckets: Sequence[Bucket], settings: updates.Settings) -> None:
        weights, *moments = ([bucket.state[name] for bucket in buckets] for name in ("weight", *self.moments))
        grads = [bucket.grads.shard if bucket.grads.on_host is None else bucket.grads.on_host for bucket in buckets]
        grads = [grad.to(weights[0].dtype) for grad in grads]
        if self.config.optimizer == "adam":
            updates.adamw(updates.AdamState(weights, grads, *moments), settings, self._kernels)
        else:
            updates.sgd(weights, grads, moments[0], settings)
        for bucket in buckets:
            bucket.weights.publish()

    def _owned(self, state: str) -> Iterable[Tensor]:
        return (piece.values for piece in self.store.local_shards(state, owned_only=True) if not piece.spec.adjusted)

    def _sum(self, terms: Iterable[Tensor]) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self._kernels.device)
        return torch.stack([zero, *(term.to(zero) for term in terms)]).sum()


def _squares(x: Tensor) -> Tensor:
    # Short rows first and the rest in fp64: a single fp32 sum of millions of terms loses digits on a CPU.
    rows = x if x.dim() > 1 or x.numel() % ALIGNMENT else x.view(len(x) // ALIGNMENT, ALIGNMENT)
    return torch.linalg.vector_norm(rows, dim=-1, dtype=accumulation_dtype(x.dtype)).double().square().sum()


# The loss scale, by Megatron's rule.
