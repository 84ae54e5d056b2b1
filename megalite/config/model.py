"""Flags that define the model, and the `LayerSpec` that they give each layer."""

import ast
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from megalite.config.flags import REQUIRED, Requirement, Section, flag, flag_name
from megalite.config.layer_spec import AttentionSpec, LayerSpec, MLPSpec, MoESpec, RopeSpec

# Flags that select layers, by a list such as [0]*2+[1]*10 or by a period. Each says which layers a period selects.
LAYER_PATTERNS: dict[str, Callable[[int, int], bool]] = {
    "window_attn_skip_freq": lambda layer, period: (layer + 1) % period != 0,
    "moe_layer_freq": lambda layer, period: layer % period == 0,
}
_LONGEST_PATTERN = 10_000

_ROPE = Requirement("rotary positions", lambda c: c.model.positions == "rope")
_AUX_LOSS_COEFF = Requirement(
    "--moe-aux-loss-coeff", lambda c: c.model.has_balancing_loss or c.model.moe_router_load_balancing_type == ("none",)
)
_BALANCING_TYPE = Requirement(
    "a --moe-router-load-balancing-type", lambda c: c.model.has_balancing_loss or not any(c.model.moe_aux_loss_coeff)
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """Model."""

    num_layers: int = flag(REQUIRED, "transformer blocks", at_least=1)
    hidden_size: int = flag(REQUIRED, "width of the residual stream", at_least=1)
    num_attention_heads: int = flag(REQUIRED, "query heads", at_least=1)
    ffn_hidden_size: int | None = flag(
        None, "width of the MLP (4 x hidden, or 8/3 x with --swiglu)", at_least=1, resume="checked"
    )
    kv_channels: int | None = flag(None, "width of a head (hidden / heads)", at_least=1, resume="checked")
    group_query_attention: bool = flag(False, "GQA: share keys and values between query heads", resume="checked")
    num_query_groups: int = flag(
        1,
        "key and value heads, with --group-query-attention",
        at_least=1,
        resume="checked",
        needs=Requirement("--group-query-attention", lambda c: c.model.group_query_attention),
    )
    max_position_embeddings: int | None = flag(
        None, "longest sequence; required for learned positions", at_least=1, resume="checked"
    )
    position_embedding_type: str = flag(
        "learned_absolute", "how positions are encoded", choices=("learned_absolute", "rope", "none"), resume="checked"
    )
    use_rotary_position_embeddings: bool = flag(False, "same as --position-embedding-type rope", resume="checked")
    no_position_embedding: bool = flag(
        False, "accepted beside rotary positions, where it says nothing more", resume="free"
    )
    rotary_base: float = flag(10000.0, "base of the rotary frequencies", above=0, resume="checked", needs=_ROPE)
    rotary_percent: float = flag(1.0, "fraction of a head's channels that rotate", above=0, at_most=1, needs=_ROPE)
    rotary_interleaved: bool = flag(
        False, "rotate neighbouring channels together, not channel i with i + half", needs=_ROPE
    )
    use_rope_scaling: bool = flag(
        False, "scale the low rotary frequencies, as Llama 3 does", resume="checked", needs=_ROPE
    )
    rope_scaling_factor: float = flag(
        8.0,
        "factor of --use-rope-scaling",
        above=0,
        resume="checked",
        needs=Requirement("--use-rope-scaling", lambda c: c.model.use_rope_scaling),
    )
    rotary_seq_len_interpolation_factor: float | None = flag(
        None, "divides the rotary positions", above=0, resume="checked", needs=_ROPE
    )
    window_size: str | None = flag(
        None, "sliding window: N,0 lets a token attend to itself and the N before it", resume="checked"
    )
    window_attn_skip_freq: str | None = flag(
        None,
        "N leaves every Nth layer without a window; or a list, 1 for one",
        resume="checked",
        needs=Requirement("--window-size", lambda c: c.model.window_size),
    )
    normalization: str = flag("LayerNorm", "kind of norm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = flag(1e-5, "added to the variance in norms", above=0, resume="checked")
    apply_layernorm_1p: bool = flag(False, "store each norm's weight minus 1")
    qk_layernorm: bool = flag(False, "normalise each query and key head")
    swiglu: bool = flag(False, "gated SiLU in place of GELU")
    squared_relu: bool = flag(False, "squared ReLU in place of GELU")
    no_bias_gelu_fusion: bool = flag(False, "exact GELU in place of its tanh approximation", resume="checked")
    disable_bias_linear: bool = flag(False, "no biases in linear layers; as in Megatron, this makes GELU exact")
    add_qkv_bias: bool = flag(False, "keep the QKV bias under --disable-bias-linear", resume="checked")
    untie_embeddings_and_output_weights: bool = flag(False, "give the output head a weight of its own")
    hidden_dropout: float = flag(0.1, "dropout after the embedding, attention and MLP", at_least=0, below=1)
    attention_dropout: float = flag(0.1, "dropout on attention probabilities", at_least=0, below=1)
    init_method_std: float = flag(0.02, "standard deviation of initial weights", at_least=0, resume="free")
    embedding_init_method_std: float | None = flag(None, "the same for the embeddings alone", at_least=0, resume="free")
    make_vocab_size_divisible_by: int = flag(
        128, "alignment of a vocabulary shard; changes no result", at_least=1, resume="free"
    )
    padded_vocab_size: int | None = flag(
        None, "train this many ids, more than the tokenizer has", at_least=1, resume="checked"
    )

    num_experts: int | None = flag(None, "mixture of experts: experts in place of a layer's MLP", at_least=0)
    moe_router_topk: int = flag(2, "experts for each token", at_least=1, resume="checked")
    moe_ffn_hidden_size: int | None = flag(None, "width of an expert (that of the MLP)", at_least=1, resume="checked")
    moe_layer_freq: str = flag(
        "1", "N gives experts to every Nth layer from the first; or a list, 1 for experts", resume="checked"
    )
    moe_shared_expert_intermediate_size: int | None = flag(
        None, "width of the shared expert, which every token passes", at_least=1
    )
    moe_shared_expert_gate: bool = flag(
        False,
        "weigh the shared expert by a learned sigmoid",
        needs=Requirement("a shared expert", lambda c: c.model.moe_shared_expert_intermediate_size),
    )
    moe_router_score_function: str = flag(
        "softmax", "from logits to scores", choices=("softmax", "sigmoid"), resume="checked"
    )
    moe_router_pre_softmax: bool = flag(
        False,
        "take the softmax over all experts, not over the chosen ones",
        resume="checked",
        needs=Requirement("softmax scores", lambda c: c.model.moe_router_score_function == "softmax"),
    )
    moe_router_topk_scaling_factor: float | None = flag(
        None, "multiplies the chosen experts' weights", above=0, resume="checked"
    )
    moe_router_num_groups: int | None = flag(
        None,
        "groups into which the experts fall",
        at_least=1,
        resume="checked",
        needs=Requirement("--moe-router-group-topk", lambda c: c.model.moe_router_group_topk),
    )
    moe_router_group_topk: int | None = flag(
        None, "groups from which a token's experts may come", at_least=1, resume="checked"
    )
    moe_router_load_balancing_type: tuple[str, ...] = flag(
        ("aux_loss",),
        "balance each microbatch (aux_loss), each sequence (seq_aux_loss), both or neither",
        choices=("aux_loss", "seq_aux_loss", "none"),
        needs=_AUX_LOSS_COEFF,
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag(
        (0.0,), "weight of each balancing loss", at_least=0, needs=_BALANCING_TYPE
    )
    moe_z_loss_coeff: float | None = flag(None, "weight of the router logits' squared log-sum-exp", at_least=0)
    moe_router_enable_expert_bias: bool = flag(False, "auxiliary-loss-free balancing, by a bias on the routing scores")
    moe_router_bias_update_rate: float = flag(
        1e-3,
        "by how much that bias moves in a step",
        at_least=0,
        needs=Requirement("--moe-router-enable-expert-bias", lambda c: c.model.moe_router_enable_expert_bias),
    )

    @property
    def ffn_size(self) -> int:
        if self.ffn_hidden_size is not None:
            return self.ffn_hidden_size
        return 64 * (8 * self.hidden_size // 3 // 64) if self.swiglu else 4 * self.hidden_size

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def positions(self) -> str:
        return "rope" if self.use_rotary_position_embeddings else self.position_embedding_type

    @property
    def rotary_channels(self) -> int:
        return int(self.head_size * self.rotary_percent) if self.positions == "rope" else 0

    @property
    def activation(self) -> str:
        if self.swiglu:
            return "swiglu"
        if self.squared_relu:
            return "squared_relu"
        return "gelu" if self.no_bias_gelu_fusion or self.disable_bias_linear else "gelu_tanh"

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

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

    @property
    def has_balancing_loss(self) -> bool:
        return bool(self.router_losses.keys() - {"z_loss"})

    @property
    def rope(self) -> RopeSpec | None:
        if self.positions != "rope":
            return None
        return RopeSpec(
            channels=self.rotary_channels,
            base=self.rotary_base,
            interleaved=self.rotary_interleaved,
            llama3_scaling_factor=self.rope_scaling_factor if self.use_rope_scaling else None,
            interpolation_factor=self.rotary_seq_len_interpolation_factor or 1,
        )

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [
            LayerSpec(mixer=self._attention_spec(layer), feed_forward=self._feed_forward_spec(layer))
            for layer in range(self.num_layers)
        ]

    def _attention_spec(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            qkv_bias=self.add_qkv_bias or not self.disable_bias_linear,
            output_bias=not self.disable_bias_linear,
            qk_norm=self.qk_layernorm,
            dropout=self.attention_dropout,
            window=self.window(layer),
            rope=self.rope,
        )

    def _feed_forward_spec(self, layer: int) -> MLPSpec | MoESpec:
        mlp = MLPSpec(width=self.ffn_size, activation=self.activation, bias=not self.disable_bias_linear)
        if not (self.num_experts and self._selects("moe_layer_freq", layer)):
            return mlp
        shared_width = self.moe_shared_expert_intermediate_size
        return MoESpec(
            num_experts=self.num_experts,
            top_k=self.moe_router_topk,
            expert=replace(mlp, width=self.expert_size),
            shared_expert=replace(mlp, width=shared_width, bias=False) if shared_width else None,
            shared_expert_gate=bool(shared_width and self.moe_shared_expert_gate),
        )

    def window(self, layer: int) -> int | None:
        """Return how many tokens a query of this layer sees, its own included; None for all."""
        if self.window_size is None:
            return None
        if self.window_attn_skip_freq is not None and not self._selects("window_attn_skip_freq", layer):
            return None
        earlier_tokens = int(re.findall(r"-?\d+", self.window_size)[0])
        return None if earlier_tokens < 0 else earlier_tokens + 1

    @property
    def expert_layers(self) -> list[int]:
        return [
            layer for layer in range(self.num_layers) if self.num_experts and self._selects("moe_layer_freq", layer)
        ]

    def flags_for_layers(self, layers: Sequence[int]) -> dict[str, object]:
        """Return the flags that make a model of just these layers."""
        values: dict[str, object] = {"num_layers": len(layers)}
        for name in self._given_layer_patterns():
            values[name] = str([int(self._selects(name, layer)) for layer in layers]).replace(" ", "")
        return values

    def _selects(self, name: str, layer: int) -> bool:
        """Whether a flag of `LAYER_PATTERNS` has a 1 for this layer."""
        pattern = parse_layer_pattern(getattr(self, name), self.num_layers)
        return LAYER_PATTERNS[name](layer, pattern) if isinstance(pattern, int) else pattern[layer]

    def _given_layer_patterns(self) -> list[str]:
        given = [name for name in LAYER_PATTERNS if getattr(self, name) != getattr(ModelConfig, name)]
        return [name for name in given if self.num_experts or not name.startswith("moe_")]

    def settings(self) -> dict[str, object]:
        """Return what changes what a set of weights computes, and is sometimes changed on purpose."""
        rope = self.positions == "rope"
        windows = [self.window(layer) for layer in range(self.num_layers)]
        without_window = [layer for layer, window in enumerate(windows) if window is None]
        routing = {
            "--moe-router-topk": self.moe_router_topk,
            "--moe-router-score-function": self.moe_router_score_function,
            "--moe-router-pre-softmax": self.moe_router_pre_softmax,
            "--moe-router-topk-scaling-factor": self.moe_router_topk_scaling_factor or 1,
            "--moe-router-num-groups": self.moe_router_group_topk and self.moe_router_num_groups,
            "--moe-router-group-topk": self.moe_router_group_topk,
        }
        dense = {
            "--norm-epsilon": self.norm_epsilon,
            "--rotary-base": self.rotary_base if rope else None,
            "--use-rope-scaling": self.rope_scaling_factor if rope and self.use_rope_scaling else None,
            "--rotary-seq-len-interpolation-factor": self.rotary_seq_len_interpolation_factor if rope else None,
            "--window-size": sorted(set(filter(None, windows))) or None,
            "the list of layers that --window-attn-skip-freq exempts": without_window if any(windows) else [],
        }
        return dense | (routing if self.num_experts else dict.fromkeys(routing))

    def architecture(self) -> dict[str, object]:
        """Return what a set of weights means, by the flags that decide it. A checkpoint must agree on all of it."""
        learned = self.positions == "learned_absolute"
        experts = {
            "--num-experts": self.num_experts,
            "--moe-ffn-hidden-size": self.expert_size,
            "the layers of --moe-layer-freq": self.expert_layers,
            "--moe-shared-expert-intermediate-size": self.moe_shared_expert_intermediate_size,
            "--moe-shared-expert-gate": self.moe_shared_expert_gate and bool(self.moe_shared_expert_intermediate_size),
            "--moe-router-enable-expert-bias": self.moe_router_enable_expert_bias,
        }
        dense = {
            "--num-layers": self.num_layers,
            "--hidden-size": self.hidden_size,
            "--num-attention-heads": self.num_attention_heads,
            "--ffn-hidden-size": self.ffn_size,
            "--kv-channels": self.head_size,
            "--num-query-groups": self.kv_heads,
            "--position-embedding-type": self.positions,
            "--max-position-embeddings": self.max_position_embeddings if learned else None,
            "--rotary-percent": self.rotary_percent if self.positions == "rope" else None,
            "--rotary-interleaved": self.rotary_interleaved and self.positions == "rope",
            "--normalization": self.normalization,
            "--apply-layernorm-1p": self.apply_layernorm_1p,
            "--qk-layernorm": self.qk_layernorm,
            "the activation (--swiglu, --squared-relu, --no-bias-gelu-fusion)": self.activation,
            "--disable-bias-linear": self.disable_bias_linear,
            "--add-qkv-bias": self.add_qkv_bias and self.disable_bias_linear,
            "--untie-embeddings-and-output-weights": self.untie_embeddings_and_output_weights,
        }
        return dense | (experts if self.num_experts else dict.fromkeys(experts))

    def problems(self) -> Iterator[str]:
        heads = self.num_attention_heads
        if self.kv_channels is None and self.hidden_size % heads:
            yield f"--num-attention-heads {heads} does not divide --hidden-size {self.hidden_size}"
        elif self.positions == "rope" and (self.rotary_channels % 2 or not self.rotary_channels):
            yield (
                f"rotary positions need an even number of channels, and heads of {self.head_size} with "
                f"--rotary-percent {self.rotary_percent} give {self.rotary_channels}"
            )
        if heads % self.kv_heads:
            yield f"--num-query-groups {self.kv_heads} does not divide --num-attention-heads {heads}"
        if self.swiglu and self.squared_relu:
            yield "--swiglu and --squared-relu exclude each other"
        if not self.ffn_size:
            yield f"--swiglu rounds the MLP of --hidden-size {self.hidden_size} down to 0; give --ffn-hidden-size"
        if self.window_size is not None and not re.fullmatch(r"[(\s]*(\d+|-1)\s*,\s*0[)\s]*", self.window_size):
            yield f"--window-size {self.window_size}: expected N,0, since a GPT sees no later token"
        for name in self._given_layer_patterns():
            try:
                parse_layer_pattern(getattr(self, name), self.num_layers)
            except ValueError as error:
                yield f"{flag_name(name)} {getattr(self, name)}: {error}"
        if self.positions == "learned_absolute":
            if self.no_position_embedding:
                yield "--no-position-embedding needs --position-embedding-type rope or none"
            elif self.max_position_embeddings is None:
                yield "learned positions need --max-position-embeddings"
        if self.num_experts:
            yield from self._moe_problems(self.num_experts)

    def _moe_problems(self, experts: int) -> Iterator[str]:
        top_k = self.moe_router_topk
        groups = self.moe_router_num_groups
        top_groups = self.moe_router_group_topk
        if top_k > experts:
            yield f"--moe-router-topk {top_k} is more than --num-experts {experts}"
        if top_groups and (not groups or experts % groups or top_groups > groups):
            yield f"--moe-router-group-topk needs a --moe-router-num-groups, no smaller, that divides {experts} experts"
        elif top_groups and groups and not top_groups <= top_k <= top_groups * experts // groups:
            yield f"--moe-router-topk {top_k} does not fit {top_groups} groups of {experts // groups} experts"
        if top_k == 1 and self.moe_router_score_function == "softmax" and not self.moe_router_pre_softmax:
            yield "with --moe-router-topk 1 the softmax is always 1 and teaches nothing; add --moe-router-pre-softmax"
        if self.moe_router_enable_expert_bias and self.moe_router_score_function != "sigmoid":
            yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
        if any(self.moe_aux_loss_coeff) and len(self.moe_aux_loss_coeff) != len(self.moe_router_load_balancing_type):
            yield "give one --moe-aux-loss-coeff for each --moe-router-load-balancing-type"


def flops_per_token(model: ModelConfig, vocab_size: int, seq_length: int) -> int:
    """Return the model FLOPs of forward and backward, for MFU."""
    sublayers = [sublayer for layer in model.layer_specs for sublayer in (layer.mixer, layer.feed_forward)]
    output_head = 6 * model.hidden_size * vocab_size
    return output_head + sum(sublayer.flops_per_token(model.hidden_size, seq_length) for sublayer in sublayers)


@functools.cache
def parse_layer_pattern(text: str, layers: int) -> int | list[bool]:
    """Return the period, or a value for each layer. A mistake raises `ValueError`."""
    try:
        value = _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, RecursionError):
        raise ValueError("expected a number, or a list of zeros and ones such as [0]*2+[1]*10") from None
    if isinstance(value, int):
        if value < 1:
            raise ValueError("the period must be at least 1")
        return value
    if len(value) != layers or not all(entry in (0, 1) for entry in value):
        raise ValueError(f"expected a zero or a one for each of the {layers} layers, not {len(value)} entries")
    return [bool(entry) for entry in value]


def _evaluate(node: ast.expr) -> int | list:
    match node:
        case ast.Constant(int(number)) if number <= _LONGEST_PATTERN:
            return number
        case ast.List(entries):
            return [_evaluate(entry) for entry in entries]
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            a = _evaluate(left)
            b = _evaluate(right)
            value = a + b if isinstance(operator, ast.Add) else a * b  # type: ignore[operator]
            if (value if isinstance(value, int) else len(value)) <= _LONGEST_PATTERN:
                return value
    raise TypeError
