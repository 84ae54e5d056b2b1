"""A dropless mixture of experts (MoE): a top-k router with load-balancing losses, routed and shared experts."""

from collections.abc import Sequence

from torch import Tensor

from megalite.config.layer_spec import MoESpec
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.units import AuxOutput, Context, StatsModule
from megalite.model.experts import Experts
from megalite.model.inputs import local_batch_size
from megalite.model.mlp import MLP
from megalite.model.router import Gate, Router
from megalite.model.setup import ModelSetup


class MixtureOfExperts(StatsModule):
    """Its statistics are each auxiliary loss without its coefficient, and then the tokens of each expert."""

    cuts_sequences = True

    def __init__(self, name: str, spec: MoESpec, setup: ModelSetup) -> None:
        super().__init__()
        self.router = Router(spec, setup)
        self.experts = Experts(spec, setup)
        self._dispatch = self.experts.dispatch  # a script may wrap `experts`
        self.shared = MLP(f"{name}.shared", spec.shared_expert, setup) if spec.shared_expert else None
        self.shared_gate = Gate(1, setup, bias=False) if spec.shared_expert_gate else None
        self.stats_size = len(self.router.loss_weights) + spec.num_experts
        self.uses = 1  # in a microbatch; more in a repeated MTP layer
        self._num_experts = spec.num_experts
        self._mpu = setup.mpu
        self._activations = ActivationSharding(setup.mpu)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        tokens = self._activations.to_token_shards(x)
        logits = self.router(tokens, context.sink)
        routing = self.router.route(logits, local_batch_size(context, self._mpu), training=context.training)
        if routing.stats is not None:
            context.aux_outputs.append(AuxOutput(self, routing.loss, routing.stats))
        dispatched = self._dispatch(tokens, routing.probs, routing.choice, context.sink)
        shared = self._shared_expert(x, tokens, context)  # while the tokens are in flight
        routed = self._activations.from_token_shards(self.experts(dispatched))
        return routed if shared is None else routed + shared

    def _shared_expert(self, x: Tensor, tokens: Tensor, context: Context) -> Tensor | None:
        if self.shared is None:
            return None
        out = self.shared(x, context)
        if self.shared_gate is None:
            return out
        gate = self.shared_gate(tokens, context.sink).sigmoid()
        return out * self._activations.from_token_shards(gate, per_token=True).to(x.dtype)

    def stats_to_metrics(self, stats: Sequence[float], count: int) -> dict[str, float]:
        losses = stats[: -self._num_experts]
        tokens_per_expert = stats[-self._num_experts :]
        count *= self.uses
        metrics = {name: total / count for name, total in zip(self.router.loss_weights, losses, strict=True)}
        metrics["expert load"] = max(tokens_per_expert) * self._num_experts / (sum(tokens_per_expert) or 1)
        metrics["idle experts"] = tokens_per_expert.count(0)
        return metrics

    def update_from_stats(self, stats: Tensor) -> None:
        self.router.update_expert_bias(tokens_per_expert=stats[-self._num_experts :])
