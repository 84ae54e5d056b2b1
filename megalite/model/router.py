"""An MoE's top-k router, with its load-balancing losses. What follows its GEMM is a few compiled functions."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.config.layer_spec import MoESpec
from megalite.core.expert_parallel import Choice
from megalite.core.kernels.gemm import Gemm
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.units import GradientSink, weight_gradient
from megalite.model.setup import ModelSetup

_TINY = 1e-20  # keeps a sum of sigmoids from being zero


class _WideLinear(torch.autograd.Function):
    """x @ weight.T in at least fp32. Backward is that of any other linear layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gemm: Gemm, sink: GradientSink | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.args = weight, gemm, sink
        return gemm.forward_wide(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, gemm, sink = ctx.args
        grad = grad.to(x.dtype)
        weight_grad = weight_gradient(weight, lambda main_grad: gemm.accumulate_wgrad(main_grad, grad, x), sink)
        return gemm.dgrad(grad, weight), weight_grad, None, None


class Gate(ShardedModule):
    """A replicated linear layer from whole tokens to a few logits."""

    def __init__(self, outputs: int, setup: ModelSetup, *, bias: bool) -> None:
        super().__init__(setup.mpu)
        config = setup.model_config
        self.gemm = setup.kernels.gemm
        spec = ParamSpec(shape=(outputs, config.hidden_size), kind="matrix", std=setup.hidden_std)
        self.weight = self.declare("weight", spec)
        self.bias = self.declare("bias", ParamSpec(shape=(outputs,), kind="vector")) if bias else None

    def forward(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        logits = _WideLinear.apply(x, self.weight, self.gemm, sink)
        return logits if self.bias is None else logits + self.bias


class _Rule(NamedTuple):
    """The routing flags, as constants of the compiled functions."""

    top_k: int
    sigmoid: bool
    normalize_sigmoid: bool
    pre_softmax: bool
    groups: int | None
    groups_per_token: int | None
    group_score_top_k: int | None
    scale: float
    loss_weights: tuple[tuple[str, float], ...]


class _Samples(NamedTuple):
    """Where this rank's tokens are in the microbatch."""

    total: int
    first_token: int
    length: int  # of a sample on one CP rank
    whole_length: int


class Routing(NamedTuple):
    choice: Choice
    probs: Tensor  # [tokens, experts]: the routing weights, which are zero for the other experts
    stats: Tensor | None = None  # in training: each auxiliary loss, and then the tokens of each expert
    loss: Tensor | None = None  # the weighted sum of the auxiliary losses


class Router(Gate):
    """Megatron's TopKRouter, with DeepSeek-V3's sigmoid scores, group-limited routing and expert bias as options."""

    def __init__(self, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__(spec.num_experts, setup, bias=spec.expert.bias)
        config = setup.model_config
        self.loss_weights = config.router_losses
        self._config = config
        self._rule = _Rule(
            top_k=spec.top_k,
            sigmoid=config.moe_router_score_function == "sigmoid",
            normalize_sigmoid=config.normalizes_sigmoid_scores,
            pre_softmax=config.moe_router_pre_softmax,
            groups=config.moe_router_num_groups,
            groups_per_token=config.moe_router_group_topk,
            group_score_top_k=config.group_score_topk,
            scale=config.moe_router_topk_scaling_factor or 1,
            loss_weights=tuple(self.loss_weights.items()),
        )
        self.expert_bias = None
        if config.moe_router_enable_expert_bias:
            self.expert_bias = self.declare("expert_bias", ParamSpec(shape=(spec.num_experts,), kind="statistic"))
        self._choose = setup.kernels.compile(_choose)
        self._count_by_sample = setup.kernels.compile(_count_by_sample)
        self._weights = setup.kernels.compile(_routing_weights)
        self._weights_and_losses = setup.kernels.compile(_weights_and_losses, small=True)

    def route(self, logits: Tensor, batch_size: int, *, training: bool) -> Routing:
        """`batch_size` counts the samples of this rank's row of the 2D grid."""
        mpu = self.mpu
        rule = self._rule
        expert_bias = None if self.expert_bias is None else self.expert_bias.detach()
        routing_map, expert_ids, running_counts = self._choose(logits.detach(), expert_bias, rule)
        choice = Choice(expert_ids, running_counts)
        if not training:
            return Routing(choice, self._weights(logits, routing_map, rule))

        length = len(logits) * mpu.tp.size // batch_size
        first_token = mpu.row.index * batch_size * length + mpu.tp.index * len(logits)
        samples = _Samples(mpu.row.size * batch_size, first_token, length, length * mpu.cp.size)
        counts = None
        if self._config.has_balancing_loss:
            if expert_bias is not None or rule.groups_per_token:  # the loss knows neither
                *_, running_counts = self._choose(logits.detach(), None, rule._replace(groups_per_token=None))
            counts = mpu.group("cp", "row", "tp").all_reduce(self._count_by_sample(running_counts, samples)).wait()
        return Routing(choice, *self._weights_and_losses(logits, routing_map, counts, rule, samples))

    def update_expert_bias(self, tokens_per_expert: Tensor) -> None:
        if self.expert_bias is not None:
            below_mean = tokens_per_expert.sum() - tokens_per_expert * len(tokens_per_expert)
            self.expert_bias.data += below_mean.sign() * self._config.moe_router_bias_update_rate


def _scores(logits: Tensor, rule: _Rule) -> Tensor:
    if rule.sigmoid:
        return logits.sigmoid()
    return logits.softmax(-1) if rule.pre_softmax else logits


def _top_experts(logits: Tensor, expert_bias: Tensor | None, rule: _Rule) -> Tensor:
    scores = _scores(logits, rule)
    if expert_bias is not None:
        scores = scores + expert_bias
    if rule.groups and rule.groups_per_token and rule.group_score_top_k:
        groups = scores.unflatten(-1, (rule.groups, -1))
        group_scores = groups.topk(rule.group_score_top_k, sorted=False).values.sum(-1)
        best_groups = group_scores.topk(rule.groups_per_token, sorted=False).indices
        group_mask = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0)
        scores = (groups + group_mask[..., None]).flatten(1)
    return scores.topk(rule.top_k, sorted=False).indices


def _choose(logits: Tensor, expert_bias: Tensor | None, rule: _Rule) -> tuple[Tensor, Tensor, Tensor]:
    """Return the routing map, [tokens, experts] of booleans, and the fields of `Choice`."""
    expert_ids = _top_experts(logits, expert_bias, rule)
    experts = torch.arange(logits.shape[1], device=logits.device)[:, None]
    by_expert = functools.reduce(torch.logical_or, (column == experts for column in expert_ids.T))
    return by_expert.T, expert_ids, by_expert.cumsum(1, dtype=torch.int32)


def _count_by_sample(running_counts: Tensor, samples: _Samples) -> Tensor:
    """Return how many of this rank's tokens of each sample go to each expert, [samples, experts]."""
    bounds = torch.arange(samples.total + 1, device=running_counts.device) * samples.length - samples.first_token
    earlier = F.pad(running_counts, (1, 0)).T[bounds.clamp(0, running_counts.shape[1])]
    return earlier.diff(dim=0).contiguous()


def _routing_weights(logits: Tensor, routing_map: Tensor, rule: _Rule) -> Tensor:
    if not rule.sigmoid and not rule.pre_softmax:
        return torch.where(routing_map, logits, -torch.inf).softmax(-1) * rule.scale
    probs = torch.where(routing_map, _scores(logits, rule), 0)
    if rule.normalize_sigmoid:
        probs = probs / (probs.sum(-1, keepdim=True) + _TINY)
    return probs * rule.scale


def _weights_and_losses(
    logits: Tensor, routing_map: Tensor, counts: Tensor | None, rule: _Rule, samples: _Samples
) -> tuple[Tensor, ...]:
    """Return the fields of `Routing` from `probs` on."""
    losses = {}
    if counts is not None:
        losses = _load_balancing_losses(logits, counts, rule, samples)
    if "z_loss" in dict(rule.loss_weights):
        losses["z_loss"] = logits.logsumexp(-1).square().mean()
    logged = [losses[name].detach().double()[None] for name, _ in rule.loss_weights]
    stats = torch.cat([*logged, routing_map.sum(0).double()])
    probs = _routing_weights(logits, routing_map, rule)
    if not rule.loss_weights:
        return probs, stats
    return probs, stats, torch.stack([losses[name] * weight for name, weight in rule.loss_weights]).sum()


def _load_balancing_losses(logits: Tensor, counts: Tensor, rule: _Rule, samples: _Samples) -> dict[str, Tensor]:
    """Switch Transformer's loss: experts x sum(fraction of tokens x mean probability), by microbatch and by sequence.

    Given the fractions, which have no gradient, that is a mean over tokens. So only counts cross between ranks.
    """
    if rule.sigmoid:
        scores = logits.sigmoid()
        probs = scores / (scores.sum(-1, keepdim=True) + _TINY)
    else:
        probs = logits.softmax(-1)
    experts = logits.shape[1]
    fractions = counts.to(logits.dtype) / (rule.top_k * samples.whole_length)
    sample = (samples.first_token + torch.arange(len(logits), device=logits.device)) // samples.length
    return {
        "load_balancing_loss": experts * (probs * fractions.mean(0)).sum(-1).mean(),
        "seq_load_balancing_loss": experts * (probs * fractions[sample]).sum(-1).mean(),
    }
