"""In-place optimizer updates of flat tensors. The gradients may be overwritten."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.config.training import OptimizerConfig
from megalite.core.kernels.backends import Kernels

_APEX_CHUNK = 2048 * 32  # elements for each thread block, as apex's own FusedAdam has it


class Settings(NamedTuple):
    config: OptimizerConfig
    step: int  # counted from 1
    lr: float
    weight_decay: float
    unscale: float  # multiplies the gradients


class AdamState(NamedTuple):
    """Lists of the same length, on one device."""

    weights: list[Tensor]
    grads: list[Tensor]
    first_moments: list[Tensor]
    second_moments: list[Tensor]


def adamw(state: AdamState, settings: Settings, kernels: Kernels) -> None:
    offloaded = state.weights[0].device != kernels.device
    if kernels.config.no_fused_adam:
        _plain_adamw(state, settings)
    elif kernels.apex_adam and not offloaded:
        kernels.ran.add("apex Adam")
        _apex_adamw(state, settings, kernels.apex_adam)
    else:
        kernels.ran.add("fused Adam")
        _fused_adamw(state, settings)


def _plain_adamw(state: AdamState, settings: Settings) -> None:
    config, step, lr, weight_decay, unscale = settings
    beta1, beta2 = config.adam_beta1, config.adam_beta2
    for weight, grad, first, second in zip(*state, strict=True):
        grad.mul_(unscale)
        first.lerp_(grad, 1 - beta1)
        second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = (second / (1 - beta2**step)).sqrt_().add_(config.adam_eps)
        weight.mul_(1 - lr * weight_decay)
        weight.addcdiv_(first, denominator, value=-lr / (1 - beta1**step))


def _apex_adamw(state: AdamState, settings: Settings, apex: ModuleType) -> None:
    config, step, lr, weight_decay, unscale = settings
    beta1, beta2, eps = config.adam_beta1, config.adam_beta2, config.adam_eps
    if unscale != 1:
        torch._foreach_mul_(state.grads, unscale)
    overflow = torch.zeros(1, dtype=torch.int32, device=state.weights[0].device)
    tensors = [state.grads, state.weights, state.first_moments, state.second_moments]
    decoupled_decay = bias_correction = 1
    apex.multi_tensor_adam(
        _APEX_CHUNK, overflow, tensors, lr, beta1, beta2, eps, step, decoupled_decay, bias_correction, weight_decay
    )


def _fused_adamw(state: AdamState, settings: Settings) -> None:
    config, step, lr, weight_decay, unscale = settings
    device, grad_scale = state.weights[0].device, None
    # The kernel scales on the way, but by an fp32 number, which is too coarse for fp64.
    if unscale != 1 and state.weights[0].dtype == torch.float32:
        grad_scale = torch.full((), 1 / unscale, dtype=torch.float32, device=device)
    elif unscale != 1:
        torch._foreach_mul_(state.grads, unscale)
    steps = [torch.full((), step, dtype=torch.float32, device=device)] * len(state.weights)
    torch._fused_adamw_(
        state.weights,
        state.grads,
        state.first_moments,
        state.second_moments,
        [],
        steps,
        lr=lr,
        beta1=config.adam_beta1,
        beta2=config.adam_beta2,
        weight_decay=weight_decay,
        eps=config.adam_eps,
        amsgrad=False,
        maximize=False,
        grad_scale=grad_scale,
    )


def sgd(weights: list[Tensor], grads: list[Tensor], momenta: list[Tensor], settings: Settings) -> None:
    """As torch's and Megatron's: the decay joins the gradient, before the momentum."""
    torch._foreach_mul_(momenta, settings.config.sgd_momentum)
    torch._foreach_add_(momenta, grads, alpha=settings.unscale)
    torch._foreach_add_(momenta, weights, alpha=settings.weight_decay)
    torch._foreach_add_(weights, momenta, alpha=-settings.lr)
