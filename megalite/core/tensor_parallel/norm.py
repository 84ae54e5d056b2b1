"""LayerNorm and RMSNorm, also of features that 2D tensor parallelism shards."""

from typing import Any

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.kernels import pointwise
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.replay import call_with_autograd
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.units import accumulation_dtype


def _feature_mean(x: Tensor, group: Group) -> Tensor:
    return group.all_reduce(x.sum(-1, keepdim=True)).wait() / (x.shape[-1] * group.size)


class _ShardedNorm(torch.autograd.Function):
    """Normalizes features that are sharded over a group. Like a fused kernel, it saves its input and the statistics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, group: Group) -> Tensor:
        wide = x.to(accumulation_dtype(x.dtype))
        mean = wide.new_zeros(()) if bias is None else _feature_mean(wide, group)
        centered = wide - mean  # first, because E[x^2] - mean^2 cancels
        inverse_std = (_feature_mean(centered.square(), group) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.group = group
        ctx.is_layer_norm = bias is not None
        return pointwise.add_bias(centered * inverse_std * weight, bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std = ctx.saved_tensors
        normalized = (x.to(mean.dtype) - mean) * inverse_std
        grad = grad.to(mean.dtype)
        scaled = grad * weight
        along_normalized, along_ones = _feature_mean(torch.stack([scaled * normalized, scaled]), ctx.group)
        x_grad = scaled - normalized * along_normalized
        weight_grad = (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)
        bias_grad = None
        if ctx.is_layer_norm:
            x_grad = x_grad - along_ones
            bias_grad = grad.sum_to_size(weight.shape).to(weight.dtype)
        return (x_grad * inverse_std).to(x.dtype), weight_grad, bias_grad, None, None


class Norm(ShardedModule):
    """LayerNorm, or with `rms` RMSNorm, of the residual stream. With `per_head`, of features that no layout shards."""

    def __init__(
        self,
        features: int,
        mpu: MPU,
        *,
        rms: bool = False,
        epsilon: float = 1e-5,
        per_head: bool = False,
        zero_centered: bool = False,
        narrows: bool = False,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__(mpu)
        self.epsilon = epsilon
        self._zero_centered = zero_centered
        self.per_head = per_head
        self.narrows = narrows  # as in `NormWeights`
        self._kernels = kernels
        self._normalize = kernels.compile(pointwise.normalize) if kernels else pointwise.normalize
        activations = ActivationSharding(mpu)
        sharding = {} if per_head else activations.param_sharding(0)
        self._communicates = bool(sharding)
        self.fusable = not sharding and not (kernels and kernels.apex_norms)  # whether `weights` can replace `forward`
        if sharding:
            activations.check_features("Norm", features)
        weight_spec = ParamSpec(shape=(features,), kind="vector", sharding=sharding, mean=0.0 if zero_centered else 1.0)
        bias_spec = ParamSpec(shape=(features,), kind="vector", sharding=sharding)
        self.weight = self.declare("weight", weight_spec)
        self.bias = None if rms else self.declare("bias", bias_spec)

    def weights(self) -> pointwise.NormWeights:
        """Return what a compiled function needs to fuse this norm."""
        return pointwise.NormWeights(self.weight, self.bias, self.epsilon, self._zero_centered, self.narrows)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights()
        if self._communicates:
            normalized = _ShardedNorm.apply(x, weights.scale, self.bias, self.epsilon, self.mpu.tp)
            return normalized.to(self.weight.dtype) if self.narrows else normalized
        if self._kernels is None or self._kernels.apex_norms is None or self.narrows:
            return self._normalize(x, weights)
        self._kernels.ran.add("apex norms")
        apex = self._kernels.apex_norms
        # Its kernels are not torch operators, so a capture would not see them.
        if self.bias is None:
            return call_with_autograd(apex.fused_rms_norm_affine, (x, weights.scale), x.shape[-1:], self.epsilon)
        inputs = (x, weights.scale, self.bias)
        return call_with_autograd(apex.fused_layer_norm_affine, inputs, x.shape[-1:], self.epsilon)
