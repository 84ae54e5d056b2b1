"""Flags that define the model: a dense one's, and those that turn its MLPs into mixtures of experts."""

from collections.abc import Iterator
from dataclasses import dataclass

from megalite.config.dense import DenseConfig
from megalite.config.flags import flag
from megalite.config.layer_pattern import parse_layer_pattern


@dataclass(frozen=True, kw_only=True)
class ModelConfig(DenseConfig):
    """Model."""

    num_experts: int | None = flag(None, "experts in place of a layer's MLP", at_least=0)
    moe_router_topk: int = flag(2, "experts for each token", at_least=1, resume="checked")
    moe_ffn_hidden_size: int | None = flag(None, "width of an expert (that of the MLP)", at_least=1, resume="checked")
    moe_layer_freq: str = flag(
        "1", "N gives experts to every Nth layer from the first; or a list, 1 for experts", resume="checked"
    )
    moe_shared_expert_intermediate_size: int | None = flag(None, "width of an MLP that every token passes", at_least=1)
    moe_shared_expert_gate: bool = flag(False, "weigh that MLP by a learned sigmoid")
    moe_router_score_function: str = flag(
        "softmax", "from logits to scores", choices=("softmax", "sigmoid"), resume="checked"
    )
    moe_router_pre_softmax: bool = flag(
        False, "take the softmax over all experts, not over the chosen ones", resume="checked"
    )
    moe_router_topk_scaling_factor: float | None = flag(
        None, "multiplies the chosen experts' weights", above=0, resume="checked"
    )
    moe_router_num_groups: int | None = flag(None, "groups into which the experts fall", at_least=1, resume="checked")
    moe_router_group_topk: int | None = flag(
        None, "groups from which a token's experts may come", at_least=1, resume="checked"
    )
    moe_router_load_balancing_type: tuple[str, ...] = flag(
        ("aux_loss",),
        "balance each microbatch (aux_loss), each sequence (seq_aux_loss), both or neither",
        choices=("aux_loss", "seq_aux_loss", "none"),
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag((0.0,), "weight of each balancing loss", at_least=0)
    moe_z_loss_coeff: float | None = flag(None, "weight of the router logits' squared log-sum-exp", at_least=0)
    moe_router_enable_expert_bias: bool = flag(False, "balance by a bias on the choice, which follows the load")
    moe_router_bias_update_rate: float = flag(1e-3, "by how much that bias moves in a step", at_least=0)

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

    @property
    def expert_layers(self) -> list[int]:
        if not self.num_experts:
            return []
        pattern = parse_layer_pattern(self.moe_layer_freq, self.num_layers)
        return [n for n in range(self.num_layers) if (n % pattern == 0 if isinstance(pattern, int) else pattern[n])]

    @property
    def router_losses(self) -> dict[str, float]:
        """The weight of each loss that is on, by its name in Megatron's log."""
        given = dict(zip(self.moe_router_load_balancing_type, self.moe_aux_loss_coeff, strict=False))
        weights = {
            "load_balancing_loss": given.get("aux_loss"),
            "seq_load_balancing_loss": given.get("seq_aux_loss"),
            "z_loss": self.moe_z_loss_coeff,
        }
        return {name: weight for name, weight in weights.items() if weight}

    def settings(self) -> dict[str, object]:
        routing = {
            "--moe-router-topk": self.moe_router_topk,
            "--moe-router-score-function": self.moe_router_score_function,
            "--moe-router-pre-softmax": self.moe_router_pre_softmax,
            "--moe-router-topk-scaling-factor": self.moe_router_topk_scaling_factor or 1,
            "--moe-router-num-groups": self.moe_router_group_topk and self.moe_router_num_groups,
            "--moe-router-group-topk": self.moe_router_group_topk,
        }
        return super().settings() | (routing if self.num_experts else dict.fromkeys(routing))

    def architecture(self) -> dict[str, object]:
        experts = {
            "--num-experts": self.num_experts,
            "--moe-ffn-hidden-size": self.expert_size,
            "the layers of --moe-layer-freq": self.expert_layers,
            "--moe-shared-expert-intermediate-size": self.moe_shared_expert_intermediate_size,
            "--moe-shared-expert-gate": self.moe_shared_expert_gate and bool(self.moe_shared_expert_intermediate_size),
            "--moe-router-enable-expert-bias": self.moe_router_enable_expert_bias,
        }
        return super().architecture() | (experts if self.num_experts else dict.fromkeys(experts))

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not (experts := self.num_experts):
            return
        try:
            parse_layer_pattern(self.moe_layer_freq, self.num_layers)
        except ValueError as error:
            yield f"--moe-layer-freq {self.moe_layer_freq}: {error}"
        chosen, groups, open_groups = self.moe_router_topk, self.moe_router_num_groups, self.moe_router_group_topk
        if chosen > experts:
            yield f"--moe-router-topk {chosen} is more than --num-experts {experts}"
        if open_groups and (not groups or experts % groups or open_groups > groups):
            yield f"--moe-router-group-topk needs a --moe-router-num-groups, no smaller, that divides {experts} experts"
        elif open_groups and groups and not open_groups <= chosen <= open_groups * experts // groups:
            yield f"--moe-router-topk {chosen} does not fit {open_groups} groups of {experts // groups} experts"
        if chosen == 1 and self.moe_router_score_function == "softmax" and not self.moe_router_pre_softmax:
            yield "with --moe-router-topk 1 the softmax is always 1 and teaches nothing; add --moe-router-pre-softmax"
        if self.moe_router_enable_expert_bias and self.moe_router_score_function != "sigmoid":
            yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
        if any(self.moe_aux_loss_coeff) and len(self.moe_aux_loss_coeff) != len(self.moe_router_load_balancing_type):
            yield "give one --moe-aux-loss-coeff for each --moe-router-load-balancing-type"


def flops_per_token(model: ModelConfig, vocab_size: int, seq_length: int) -> int:
    """Forward and backward, with causal attention counted as half of full attention and recomputation not at all."""
    hidden, queries = model.hidden_size, model.num_attention_heads * model.head_size
    attention = hidden * (2 * queries + 2 * model.kv_heads * model.head_size) + seq_length * queries
    mixtures = len(model.expert_layers)
    active = model.moe_router_topk * model.expert_size + (model.moe_shared_expert_intermediate_size or 0)
    mlps = (3 if model.swiglu else 2) * hidden * ((model.num_layers - mixtures) * model.ffn_size + mixtures * active)
    return 6 * (model.num_layers * attention + mlps + hidden * vocab_size)
