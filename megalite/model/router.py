"""Chooses each token's experts, and measures how evenly. It works in at least fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megalite.core.expert_parallel import count_values
from megalite.core.kernels.gemm import Gemm
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.units import GradientSink, WithStats, accumulation_dtype, weight_gradient
from megalite.model.builder import Parts

_TINY = 1e-20  # keeps a sum of sigmoids from being zero


class _WideProduct(torch.autograd.Function):
    """x @ weight.T in at least fp32, which saves neither widened copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gemm: Gemm, sink: GradientSink | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.rest, wide = (weight, gemm, sink), accumulation_dtype(x.dtype)
        return gemm.forward(x.to(wide), weight.to(wide))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, gemm, sink) = ctx.saved_tensors, ctx.rest
        weight_grad = weight_gradient(weight, lambda total: total.add_(gemm.wgrad(grad, x.to(grad.dtype))), sink)
        return gemm.dgrad(grad, weight.to(grad.dtype)).to(x.dtype), weight_grad, None, None


class Gate(ShardedModule):
    """A few logits from whole tokens. Every rank has all of its weights."""

    def __init__(self, outputs: int, parts: Parts, *, bias: bool) -> None:
        super().__init__(parts.mpu)
        self.gemm = parts.kernels.gemm
        spec = ParamSpec(shape=(outputs, parts.config.hidden_size), std=parts.config.init_method_std, kind="matrix")
        self.weight = self.declare("weight", spec)
        self.bias = self.declare("bias", ParamSpec(kind="vector", shape=(outputs,))) if bias else None

    def forward(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        logits = _WideProduct.apply(x, self.weight, self.gemm, sink)
        return logits if self.bias is None else logits + self.bias


class Router(Gate):
    """Its tally is each loss without its coefficient, and then the tokens of each expert."""

    def __init__(self, parts: Parts) -> None:
        config = self._config = parts.config
        assert config.num_experts
        super().__init__(config.num_experts, parts, bias=not config.disable_bias_linear)
        self.experts, self._losses = config.num_experts, config.router_losses
        self.stats_size, self._length = len(self._losses) + self.experts, parts.seq_length
        spec = ParamSpec(shape=(self.experts,), kind="statistic")
        self.expert_bias = self.declare("expert_bias", spec) if config.moe_router_enable_expert_bias else None

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        config = self._config
        by_sigmoid = config.moe_router_score_function == "sigmoid"
        scores = logits.sigmoid() if by_sigmoid else logits.softmax(-1) if config.moe_router_pre_softmax else logits
        merit = scores.detach() if self.expert_bias is None else scores.detach() + self.expert_bias.detach()
        if config.moe_router_group_topk and config.moe_router_num_groups:
            groups = merit.unflatten(-1, (config.moe_router_num_groups, -1))
            group_merit = groups.topk(config.moe_router_topk // config.moe_router_group_topk).values.sum(-1)
            best = group_merit.topk(config.moe_router_group_topk).indices
            merit = (groups + torch.full_like(group_merit, -torch.inf).scatter_(1, best, 0)[..., None]).flatten(1)
        chosen = merit.topk(config.moe_router_topk).indices
        weights = scores.gather(1, chosen)
        if by_sigmoid and config.moe_router_topk > 1:
            weights = weights / (weights.sum(-1, keepdim=True) + _TINY)
        elif not by_sigmoid and not config.moe_router_pre_softmax:
            weights = weights.softmax(-1)
        return chosen, weights * (config.moe_router_topk_scaling_factor or 1)

    def measure(self, logits: Tensor, chosen: Tensor, samples: int) -> WithStats:
        """`samples` is the number that this rank's row of the grid has."""
        terms = {}
        if self._losses.keys() - {"z_loss"}:
            terms = self._imbalances(logits, samples)
        if "z_loss" in self._losses:
            terms["z_loss"] = logits.logsumexp(-1).square().mean()
        values = [terms[name] for name in self._losses]
        tally = torch.cat([*(x.detach().double()[None] for x in values), count_values(chosen, self.experts).double()])
        loss = torch.stack([terms[name] * weight for name, weight in self._losses.items()]).sum() if terms else None
        return WithStats(loss, tally)

    def stats_to_metrics(self, tally: Sequence[float], terms: int) -> dict[str, float]:
        losses, counts = tally[: -self.experts], tally[-self.experts :]
        load = {"expert load": max(counts) * len(counts) / sum(counts), "idle experts": counts.count(0)}
        return {name: total / terms for name, total in zip(self._losses, losses, strict=True)} | load

    def update_from_stats(self, tally: Tensor) -> None:
        if self.expert_bias is not None:
            counts = tally[-self.experts :]
            shortfall = counts.sum() - counts * self.experts
            self.expert_bias.data += shortfall.sign() * self._config.moe_router_bias_update_rate

    def _imbalances(self, logits: Tensor, samples: int) -> dict[str, Tensor]:
        """Experts x the sum over them of (share of the choices x mean probability), in a microbatch or a sequence.

        Given the shares, which have no gradient, that is a mean over tokens. So only counts cross between ranks.
        """
        mpu, k = self.mpu, self._config.moe_router_topk
        if self._config.moe_router_score_function == "sigmoid":
            probabilities = logits.sigmoid() / (logits.sigmoid().sum(-1, keepdim=True) + _TINY)
        else:
            probabilities = logits.softmax(-1)
        places = torch.arange(mpu.tp.index * len(logits), (mpu.tp.index + 1) * len(logits), device=logits.device)
        sample = places // (self._length // mpu.cp.size) + mpu.row.index * samples
        bins = sample[:, None] * self.experts + probabilities.detach().topk(k).indices
        counts = count_values(bins, mpu.row.size * samples * self.experts).view(-1, self.experts)
        shares = mpu.group("cp", "row", "tp").all_reduce(counts).wait().to(logits.dtype) / (k * self._length)
        by_loss = {"load_balancing_loss": lambda: shares.mean(0), "seq_load_balancing_loss": lambda: shares[sample]}
        return {
            name: self.experts * (probabilities * own_shares()).sum(-1).mean()
            for name, own_shares in by_loss.items()
            if name in self._losses
        }
