"""A dropless mixture of experts (MoE): a top-k router with load-balancing losses, routed and shared experts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megalite.config.layer_spec import MoESpec
from megalite.core.expert_parallel import GroupedLinear, TokenDispatcher, count_values
from megalite.core.kernels import pointwise
from megalite.core.kernels.gemm import Gemm
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.units import AuxOutput, Context, GradientSink, StatsModule, accumulation_dtype, weight_gradient
from megalite.model.inputs import local_batch_size
from megalite.model.mlp import MLP
from megalite.model.setup import ModelSetup

_TINY = 1e-20  # keeps a sum of sigmoids from being zero


class MixtureOfExperts(StatsModule):
    """Its statistics are each auxiliary loss without its coefficient, and then the tokens of each expert."""

    cuts_sequences = True

    def __init__(self, name: str, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__()
        self.router = Router(spec, setup)
        self.experts = Experts(spec, setup)
        self.shared = MLP(f"{name}.shared", spec.shared_expert, setup) if spec.shared_expert else None
        self.shared_gate = Gate(1, setup, bias=False) if spec.shared_expert_gate else None
        self.stats_size = len(self.router.loss_weights) + spec.num_experts
        self._num_experts = spec.num_experts
        self._mpu = setup.mpu
        self._activations = ActivationSharding(setup.mpu)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        tokens = self._activations.to_token_shards(x)
        logits = self.router(tokens, context.sink)
        expert_ids, probs = self.router.route(logits)
        if context.training:
            loss, stats = self.router.aux_losses(logits, expert_ids, local_batch_size(context, self._mpu))
            context.aux_outputs.append(AuxOutput(self, loss, stats))
        dispatcher = TokenDispatcher(expert_ids, self._num_experts, self._mpu)
        out = self._activations.from_token_shards(self.experts(tokens, probs, dispatcher, context.sink))
        if self.shared is not None:
            shared = self.shared(x, context)
            if self.shared_gate is not None:
                gate = self.shared_gate(tokens, context.sink).sigmoid()
                shared = shared * self._activations.from_token_shards(gate, per_token=True).to(x.dtype)
            out = out + shared
        return out

    def stats_to_metrics(self, stats: Sequence[float], count: int) -> dict[str, float]:
        losses = stats[: -self._num_experts]
        tokens_per_expert = stats[-self._num_experts :]
        metrics = {name: total / count for name, total in zip(self.router.loss_weights, losses, strict=True)}
        metrics["expert load"] = max(tokens_per_expert) * self._num_experts / sum(tokens_per_expert)
        metrics["idle experts"] = tokens_per_expert.count(0)
        return metrics

    def update_from_stats(self, stats: Tensor) -> None:
        self.router.update_expert_bias(tokens_per_expert=stats[-self._num_experts :])


class _WideLinear(torch.autograd.Function):
    """x @ weight.T in at least fp32. It saves neither widened copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gemm: Gemm, sink: GradientSink | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.args = weight, gemm, sink
        wide = accumulation_dtype(x.dtype)
        return gemm.forward(x.to(wide), weight.to(wide))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, gemm, sink = ctx.args

        def wgrad(main_grad: Tensor) -> None:
            main_grad.add_(gemm.wgrad(grad, x.to(grad.dtype)))

        weight_grad = weight_gradient(weight, wgrad, sink)
        return gemm.dgrad(grad, weight.to(grad.dtype)).to(x.dtype), weight_grad, None, None


