"""Flags that define the model. model_specs.py turns them into layer specs, and model_rules.py checks them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from megalite.config.flags import REQUIRED, Requirement, Section, flag
from megalite.config.layer_pattern import LAYER_PATTERNS, parse_layer_pattern
from megalite.config.layer_spec import GATED_ACTIVATIONS, LayerSpec, RopeSpec
from megalite.config.model_rules import model_problems
from megalite.config.model_specs import layer_spec, rope_spec

_ROPE = Requirement("rotary positions", lambda c: c.model.rotary_channels)
_YARN = Requirement("--position-embedding-type yarn, or latent attention with YaRN", lambda c: c.model.uses_yarn)
_LLAMA3_ROPE = Requirement("--use-rope-scaling", lambda c: c.model.use_rope_scaling)
_WINDOW = Requirement("--window-size", lambda c: c.model.window_size)
_QK_NORM = Requirement("--qk-layernorm", lambda c: c.model.qk_layernorm)
_GATED = Requirement("--swiglu, --geglu or --quick-geglu", lambda c: c.model.activation in GATED_ACTIVATIONS)
_MLA = Requirement("--multi-latent-attention", lambda c: c.model.multi_latent_attention)
_NOT_MLA = Requirement("attention that is not latent", lambda c: not c.model.multi_latent_attention)
_MTP = Requirement("--mtp-num-layers", lambda c: c.model.mtp_num_layers)
_MUP = Requirement("--use-mup", lambda c: c.model.use_mup)
_MUP_ATTENTION = (
    _MUP,
    _NOT_MLA,
    Requirement("no --attention-multiplier", lambda c: c.model.attention_multiplier is None),
)
_16_BITS = Requirement("--bf16 or --fp16", lambda c: c.compute.bf16 or c.compute.fp16)
_ROUTER_GROUPS = Requirement("--moe-router-group-topk", lambda c: c.model.moe_router_group_topk)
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
    kv_channels: int | None = flag(
        None, "width of a head (hidden / heads)", at_least=1, resume="checked", needs=_NOT_MLA
    )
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
        "learned_absolute",
        "how positions are encoded",
        choices=("learned_absolute", "rope", "yarn", "none"),
        resume="checked",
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
        needs=_LLAMA3_ROPE,
    )
    rope_scaling_original_max_position_embeddings: int = flag(
        8192, "length within which it counts a frequency's turns", at_least=1, resume="checked", needs=_LLAMA3_ROPE
    )
    rope_scaling_low_freq_factor: float = flag(
        1.0, "turns below which a frequency is scaled in full", above=0, resume="checked", needs=_LLAMA3_ROPE
    )
    rope_scaling_high_freq_factor: float = flag(
        4.0, "turns above which it is kept", above=0, resume="checked", needs=_LLAMA3_ROPE
    )
    rotary_scaling_factor: float = flag(1.0, "YaRN's factor", above=0, resume="checked", needs=_YARN)
    yarn_original_max_position_embeddings: int = flag(
        4096, "length within which YaRN counts a frequency's turns", at_least=1, resume="checked", needs=_YARN
    )
    yarn_beta_slow: float = flag(1.0, "turns below which it is scaled in full", above=0, resume="checked", needs=_YARN)
    yarn_beta_fast: float = flag(32.0, "turns above which it is kept", above=0, resume="checked", needs=_YARN)
    yarn_correction_range_round_to_int: bool = flag(
        True, "widen the range between those two to whole channels", resume="checked", needs=_YARN
    )
    mscale: float = flag(1.0, "YaRN multiplies cos and sin by 1 + 0.1 X ln(factor)", resume="checked", needs=_YARN)
    mscale_all_dim: float = flag(
        0.0,
        "divides them likewise; latent attention's scores get the square",
        at_least=0,
        resume="checked",
        needs=_YARN,
    )
    no_rope_freq: str | None = flag(
        None, "N leaves every Nth layer without rotary positions; or a list, 1 for none", resume="checked", needs=_ROPE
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
        needs=_WINDOW,
    )
    window_rotary_base: float | None = flag(
        None, "--rotary-base of the layers with a window", above=0, resume="checked", needs=[_ROPE, _WINDOW]
    )
    no_window_rope_scaling: bool = flag(
        False, "scale the rotary frequencies only in layers without a window", resume="checked", needs=[_ROPE, _WINDOW]
    )
    normalization: str = flag("LayerNorm", "kind of norm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = flag(1e-5, "added to the variance in norms", above=0, resume="checked")
    apply_layernorm_1p: bool = flag(False, "store each norm's weight minus 1")
    norm_placement: str = flag(
        "pre", "norms before attention and the MLP, after them, or both", choices=("pre", "post", "sandwich")
    )
    qk_layernorm: bool = flag(False, "normalise each query and key head, or the latents of latent attention")
    qk_layernorm_across_heads: bool = flag(False, "one RMSNorm over all heads, as in OLMo 2", needs=_QK_NORM)
    attention_output_gate: bool = flag(False, "multiply attention's heads by a learned sigmoid gate")
    softmax_type: str = flag(
        "vanilla",
        "attention sinks: add 1, or a learned term for each head, to the softmax's denominator",
        choices=("vanilla", "off-by-one", "learnable"),
        resume="checked",
    )
    swiglu: bool = flag(False, "gated SiLU in place of GELU")
    geglu: bool = flag(False, "gated GELU, in its tanh approximation")
    quick_geglu: bool = flag(False, "gated GELU, as x sigmoid(1.702 x)")
    activation_func_clamp_value: float | None = flag(
        None, "limit a gate to at most X, and its linear half to +-X", above=0, resume="checked", needs=_GATED
    )
    glu_linear_offset: float = flag(0.0, "added to that linear half", resume="checked", needs=_GATED)
    squared_relu: bool = flag(False, "squared ReLU in place of GELU")
    no_bias_gelu_fusion: bool = flag(False, "exact GELU in place of its tanh approximation", resume="checked")
    disable_bias_linear: bool = flag(False, "no biases in linear layers; as in Megatron, this makes GELU exact")
    add_qkv_bias: bool = flag(False, "keep the QKV bias under --disable-bias-linear", resume="checked")
    untie_embeddings_and_output_weights: bool = flag(False, "give the output head a weight of its own")
    embedding_multiplier: float = flag(1.0, "multiplies the embedding's output", above=0, resume="checked")
    attention_multiplier: float | None = flag(
        None, "multiplies attention scores (1 / sqrt(head width))", above=0, resume="checked"
    )
    residual_multiplier: float = flag(1.0, "multiplies what attention and the MLP add", above=0, resume="checked")
    logit_multiplier: float = flag(1.0, "multiplies the output logits", above=0, resume="checked")
    final_logit_softcapping: float | None = flag(
        None, "then replace each logit by X tanh(logit / X)", above=0, resume="checked"
    )
    z_loss_weight: float = flag(0.0, "weight of the output logits' squared log-sum-exp", at_least=0)
    fp32_residual_connection: bool = flag(False, "keep the residual stream in fp32", needs=_16_BITS)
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

    use_mup: bool = flag(False, "muP: scale initial weights, learning rates, scores and logits with the width")
    mup_base_hidden_size: int | None = flag(None, "width at which nothing is scaled (this one)", at_least=1, needs=_MUP)
    mup_embedding_mult: float = flag(1.0, "multiplies the embedding's output", above=0, resume="checked", needs=_MUP)
    mup_output_mult: float = flag(
        1.0, "multiplies the logits; 1 stands for base width / width", above=0, resume="checked", needs=_MUP
    )
    mup_base_head_dim: float | None = flag(
        None, "scores are multiplied by its square root", above=0, resume="checked", needs=_MUP_ATTENTION
    )
    mup_attn_scale_power: float = flag(
        1.0, "scores are divided by this power of a head's width", at_least=0, resume="checked", needs=_MUP_ATTENTION
    )

    multi_latent_attention: bool = flag(False, "MLA: make keys and values from a narrow latent, as DeepSeek does")
    q_lora_rank: int | None = flag(None, "width of a latent for the queries too", at_least=1, needs=_MLA)
    kv_lora_rank: int = flag(32, "width of the keys' and values' latent", at_least=1, needs=_MLA)
    qk_head_dim: int = flag(128, "channels of a query or key head that do not rotate", at_least=1, needs=_MLA)
    qk_pos_emb_head_dim: int = flag(64, "channels that rotate; all heads share the key's", at_least=2, needs=_MLA)
    v_head_dim: int = flag(128, "width of a value head", at_least=1, needs=_MLA)
    rope_type: str | None = flag(
        None, "rotary positions of latent attention (yarn)", choices=("rope", "yarn"), resume="checked", needs=_MLA
    )
    mla_rotary_interleaved: bool = flag(True, "latent attention rotates neighbouring channels together", needs=_MLA)
    attention_latent_norm_epsilon: float | None = flag(
        None, "--norm-epsilon of the latents' norms", above=0, resume="checked", needs=[_MLA, _QK_NORM]
    )

    mtp_num_layers: int = flag(0, "multi-token prediction: further tokens to predict, with a block each", at_least=0)
    mtp_loss_scaling_factor: float = flag(0.1, "weight of the mean of their losses", above=0, needs=_MTP)
    mtp_use_repeated_layer: bool = flag(False, "use one block for all of them", needs=_MTP)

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
        needs=_ROUTER_GROUPS,
    )
    moe_router_group_topk: int | None = flag(
        None, "groups from which a token's experts may come", at_least=1, resume="checked"
    )
    moe_router_group_score_topk: int | None = flag(
        None,
        "a group's score is the sum of so many of its best (topk / group-topk)",
        at_least=1,
        resume="checked",
        needs=_ROUTER_GROUPS,
    )
    moe_router_topk_normalization: bool = flag(
        True,
        "make the sigmoid scores of two or more chosen experts sum to 1",
        resume="checked",
        needs=Requirement("sigmoid scores", lambda c: c.model.moe_router_score_function == "sigmoid"),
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
        """The width of a query or key head."""
        if self.multi_latent_attention:
            return self.qk_head_dim + self.qk_pos_emb_head_dim
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def positions(self) -> str:
        """The kind of positions. YaRN is a scaling of rope, which a trained model can take on."""
        is_rope = self.use_rotary_position_embeddings or self.position_embedding_type == "yarn"
        return "rope" if is_rope else self.position_embedding_type

    @property
    def uses_yarn(self) -> bool:
        if self.multi_latent_attention:
            return self.rope_type != "rope"
        return self.position_embedding_type == "yarn" and not self.use_rotary_position_embeddings

    @property
    def rotary_channels(self) -> int:
        if self.multi_latent_attention:  # as in Megatron, whatever the --position-embedding-type
            return self.qk_pos_emb_head_dim
        return int(self.head_size * self.rotary_percent) if self.positions == "rope" else 0

    @property
    def activation(self) -> str:
        for name in (*GATED_ACTIVATIONS, "squared_relu"):
            if getattr(self, name):
                return name
        return "gelu" if self.no_bias_gelu_fusion or self.disable_bias_linear else "gelu_tanh"

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

    @property
    def group_score_topk(self) -> int | None:
        """The number of a group's best experts whose scores are summed, in group-limited routing."""
        if not self.moe_router_group_topk:
            return None
        return self.moe_router_group_score_topk or self.moe_router_topk // self.moe_router_group_topk

    @property
    def normalizes_sigmoid_scores(self) -> bool:
        sigmoid = self.moe_router_score_function == "sigmoid"
        return sigmoid and self.moe_router_topk_normalization and self.moe_router_topk > 1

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
    def mup_width_multiplier(self) -> float:
        return self.hidden_size / (self.mup_base_hidden_size or self.hidden_size) if self.use_mup else 1

    @property
    def embedding_scale(self) -> float:
        return self.embedding_multiplier * (self.mup_embedding_mult if self.use_mup else 1)

    @property
    def logit_scale(self) -> float:
        if not self.use_mup:
            return self.logit_multiplier
        mup_scale = 1 / self.mup_width_multiplier if self.mup_output_mult == 1 else self.mup_output_mult
        return self.logit_multiplier * mup_scale

    @property
    def rope(self) -> RopeSpec | None:
        """That of a layer with positions and without a window."""
        return rope_spec(self, windowed=False)

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [layer_spec(self, layer) for layer in range(self.num_layers)]

    def window(self, layer: int) -> int | None:
        """Return how many tokens a query of this layer sees, its own included; None for all."""
        if self.window_size is None:
            return None
        if self.window_attn_skip_freq is not None and not self.selects("window_attn_skip_freq", layer):
            return None
        earlier_tokens = int(re.findall(r"-?\d+", self.window_size)[0])
        return None if earlier_tokens < 0 else earlier_tokens + 1

    @property
    def expert_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if self.num_experts and self.selects("moe_layer_freq", layer)]

    def flags_for_layers(self, layers: Sequence[int]) -> dict[str, object]:
        """Return the flags that make a model of just these layers."""
        values: dict[str, object] = {"num_layers": len(layers)}
        for name in self.given_layer_patterns():
            values[name] = str([int(self.selects(name, layer)) for layer in layers]).replace(" ", "")
        return values

    def selects(self, name: str, layer: int) -> bool:
        """Whether a flag of `LAYER_PATTERNS` has a 1 for this layer."""
        pattern = parse_layer_pattern(getattr(self, name), self.num_layers)
        return LAYER_PATTERNS[name](layer, pattern) if isinstance(pattern, int) else pattern[layer]

    def given_layer_patterns(self) -> list[str]:
        given = [name for name in LAYER_PATTERNS if getattr(self, name) != getattr(ModelConfig, name)]
        return [name for name in given if self.num_experts or not name.startswith("moe_")]

    def settings(self) -> dict[str, object]:
        """Return what changes what a set of weights computes, and is sometimes changed on purpose."""
        rope = bool(self.rotary_channels)
        windows = [self.window(layer) for layer in range(self.num_layers)]
        without_window = [layer for layer, window in enumerate(windows) if window is None]
        routing = {
            "--moe-router-topk": self.moe_router_topk,
            "--moe-router-score-function": self.moe_router_score_function,
            "--moe-router-pre-softmax": self.moe_router_pre_softmax,
            "--moe-router-topk-scaling-factor": self.moe_router_topk_scaling_factor or 1,
            "--moe-router-num-groups": self.moe_router_group_topk and self.moe_router_num_groups,
            "--moe-router-group-topk": self.moe_router_group_topk,
            "--moe-router-group-score-topk": self.moe_router_group_topk and self.moe_router_group_score_topk,
            "--no-moe-router-topk-normalization": not self.moe_router_topk_normalization,
        }
        dense = {
            "--norm-epsilon": self.norm_epsilon,
            "--rotary-base": self.rotary_base if rope else None,
            "--use-rope-scaling": self.rope_scaling_factor if rope and self.use_rope_scaling else None,
            "--rotary-seq-len-interpolation-factor": self.rotary_seq_len_interpolation_factor if rope else None,
            "--window-size": sorted(set(filter(None, windows))) or None,
            "the list of layers that --window-attn-skip-freq exempts": without_window if any(windows) else [],
            "the embedding's multiplier": self.embedding_scale,
            "the logits' multiplier": self.logit_scale,
            "--final-logit-softcapping": self.final_logit_softcapping,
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
        latent = {
            "--q-lora-rank": self.q_lora_rank,
            "--kv-lora-rank": self.kv_lora_rank,
            "--qk-head-dim": self.qk_head_dim,
            "--qk-pos-emb-head-dim": self.qk_pos_emb_head_dim,
            "--v-head-dim": self.v_head_dim,
            "--mla-rotary-interleaved": self.mla_rotary_interleaved,
        }
        if not self.multi_latent_attention:
            latent = dict.fromkeys(latent)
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
            "--norm-placement": self.norm_placement,
            "--qk-layernorm": self.qk_layernorm,
            "--qk-layernorm-across-heads": self.qk_layernorm and self.qk_layernorm_across_heads,
            "--attention-output-gate": self.attention_output_gate,
            "--softmax-type learnable": self.softmax_type == "learnable",
            "--multi-latent-attention": self.multi_latent_attention,
            "the activation (--swiglu, --geglu, --quick-geglu, --squared-relu, --no-bias-gelu-fusion)": self.activation,
            "--disable-bias-linear": self.disable_bias_linear,
            "--add-qkv-bias": self.add_qkv_bias and self.disable_bias_linear,
            "--untie-embeddings-and-output-weights": self.untie_embeddings_and_output_weights,
        }
        return dense | latent | (experts if self.num_experts else dict.fromkeys(experts))

    def problems(self) -> Iterator[str]:
        return model_problems(self)


def flops_per_token(model: ModelConfig, vocab_size: int, seq_length: int) -> int:
    """Return the model FLOPs of forward and backward, for MFU."""
    output_head = 6 * model.hidden_size * vocab_size
    layers = [layer.flops_per_token(model.hidden_size, seq_length) for layer in model.layer_specs]
    mtp_depth = 12 * model.hidden_size**2 + layers[-1] + output_head
    return sum(layers) + output_head + model.mtp_num_layers * mtp_depth
