"""What each transformer layer is. The model, the FLOP count, the planner and `megalite verify` all derive from this.

model_specs.py makes these from the flags. Layers with equal specs differ only in their weights. FLOPs are
counted as in Megatron: forward and backward for one token, causal attention as half of full, and no recomputation.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol

GATED_ACTIVATIONS = ("swiglu", "geglu", "quick_geglu")


class SublayerSpec(Protocol):
    """A frozen dataclass. `SUBLAYERS` in model/block.py has the module that it builds."""

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int: ...


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: SublayerSpec  # mixes a sequence's tokens, as attention does
    feed_forward: SublayerSpec
    norm_placement: str  # "pre" is x + f(norm(x)), "post" is x + norm(f(x)), and "sandwich" has both norms
    residual_multiplier: float

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int:
        return sum(sublayer.flops_per_token(hidden_size, seq_length) for sublayer in (self.mixer, self.feed_forward))


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Frequencies go by their turns within `original_length`: slow ones are divided by `factor`, and fast ones kept."""

    factor: float
    original_length: int
    slow_turns: float
    fast_turns: float


@dataclass(frozen=True, kw_only=True)
class YarnScaling:
    """The same (Peng et al., arXiv 2309.00071), but between slow and fast it is linear in the channel's number."""

    factor: float
    original_length: int
    slow_turns: float
    fast_turns: float
    whole_channels: bool
    amplitude: float  # of cos and sin


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    channels: int  # the leading ones of a head, which rotate
    base: float
    interleaved: bool
    scaling: Llama3Scaling | YarnScaling | None
    interpolation_factor: float


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: str | None  # over "each head" or over "all heads"
    output_gate: bool
    softmax_scale: float
    softmax_type: str  # as the flag has it
    dropout: float
    window: int | None  # the tokens that a query sees, its own included
    rope: RopeSpec | None

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int:
        gates = self.heads if self.output_gate else 0
        projections = hidden_size * (2 * self.heads + 2 * self.kv_heads + gates) * self.head_size
        scores = seq_length * self.heads * self.head_size
        return 6 * (projections + scores)


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    heads: int
    q_rank: int | None  # None makes the queries straight from the residual stream
    kv_rank: int
    content_size: int  # the channels of a query or key head that do not rotate. They come first
    rotary_size: int
    value_size: int
    latent_norm_epsilon: float | None  # None if the latents have no norms
    output_bias: bool
    softmax_scale: float
    softmax_type: str
    dropout: float
    window: int | None
    rope: RopeSpec | None

    @property
    def head_size(self) -> int:
        """That of the attention kernel, to which queries, keys and values are padded."""
        return max(self.content_size + self.rotary_size, self.value_size)

    def flops_per_token(self, hidden_size: int, seq_length: int) -> int:
        queries = self.heads * (self.content_size + self.rotary_size)
        values = self.heads * self.value_size
        q_projection = (hidden_size + queries) * self.q_rank if self.q_rank else hidden_size * queries
        kv_down = hidden_size * (self.kv_rank + self.rotary_size)
        kv_up = self.kv_rank * (self.heads * self.content_size + values)
        return 6 * (q_projection + kv_down + kv_up + values * hidden_size) + 3 * seq_length * (queries + values)


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    width: int
    activation: str
    bias: bool
    clamp: float | None = None  # of a gated activation's inputs
    linear_offset: float = 0.0

    @property
    def input_matrices(self) -> int:
        """A gated activation has a gate matrix, and then the up-projection."""
        return 2 if self.activation in GATED_ACTIVATIONS else 1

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
    for path, (layer, _, _) in differences(layers, others).items():
        if path.split(".")[-1] not in ignoring:
            return f"layer {layer} has another {path}"
    return None


def differences(layers: Sequence[LayerSpec], others: Sequence[LayerSpec]) -> dict[str, tuple[int, Any, Any]]:
    """Map each field that differs, as in "mixer.rope.base", to the first layer where it does and its two values."""
    found: dict[str, tuple[int, Any, Any]] = {}
    for number, (layer, other) in enumerate(zip(layers, others, strict=True)):
        for path, value, other_value in _differing_fields(layer, other):
            found.setdefault(path, (number, value, other_value))
    return found


def _differing_fields(spec: Any, other: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if is_dataclass(spec) and type(spec) is type(other):
        for field in fields(spec):
            name = field.name
            yield from _differing_fields(getattr(spec, name), getattr(other, name), f"{path}.{name}" if path else name)
    elif not is_same(spec, other):
        yield path, spec, other


def is_same(value: object, other: object) -> bool:
    """A scale may have been computed in two ways."""
    if isinstance(value, float) and isinstance(other, float):
        return math.isclose(value, other, rel_tol=1e-12)
    return value == other
