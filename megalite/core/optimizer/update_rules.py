"""What an update rule is, and the elementwise ones: AdamW and SGD. param_groups.py says which a parameter gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels

_APEX_CHUNK = 2048 * 32  # elements for each thread block, as apex's own FusedAdam has it


class UpdateTensors(NamedTuple):
    """Flat shards, or chunks of them, on one device and in at least fp32. A rule may overwrite the gradients."""

    weights: list[Tensor]
    grads: list[Tensor]
    states: Mapping[str, list[Tensor]]


class StepSettings(NamedTuple):
    step: int  # counted from 1
    lr: float
    weight_decay: float
    grad_scale: float  # multiplies the gradients: it clips them and undoes the loss scale


class UpdateRule:
    """An elementwise update. Parameters whose rules are equal are updated together, so a rule must be hashable.

    Its `states` start as zeros, and are sharded, offloaded and checkpointed like main weights.
    """

    states: tuple[str, ...] = ()

    def update(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: StepSettings) -> None:
        """Change `weight` and `state` in place. All tensors are flat and of one length, and `grad` is clipped."""
        raise NotImplementedError

    def update_many(self, tensors: UpdateTensors, settings: StepSettings, kernels: Kernels) -> None:
        """What the optimizer calls. A rule with a multi-tensor kernel overrides this in place of `update`."""
        if settings.grad_scale != 1:
            torch._foreach_mul_(tensors.grads, settings.grad_scale)
        for index, (weight, grad) in enumerate(zip(tensors.weights, tensors.grads, strict=True)):
            state = {name: values[index] for name, values in tensors.states.items()}
            self.update(weight, grad, state, settings._replace(grad_scale=1.0))


class MatrixRule(UpdateRule):
    """An update in three phases: `prepare` on shards, `transform` on whole matrices, and `update` on shards."""

    splits_qkv: bool = True  # whether `transform` gets the queries', keys' and values' rows as separate matrices

    def prepare(self, grad: Tensor, state: Mapping[str, Tensor], settings: StepSettings) -> None:
        """Overwrite the clipped gradient with what is to be transformed, such as a momentum."""

    def transform(self, matrices: Tensor) -> Tensor:
        """Map [batch, outputs, inputs] to the same shape, each matrix alone. It may overwrite its input."""
        raise NotImplementedError

    def update(self, weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: StepSettings) -> None:
        """`grad` is the result of `transform`."""
        if settings.weight_decay:
            weight.mul_(1 - settings.lr * settings.weight_decay)
        weight.add_(grad, alpha=-settings.lr)

    def matrix_dtype(self, main_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which matrices are sent and transformed."""
        return main_dtype

    def flops(self, outputs: int, inputs: int) -> int:
        """Return the cost of transforming a matrix, by which the ranks' work is balanced."""
        return 2 * outputs * inputs * min(outputs, inputs)


@runtime_checkable
class CompilableRule(Protocol):
    """An `UpdateRule` that can also be compiled, with the widening and rounding of 16-bit state, into one kernel."""

    def coefficients(self, settings: StepSettings) -> Sequence[float]:
        """Return the numbers that `formula` gets in a tensor, so that it is compiled once for all steps."""

    @staticmethod
    def formula(weight: Tensor, grad: Tensor, states: Sequence[Tensor], coefficients: Tensor) -> Sequence[Tensor]:
        """Return the new weight, and then the new states."""


@dataclass(frozen=True)
class ParamGroup:
    """Parameters of different groups never share a bucket."""

    rule: UpdateRule
    weight_decay: bool
    decoupled_lr: bool  # whether --decoupled-lr applies
    lr_scale: float = 1.0
    frozen: bool = False  # then it has no gradient and no optimizer state, and is never updated
    precision_aware: bool = False  # whether a bf16 weight serves as the high half of its master weight
    bf16_states: tuple[str, ...] = ()  # the rule's states that are kept in bf16 between steps
    dithered_states: tuple[str, ...] = ()  # those of them that are not rounded to the nearest


GRADIENT_ONLY = ParamGroup(UpdateRule(), weight_decay=False, decoupled_lr=False)  # with no optimizer state
FROZEN = ParamGroup(UpdateRule(), weight_decay=False, decoupled_lr=False, frozen=True)


@dataclass(frozen=True)
class SGD(UpdateRule):
    """As in torch and Megatron, the weight decay joins the gradient before the momentum."""

    momentum: float
    states = ("momentum",)

    def update_many(self, tensors: UpdateTensors, settings: StepSettings, kernels: Kernels) -> None:
        momenta = tensors.states["momentum"]
        torch._foreach_mul_(momenta, self.momentum)
        torch._foreach_add_(momenta, tensors.grads, alpha=settings.grad_scale)
        torch._foreach_add_(momenta, tensors.weights, alpha=settings.weight_decay)
        torch._foreach_add_(tensors.weights, momenta, alpha=-settings.lr)