class Gate(ShardedModule):
    """A replicated linear layer from whole tokens to a few logits."""

    def __init__(self, outputs: int, setup: ModelSetup, *, bias: bool) -> None:
        super().__init__(setup.mpu)
        config = setup.model_config
        self.gemm = setup.kernels.gemm
        spec = ParamSpec(shape=(outputs, config.hidden_size), kind="matrix", std=config.init_method_std)
        self.weight = self.declare("weight", spec)
        self.bias = self.declare("bias", ParamSpec(shape=(outputs,), kind="vector")) if bias else None

    def forward(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        logits = _WideLinear.apply(x, self.weight, self.gemm, sink)
        return logits if self.bias is None else logits + self.bias


class Router(Gate):
    """Megatron's TopKRouter, with DeepSeek-V3's sigmoid scores, group-limited routing and expert bias as options."""

    def __init__(self, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__(spec.num_experts, setup, bias=spec.expert.bias)
        self.loss_weights = setup.model_config.router_losses
        self._config = setup.model_config
        self._num_experts = spec.num_experts
        self._top_k = spec.top_k
        self._seq_length = setup.seq_length
        self._sigmoid = self._config.moe_router_score_function == "sigmoid"
        self.expert_bias = None
        if self._config.moe_router_enable_expert_bias:
            self.expert_bias = self.declare("expert_bias", ParamSpec(shape=(spec.num_experts,), kind="statistic"))

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's experts and their weights, both [tokens, k]."""
        config = self._config
        scores = logits
        if self._sigmoid:
            scores = logits.sigmoid()
        elif config.moe_router_pre_softmax:
            scores = logits.softmax(-1)

        biased_scores = scores.detach()
        if self.expert_bias is not None:
            biased_scores = biased_scores + self.expert_bias.detach()
        if config.moe_router_group_topk and config.moe_router_num_groups:
            groups = biased_scores.unflatten(-1, (config.moe_router_num_groups, -1))
            group_scores = groups.topk(self._top_k // config.moe_router_group_topk).values.sum(-1)
            best_groups = group_scores.topk(config.moe_router_group_topk).indices
            group_mask = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0)
            biased_scores = (groups + group_mask[..., None]).flatten(1)
        expert_ids = biased_scores.topk(self._top_k).indices

        probs = scores.gather(1, expert_ids)
        if self._sigmoid and self._top_k > 1:
            probs = probs / (probs.sum(-1, keepdim=True) + _TINY)
        elif not self._sigmoid and not config.moe_router_pre_softmax:
            probs = probs.softmax(-1)
        return expert_ids, probs * (config.moe_router_topk_scaling_factor or 1)

    def aux_losses(self, logits: Tensor, expert_ids: Tensor, batch_size: int) -> tuple[Tensor | None, Tensor]:
        """Return the weighted sum of the auxiliary losses, and the statistics."""
        losses = {}
        if self._config.has_balancing_loss:
            losses = self._load_balancing_losses(logits, batch_size)
        if "z_loss" in self.loss_weights:
            losses["z_loss"] = logits.logsumexp(-1).square().mean()
        logged = [losses[name].detach().double()[None] for name in self.loss_weights]
        stats = torch.cat([*logged, count_values(expert_ids, self._num_experts).double()])
        weighted = [losses[name] * weight for name, weight in self.loss_weights.items()]
        return torch.stack(weighted).sum() if weighted else None, stats

    def update_expert_bias(self, tokens_per_expert: Tensor) -> None:
        if self.expert_bias is not None:
            below_mean = tokens_per_expert.sum() - tokens_per_expert * self._num_experts
            self.expert_bias.data += below_mean.sign() * self._config.moe_router_bias_update_rate

    def _load_balancing_losses(self, logits: Tensor, batch_size: int) -> dict[str, Tensor]:
        """Switch Transformer's loss: experts x sum(fraction of tokens x mean probability), by microbatch or sequence.

        Given the fractions, which have no gradient, that is a mean over tokens. So only counts cross between ranks.
        """
        mpu = self.mpu
        experts = self._num_experts
        if self._sigmoid:
            probs = logits.sigmoid() / (logits.sigmoid().sum(-1, keepdim=True) + _TINY)
        else:
            probs = logits.softmax(-1)
        token = torch.arange(mpu.tp.index * len(logits), (mpu.tp.index + 1) * len(logits), device=logits.device)
        sample = token // (self._seq_length // mpu.cp.size) + mpu.row.index * batch_size
        bins = sample[:, None] * experts + probs.detach().topk(self._top_k).indices
        counts = count_values(bins, mpu.row.size * batch_size * experts).view(-1, experts)  # [samples, experts]
        counts = mpu.group("cp", "row", "tp").all_reduce(counts).wait()
        fractions = counts.to(logits.dtype) / (self._top_k * self._seq_length)

        losses = {}
        if "load_balancing_loss" in self.loss_weights:
            losses["load_balancing_loss"] = experts * (probs * fractions.mean(0)).sum(-1).mean()
        if "seq_load_balancing_loss" in self.loss_weights:
            losses["seq_load_balancing_loss"] = experts * (probs * fractions[sample]).sum(-1).mean()
        return losses


def _weighted_activation(x: Tensor, biases: Tensor | None, experts: Tensor, probs: Tensor, kind: str) -> Tensor:
    """The routing weight goes in before the second GEMM, whose wide result then need not be saved."""
    biased = x if biases is None else x + biases.flatten(1).to(probs.dtype)[experts]
    return (pointwise.bias_activation(biased, None, kind) * probs[:, None]).to(x.dtype)


def _add_weighted_biases(x: Tensor, biases: Tensor, experts: Tensor, probs: Tensor) -> Tensor:
    return (x + biases.to(probs.dtype)[experts] * probs[:, None]).to(x.dtype)


class Experts(nn.Module):
    """This rank's routed experts."""

    def __init__(self, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__()
        mlp = spec.expert
        hidden_size = setup.model_config.hidden_size
        linear = partial(GroupedLinear, spec.num_experts, mpu=setup.mpu, gemm=setup.kernels.gemm, bias=mlp.bias)
        up_shape = (mlp.input_matrices, mlp.width, hidden_size)
        self.up = linear(up_shape, row_parallel=False, std=setup.model_config.init_method_std)
        self.down = linear((hidden_size, mlp.width), row_parallel=True, std=setup.output_std)
        self._activation = mlp.activation
        self._etp = setup.mpu.layout.etp
        self._weighted_activation = setup.kernels.compile(_weighted_activation, dynamic=True)
        self._add_weighted_biases = setup.kernels.compile(_add_weighted_biases, dynamic=True)

    def forward(self, x: Tensor, probs: Tensor, dispatcher: TokenDispatcher, sink: GradientSink | None) -> Tensor:
        x = self.up(dispatcher.dispatch(x), dispatcher, sink)
        probs = dispatcher.dispatch_probs(probs)
        eager = len(x) <= 1  # 0 and 1 rows would each compile anew, in the middle of a run
        weighted_activation = _weighted_activation if eager else self._weighted_activation
        x = weighted_activation(x, self.up.bias, dispatcher.expert_of_row, probs, self._activation)
        x = self.down(x, dispatcher, sink)
        if self.down.bias is not None:  # each ETP shard of an expert adds its part
            add_weighted_biases = _add_weighted_biases if eager else self._add_weighted_biases
            x = add_weighted_biases(x, self.down.bias, dispatcher.expert_of_row, probs / self._etp)
        return dispatcher.combine(x)
