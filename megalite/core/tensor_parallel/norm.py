"""LayerNorm and RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.kernels import pointwise
from megalite.core.kernels.backends import Kernels
from megalite.core.mpu import MPU
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel.activations import StreamCut
from megalite.core.units import accumulation_dtype


def _feature_mean(x: Tensor, group: Group) -> Tensor:
    return group.all_reduce(x.sum(-1, keepdim=True)).wait() / (x.shape[-1] * group.size)


class _NormalizeAcrossRanks(torch.autograd.Function):
    """A norm of features that the group shares. Like the fused kernels, it saves only its input and the statistics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor | None, epsilon: float, group: Group) -> Tensor:
        wide = x.to(accumulation_dtype(x.dtype))
        mean = wide.new_zeros(()) if bias is None else _feature_mean(wide, group)
        centred = wide - mean  # first, because E[x^2] - mean^2 cancels
        inverse_std = (_feature_mean(centred.square(), group) + epsilon).rsqrt()
        ctx.save_for_backward(x, gain, mean, inverse_std)
        ctx.group, ctx.centres = group, bias is not None
        return pointwise.add_bias(centred * inverse_std * gain, bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, mean, inverse_std = ctx.saved_tensors
        normal, grad = (x.to(mean.dtype) - mean) * inverse_std, grad.to(mean.dtype)
        scaled = grad * gain
        along_normal, along_ones = _feature_mean(torch.stack([scaled * normal, scaled]), ctx.group)
        x_grad = (scaled - normal * along_normal - along_ones * ctx.centres) * inverse_std
        gain_grad, bias_grad = (each.sum_to_size(gain.shape).to(gain.dtype) for each in (grad * normal, grad))
        return x_grad.to(x.dtype), gain_grad, bias_grad if ctx.centres else None, None, None


class Norm(ShardedModule):
    """LayerNorm, or with `rms` RMSNorm, of the residual stream. With `per_head`, of features that no layout cuts."""

    def __init__(
        self,
        features: int,
        mpu: MPU,
        *,
        rms: bool = False,
        epsilon: float = 1e-5,
        per_head: bool = False,
        zero_centered: bool = False,
        kernels: Kernels | None = None,
    ) -> None:
        super().__init__(mpu)
        stream, self.epsilon, self._zero_centered = StreamCut(mpu), epsilon, zero_centered
        splits = {} if per_head else stream.feature_splits(0)
        self.communicates = bool(splits)
        if splits:
            stream.check_features("Norm", features)
        self.weight = self.declare(
            "weight", ParamSpec(kind="vector", shape=(features,), sharding=splits, mean=1.0 - zero_centered)
        )
        self.bias = None if rms else self.declare("bias", ParamSpec(kind="vector", shape=(features,), sharding=splits))
        self._normalize = kernels.region(pointwise.normalize) if kernels else pointwise.normalize
        self._kernels = kernels

    def weights(self) -> pointwise.NormWeights:
        """For a region that fuses this norm with its neighbours, which it can unless the norm `communicates`."""
        return pointwise.NormWeights(self.weight, self.bias, self.epsilon, self._zero_centered)

    def forward(self, x: Tensor) -> Tensor:
        if self.communicates:
            return _NormalizeAcrossRanks.apply(x, self.weights().whole_gain, self.bias, self.epsilon, self.mpu.tp)
        if self._kernels is None or self._kernels.apex_norms is None:
            return self._normalize(x, self.weights())
        self._kernels.ran.add("apex norms")
        apex = self._kernels.apex_norms
        if self.bias is None:
            return apex.fused_rms_norm_affine(x, self.weights().whole_gain, x.shape[-1:], self.epsilon)
        return apex.fused_layer_norm_affine(x, self.weights().whole_gain, self.bias, x.shape[-1:], self.epsilon)