@dataclass(frozen=True)
class AdamW(UpdateRule):
    """Adam with decoupled weight decay (Loshchilov and Hutter, arXiv 1711.05101)."""

    beta1: float
    beta2: float
    eps: float
    states = ("exp_avg", "exp_avg_sq")

    def update_many(self, tensors: UpdateTensors, settings: StepSettings, kernels: Kernels) -> None:
        offloaded = tensors.weights[0].device != kernels.device
        if kernels.config.no_fused_adam:
            self._plain(tensors, settings)
        elif kernels.apex_adam and not offloaded:
            kernels.ran.add("apex Adam")
            self._apex(tensors, settings, kernels.apex_adam)
        else:
            kernels.ran.add("fused Adam")
            self._torch_fused(tensors, settings)

    def coefficients(self, settings: StepSettings) -> Sequence[float]:
        step, lr, weight_decay, grad_scale = settings
        step_size = lr / (1 - self.beta1**step)
        correction = 1 / (1 - self.beta2**step)
        decay = 1 - lr * weight_decay
        return grad_scale, 1 - self.beta1, self.beta2, 1 - self.beta2, correction, self.eps, decay, step_size

    @staticmethod
    def formula(weight: Tensor, grad: Tensor, states: Sequence[Tensor], coefficients: Tensor) -> Sequence[Tensor]:
        grad_scale, one_minus_beta1, beta2, one_minus_beta2, correction, eps, decay, step_size = coefficients
        exp_avg, exp_avg_sq = states
        grad = grad * grad_scale
        exp_avg = exp_avg + one_minus_beta1 * (grad - exp_avg)
        exp_avg_sq = beta2 * exp_avg_sq + one_minus_beta2 * grad * grad
        denominator = (exp_avg_sq * correction).sqrt() + eps
        return weight * decay - step_size * exp_avg / denominator, exp_avg, exp_avg_sq

    def _plain(self, tensors: UpdateTensors, settings: StepSettings) -> None:
        step, lr, weight_decay, grad_scale = settings
        lists = (tensors.weights, tensors.grads, tensors.states["exp_avg"], tensors.states["exp_avg_sq"])
        for weight, grad, exp_avg, exp_avg_sq in zip(*lists, strict=True):
            grad.mul_(grad_scale)
            exp_avg.lerp_(grad, 1 - self.beta1)
            exp_avg_sq.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
            denominator = (exp_avg_sq / (1 - self.beta2**step)).sqrt_().add_(self.eps)
            weight.mul_(1 - lr * weight_decay)
            weight.addcdiv_(exp_avg, denominator, value=-lr / (1 - self.beta1**step))

    def _apex(self, tensors: UpdateTensors, settings: StepSettings, apex: ModuleType) -> None:
        step, lr, weight_decay, grad_scale = settings
        if grad_scale != 1:
            torch._foreach_mul_(tensors.grads, grad_scale)
        overflow = torch.zeros(1, dtype=torch.int32, device=tensors.weights[0].device)
        lists = [tensors.grads, tensors.weights, tensors.states["exp_avg"], tensors.states["exp_avg_sq"]]
        adamw_mode = bias_correction = 1
        hyperparameters = (lr, self.beta1, self.beta2, self.eps, step, adamw_mode, bias_correction, weight_decay)
        apex.multi_tensor_adam(_APEX_CHUNK, overflow, lists, *hyperparameters)

    def _torch_fused(self, tensors: UpdateTensors, settings: StepSettings) -> None:
        device = tensors.weights[0].device
        # The kernel divides the gradients on the way, but by an fp32 number, which is too coarse for fp64.
        divisor = None
        if settings.grad_scale != 1 and tensors.weights[0].dtype == torch.float32:
            divisor = torch.full((), 1 / settings.grad_scale, dtype=torch.float32, device=device)
        elif settings.grad_scale != 1:
            torch._foreach_mul_(tensors.grads, settings.grad_scale)
        step = torch.full((), settings.step, dtype=torch.float32, device=device)
        torch._fused_adamw_(
            tensors.weights,
            tensors.grads,
            tensors.states["exp_avg"],
            tensors.states["exp_avg_sq"],
            [],
            [step] * len(tensors.weights),
            lr=settings.lr,
            beta1=self.beta1,
            beta2=self.beta2,
            weight_decay=settings.weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )
