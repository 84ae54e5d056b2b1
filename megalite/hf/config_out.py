"""From megalite's flags to a config.json that transformers 4 and 5 both read."""

from collections.abc import Iterator

from megalite.config.flags import refuse
from megalite.config.model import ModelConfig
from megalite.hf.families import FAMILIES, FC1, FC2, LLAMA3_ROPE, MIXTRAL, PROJECTION, QKV, Family, Settings

_ACTIVATIONS = {"swiglu": "--swiglu", "squared_relu": "--squared-relu", "gelu": "GELU", "gelu_tanh": "GELU"}


def fitting_families(config: ModelConfig, name: str | None) -> list[Family]:
    """The named family, or else all that can express the model, those that need fewest added biases first."""
    alike = [family for family in FAMILIES.values() if family.has_experts == bool(config.expert_layers)]
    candidates = [FAMILIES[name]] if name else alike
    obstacles = {family.name: list(_obstacles(family, config)) for family in candidates}
    fitting = [family for family in candidates if not obstacles[family.name]]
    if not fitting:
        refuse([f"{kind} cannot express this model: it {'; it '.join(found)}" for kind, found in obstacles.items()])

    def biases(family: Family) -> int:
        return sum(family.has_bias(linear, _bias_settings(family, config)) for linear in family.biases)

    return sorted(fitting, key=biases)


def write_config(family: Family, config: ModelConfig, vocab_size: int, seq_length: int | None) -> Settings:
    derived = {
        "ffn_hidden_size": config.ffn_size,
        "kv_channels": config.head_size,
        "num_query_groups": config.kv_heads,
        "max_position_embeddings": config.max_position_embeddings or seq_length,
    }
    activation = next(theirs for theirs, ours in family.activations.items() if ours == config.activation)
    settings = {
        "architectures": [family.architecture],
        "model_type": family.name,
        "vocab_size": vocab_size,
        **{key: derived.get(field, getattr(config, field)) for field, key in family.keys.items()},
        family.activation_key: activation,
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        **family.fixed,
        **_bias_settings(family, config),
        **_window_settings(family, config),
        **_expert_settings(family, config),
    }
    if family.rotary:
        return settings | _rotary_settings(config)
    # n_ctx is the older name of n_positions, and the only one that llama.cpp's converter reads.
    return settings | {"embd_pdrop": config.hidden_dropout, "n_ctx": derived["max_position_embeddings"]}


def _obstacles(family: Family, config: ModelConfig) -> Iterator[str]:
    if config.normalization != family.normalization:
        yield f"has no {config.normalization}"
    if config.activation not in family.activations.values():
        yield f"has no {_ACTIVATIONS[config.activation]}"
    yield from _position_obstacles(family, config)
    yield from _expert_obstacles(family, config)
    if config.qk_layernorm != family.qk_norm:
        yield "needs --qk-layernorm" if family.qk_norm else "has no --qk-layernorm"
    if lacking := [linear.split(".")[1] for linear in _biased(config) if linear not in family.biases]:
        yield f"has no bias in {', '.join(lacking)}"
    windows = {config.window(layer) for layer in range(config.num_layers)}
    if family.windows == "none" and windows != {None}:
        yield "has no --window-size"
    elif family.windows == "all layers" and len(windows) > 1:
        yield "has no --window-attn-skip-freq"
    heads, hidden = config.num_attention_heads, config.hidden_size
    if "kv_channels" not in family.keys and heads * config.head_size != hidden:
        yield "has no --kv-channels other than hidden / heads"
    elif family.heads_divide_hidden and hidden % heads:
        yield "needs a number of heads that divides --hidden-size"


def _position_obstacles(family: Family, config: ModelConfig) -> Iterator[str]:
    if family.rotary != (config.positions == "rope"):  # no positions at all are learned ones that are zero
        yield "needs rotary positions" if family.rotary else "has no rotary positions"
    elif family.rotary:
        if config.rotary_channels != config.head_size:
            yield "has no --rotary-percent"
        if config.use_rope_scaling and config.rotary_seq_len_interpolation_factor not in (None, 1):
            yield "cannot join --use-rope-scaling with --rotary-seq-len-interpolation-factor"


def _expert_obstacles(family: Family, config: ModelConfig) -> Iterator[str]:
    layers = config.expert_layers
    if family.has_experts != bool(layers):
        yield "needs --num-experts" if family.has_experts else "has no --num-experts"
    elif layers:
        lacking = {
            "--moe-shared-expert-intermediate-size": config.moe_shared_expert_intermediate_size,
            f"--moe-router-score-function {config.moe_router_score_function}": config.moe_router_score_function
            != "softmax",
            "--moe-router-enable-expert-bias": config.moe_router_enable_expert_bias,
            "--moe-router-group-topk": config.moe_router_group_topk not in (None, config.moe_router_num_groups),
            "--moe-router-pre-softmax": family is MIXTRAL and config.moe_router_pre_softmax,
            "dense layers (--moe-layer-freq)": family is MIXTRAL and len(layers) < config.num_layers,
        }
        yield from (f"has no {feature}" for feature, used in lacking.items() if used)


def _expert_settings(family: Family, config: ModelConfig) -> Settings:
    if not (layers := config.expert_layers):
        return {}
    losses = zip(config.moe_router_load_balancing_type, config.moe_aux_loss_coeff, strict=False)
    weight = sum(coefficient for kind, coefficient in losses if kind.endswith("aux_loss"))
    settings: Settings = {
        family.keys["moe_ffn_hidden_size"]: config.expert_size,
        "router_aux_loss_coef": weight * len(layers) / config.moe_router_topk,  # see config_in.py
    }
    if family is MIXTRAL:
        return settings
    dense = [layer for layer in range(config.num_layers) if layer not in layers]
    return settings | {
        "norm_topk_prob": not config.moe_router_pre_softmax,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense,
    }


def _biased(config: ModelConfig) -> tuple[str, ...]:
    if config.disable_bias_linear:
        return (QKV,) if config.add_qkv_bias else ()
    return (QKV, PROJECTION, FC1, FC2)


def _bias_settings(family: Family, config: ModelConfig) -> Settings:
    needed = {family.biases[linear] for linear in _biased(config)}
    return {rule: rule in needed for rule in family.biases.values() if isinstance(rule, str)}


def _window_settings(family: Family, config: ModelConfig) -> Settings:
    windows = [config.window(layer) for layer in range(config.num_layers)]
    size = max(filter(None, windows), default=None)
    settings: Settings = {"use_sliding_window": size is not None, "sliding_window": size}
    if family.windows != "any layers":
        return {key: value for key, value in settings.items() if key in family.defaults}
    return settings | {
        "max_window_layers": windows.index(size) if size else config.num_layers,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
    }


def _rotary_settings(config: ModelConfig) -> Settings:
    """The keys of transformers 4, which 5 reads too. 4 would silently pass over 5's rope_parameters."""
    scaling: Settings | None = None
    if config.use_rope_scaling:
        scaling = {"rope_type": "llama3", "factor": float(config.rope_scaling_factor), **LLAMA3_ROPE}
    elif config.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(config.rotary_seq_len_interpolation_factor)}
    return {"rope_theta": float(config.rotary_base), "rope_scaling": scaling}
