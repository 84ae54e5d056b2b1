"""What each transformer layer is. The model, the FLOP count, the planner and `megalite verify` all derive from this.

`ModelConfig.layer_specs` makes these from the flags. Layers with equal specs differ only in their weights. FLOPs are
counted as in Megatron: forward and backward for one token, causal attention as half of full, and no recomputation.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol


class SublayerSpec(Protocol):
    """A frozen dataclass. `SUBLAYERS` in model/block.py has the module that it builds."""

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int: ...


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: SublayerSpec  # mixes a sequence's tokens, as attention does
    feed_forward: SublayerSpec


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    channels: int  # the leading ones of a head, which rotate
    base: float
    interleaved: bool
    llama3_scaling_factor: float | None
    interpolation_factor: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    dropout: float
    window: int | None  # the tokens that a query sees, its own included
    rope: RopeSpec | None

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int:
        projections = hidden_size * 2 * (self.heads + self.kv_heads) * self.head_size
        scores = seq_length * self.heads * self.head_size
        return 6 * (projections + scores)


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    width: int
    activation: str
    bias: bool

    @property
    def input_matrices(self) -> int:
        """A gated activation has a gate matrix, and then the up-projection."""
        return 2 if self.activation == "swiglu" else 1

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int:
        return 6 * (self.input_matrices + 1) * hidden_size * self.width


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    num_experts: int
    top_k: int
    expert: MLPSpec
    shared_expert: MLPSpec | None
    shared_expert_gate: bool

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int:
        flops = self.top_k * self.expert.flops_per_token(hidden_size, seq_length)
        if self.shared_expert:
            flops += self.shared_expert.flops_per_token(hidden_size, seq_length)
        return flops


def first_difference(layers: Sequence[LayerSpec], others: Sequence[LayerSpec], ignoring: Collection[str]) -> str | None:
    """Name the first field in which two models of one depth differ, as in "layer 3 has another mixer.rope"."""
    for number, (layer, other) in enumerate(zip(layers, others, strict=True)):
        fields = _flattened(asdict(layer))
        other_fields = _flattened(asdict(other))
        for path in fields | other_fields:
            if fields.get(path) != other_fields.get(path) and path.split(".")[-1] not in ignoring:
                return f"layer {number} has another {path}"
    return None


def _flattened(spec: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in spec.items():
        fields |= _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return fields
