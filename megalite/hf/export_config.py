"""From a ModelConfig to the families that can express it, and to a config.json that transformers 4 and 5 read."""

import dataclasses
from collections.abc import Iterator

from megalite.config.flags import refuse
from megalite.config.layer_spec import GATED_ACTIVATIONS, first_difference, is_same
from megalite.config.model import ModelConfig
from megalite.config.model_specs import rope_of_layer, rope_spec, softmax_scale
from megalite.errors import UserError
from megalite.hf.config import HFModel, from_hf_config
from megalite.hf.families import FAMILIES
from megalite.hf.family import EXPERTS_DOWN, EXPERTS_UP, FC1, FC2, FULL, PROJECTION, QKV, SLIDING, Family, HFConfig
from megalite.hf.rope import rope_keys

# Fields of layer specs that may differ in an export: the adapter adds zero biases and sinks, repeats KV heads and
# permutes rotary channels, and dropout does not change what the weights compute.
_CONVERTED_FIELDS = ("bias", "qkv_bias", "output_bias", "softmax_type", "kv_heads", "interleaved", "dropout")
_ACTIVATION_NAMES = {
    "swiglu": "--swiglu",
    "geglu": "--geglu",
    "quick_geglu": "--quick-geglu",
    "squared_relu": "--squared-relu",
    "gelu": "GELU",
    "gelu_tanh": "GELU",
}


def fitting_families(config: ModelConfig, name: str | None) -> list[Family]:
    """Return the named family, or else all that can express the model, those with the fewest biases first."""
    if name:
        candidates = [FAMILIES[name]]
    elif config.multi_latent_attention:
        candidates = [family for family in FAMILIES.values() if "multi_latent_attention" in family.flags]
    else:
        candidates = [family for family in FAMILIES.values() if family.has_experts == bool(config.expert_layers)]
    mismatches = {}
    for family in candidates:
        reasons = list(_mismatches(family, config)) or list(_lost_settings(family, config))
        mismatches[family.name] = "; it ".join(reasons)
    fitting = [family for family in candidates if not mismatches[family.name]]
    if not fitting:
        refuse([f"{kind} cannot express this model: it {reasons}" for kind, reasons in mismatches.items()])

    def num_biases(family: Family) -> int:
        return len([linear for linear in family.biases if family.has_bias(linear, _bias_keys(family, config))])

    return sorted([family for family in fitting if not family.last_resort] or fitting, key=num_biases)


def _mismatches(family: Family, config: ModelConfig) -> Iterator[str]:
    """Yield each reason why the family cannot express the model, as the end of a sentence about the family."""
    if config.normalization != family.normalization:
        yield f"has no {config.normalization}"
    if config.activation not in family.activations.values():
        yield f"has no {_ACTIVATION_NAMES[config.activation]}"

    if config.multi_latent_attention != ("multi_latent_attention" in family.flags):
        yield "has no --multi-latent-attention" if config.multi_latent_attention else "needs --multi-latent-attention"
        return

    if family.rope != bool(config.rotary_channels):  # no positions at all become learned ones that are zero
        yield "needs rotary positions" if family.rope else "has no rotary positions"
    elif family.rope:
        if config.positions == "learned_absolute":
            yield "has no learned positions"
        rotates_part = config.rotary_channels != config.head_size and not config.multi_latent_attention
        if rotates_part and "partial_rotary_factor" not in family.defaults:
            yield "has no --rotary-percent"
        if config.use_rope_scaling and config.rotary_seq_len_interpolation_factor not in (None, 1):
            yield "cannot join --use-rope-scaling with --rotary-seq-len-interpolation-factor"

    if config.expert_layers and family.has_experts:
        yield from _expert_mismatches(family, config)
    elif config.expert_layers:
        yield "has no --num-experts"
    elif family.has_experts and family.needs_experts:
        yield "needs --num-experts"

    if isinstance(family.qk_norm, bool) and config.qk_layernorm != family.qk_norm:
        yield "needs --qk-layernorm" if family.qk_norm else "has no --qk-layernorm"
    without_bias = dict.fromkeys(
        linear.split(".")[1] for linear in _linears_with_bias(config) if linear not in family.biases
    )
    if without_bias:
        yield f"has no bias in {', '.join(without_bias)}"
    windows = {config.window(layer) for layer in range(config.num_layers)}
    if family.sliding_window == "none" and windows != {None}:
        yield "has no --window-size"
    elif family.sliding_window == "all layers" and len(windows) > 1:
        yield "has no --window-attn-skip-freq"
    has_head_size = "kv_channels" in family.keys or config.multi_latent_attention
    if not has_head_size and config.num_attention_heads * config.head_size != config.hidden_size:
        yield "has no --kv-channels other than hidden / heads"
    elif family.heads_divide_hidden and config.hidden_size % config.num_attention_heads:
        yield "needs a number of heads that divides --hidden-size"


def _expert_mismatches(family: Family, config: ModelConfig) -> Iterator[str]:
    if family.has_sigmoid_routing:
        yield from _sigmoid_routing_mismatches(config)
        return
    if config.moe_shared_expert_intermediate_size:
        yield "has no --moe-shared-expert-intermediate-size"
    if config.moe_router_score_function != "softmax":
        yield f"has no --moe-router-score-function {config.moe_router_score_function}"
    if config.moe_router_enable_expert_bias:
        yield "has no --moe-router-enable-expert-bias"
    if config.moe_router_group_topk not in (None, config.moe_router_num_groups):
        yield "has no --moe-router-group-topk"
    if config.moe_router_pre_softmax and "norm_topk_prob" not in family.defaults:
        yield "has no --moe-router-pre-softmax"
    if len(config.expert_layers) < config.num_layers and "decoder_sparse_step" not in family.defaults:
        yield "has no dense layers (--moe-layer-freq)"


def _sigmoid_routing_mismatches(config: ModelConfig) -> Iterator[str]:
    shared_width = config.moe_shared_expert_intermediate_size
    if config.moe_router_score_function != "sigmoid":
        yield "needs --moe-router-score-function sigmoid"
    if not shared_width or shared_width % config.expert_size:
        yield "needs a --moe-shared-expert-intermediate-size that is a multiple of an expert's width"
    if shared_width and config.moe_shared_expert_gate:
        yield "has no --moe-shared-expert-gate"
    if config.moe_router_group_topk not in (None, config.moe_router_num_groups) and config.group_score_topk != 2:
        yield "needs --moe-router-group-score-topk 2"
    if config.expert_layers != list(range(config.expert_layers[0], config.num_layers)):
        yield "has dense layers only at the start (--moe-layer-freq)"


def _lost_settings(family: Family, config: ModelConfig) -> Iterator[str]:
    """Export the config and import it again. So a family needs no list of the variants that it lacks."""
    try:
        imported = from_hf_config(to_hf_config(family, config, vocab_size=1, seq_length=1)).config
    except UserError as error:
        yield f"would be refused on import: {error}"
        return
    for (name, ours), theirs in zip(_variants(config).items(), _variants(imported).values(), strict=True):
        if is_same(ours, theirs):
            continue
        if not theirs:
            yield f"has no {name}"
        else:
            yield f"needs {name}" if theirs is True else f"needs {name} {theirs}"


def _variants(config: ModelConfig) -> dict[str, object]:
    """Return the settings that `_mismatches` does not compare, by their flags."""
    ropes = [rope_of_layer(config, layer) for layer in range(config.num_layers)]
    has_window = any(config.window(layer) for layer in range(config.num_layers))
    windowed = rope_spec(config, windowed=True) if has_window else config.rope
    is_gated = config.activation in GATED_ACTIVATIONS
    has_latent_norms = config.multi_latent_attention and config.qk_layernorm
    return {
        "--norm-placement": config.norm_placement,
        "--qk-layernorm-across-heads": config.qk_layernorm and config.qk_layernorm_across_heads,
        "--attention-output-gate": config.attention_output_gate,
        "--softmax-type with sinks": config.softmax_type != "vanilla",
        "--attention-latent-norm-epsilon": has_latent_norms
        and (config.attention_latent_norm_epsilon or config.norm_epsilon),
        "--embedding-multiplier": float(config.embedding_scale),
        "--attention-multiplier": softmax_scale(config),
        "--residual-multiplier": config.residual_multiplier,
        "--logit-multiplier": float(config.logit_scale),
        "--final-logit-softcapping": config.final_logit_softcapping,
        "--activation-func-clamp-value": is_gated and config.activation_func_clamp_value,
        "--glu-linear-offset": is_gated and config.glu_linear_offset,
        "--no-rope-freq": bool(config.rope) and None in ropes,
        "rotary settings of its own for layers with a window": windowed != config.rope,
    }


def to_hf_config(family: Family, config: ModelConfig, vocab_size: int, seq_length: int | None) -> HFConfig:
    """Return the config.json of a model, in one of its `fitting_families`."""
    values = dataclasses.asdict(config) | {
        "ffn_hidden_size": config.ffn_size,
        "moe_ffn_hidden_size": config.expert_size,
        "num_experts": config.num_experts or config.moe_router_topk,  # a family may ask for these in a dense model
        "moe_router_topk_scaling_factor": config.moe_router_topk_scaling_factor or 1.0,
        "embedding_multiplier": config.embedding_scale,
        "attention_multiplier": softmax_scale(config),
        "activation_func_clamp_value": config.activation_func_clamp_value or family.defaults.get("swiglu_limit"),
        "kv_channels": config.head_size,
        "num_query_groups": config.kv_heads,
        "max_position_embeddings": config.max_position_embeddings or seq_length,
    }
    activations = [hf_name for hf_name, name in family.activations.items() if name == config.activation]
    hf_config = {
        "architectures": [family.architecture],
        "model_type": family.name,
        "vocab_size": vocab_size,
        "pad_token_id": None,  # or a family's default might lie outside the vocabulary
        **{key: values[field] for field, key in family.keys.items()},
        family.activation_key: activations[0],
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        **family.fixed,
        **_bias_keys(family, config),
        **_sliding_window_keys(family, config),
        **family.write(config),
    }
    if isinstance(family.qk_norm, str):
        hf_config[family.qk_norm] = config.qk_layernorm
    if family.has_experts:
        hf_config |= _sigmoid_routing_keys(config) if family.has_sigmoid_routing else _expert_keys(family, config)
    if family.has_mtp:
        depths = config.mtp_num_layers
        hf_config["num_nextn_predict_layers"] = min(depths, 1) if config.mtp_use_repeated_layer else depths
    if family.rope:
        hf_config |= rope_keys(family, config)
    return hf_config | {key: values[field] for field, key in family.export_only_keys.items()}


def check_same_layers(config: ModelConfig, exported: HFModel) -> None:
    """Refuse an export that would lose a field of a layer spec, as of a variant that no family knows yet."""
    difference = first_difference(config.layer_specs, exported.config.layer_specs, ignoring=_CONVERTED_FIELDS)
    if difference:
        raise UserError(f"{exported.family.name} cannot express this model: {difference}")


def _linears_with_bias(config: ModelConfig) -> tuple[str, ...]:
    if config.disable_bias_linear:
        return (QKV,) if config.add_qkv_bias else ()
    dense = (FC1, FC2) if len(config.expert_layers) < config.num_layers else ()
    experts = (EXPERTS_UP, EXPERTS_DOWN) if config.expert_layers else ()
    return (QKV, PROJECTION, *dense, *experts)


def _bias_keys(family: Family, config: ModelConfig) -> HFConfig:
    needed = {family.biases[linear] for linear in _linears_with_bias(config)}
    return {key: key in needed for key in family.biases.values() if isinstance(key, str)}


def _sliding_window_keys(family: Family, config: ModelConfig) -> HFConfig:
    windows = [config.window(layer) for layer in range(config.num_layers)]
    size = max(filter(None, windows), default=None)
    all_keys = {
        "use_sliding_window": size is not None,
        "sliding_window": size,
        "max_window_layers": windows.index(size) if size else config.num_layers,
    }
    keys: HFConfig = {key: value for key, value in all_keys.items() if key in family.defaults}
    if family.sliding_window == "any layers":
        if size is None and "use_sliding_window" not in family.defaults:  # the model makes a mask of it in any case
            keys["sliding_window"] = family.defaults["sliding_window"]
        keys["layer_types"] = [SLIDING if window else FULL for window in windows]
    return keys


def _sigmoid_routing_keys(config: ModelConfig) -> HFConfig:
    top_groups = config.moe_router_group_topk if config.expert_layers else None
    return {
        "first_k_dense_replace": config.num_layers - len(config.expert_layers),
        "n_shared_experts": (config.moe_shared_expert_intermediate_size or 0) // config.expert_size,
        "norm_topk_prob": config.normalizes_sigmoid_scores,
        "n_group": config.moe_router_num_groups if top_groups else 1,
        "topk_group": top_groups or 1,
    }


def _expert_keys(family: Family, config: ModelConfig) -> HFConfig:
    losses = zip(config.moe_router_load_balancing_type, config.moe_aux_loss_coeff, strict=False)
    total = sum(coefficient for kind, coefficient in losses if kind.endswith("aux_loss"))
    # The inverse of the scaling in `_ConfigReader.experts`.
    keys: HFConfig = {"router_aux_loss_coef": total * len(config.expert_layers) / config.moe_router_topk}
    if "norm_topk_prob" in family.defaults:
        keys["norm_topk_prob"] = not config.moe_router_pre_softmax
    if "decoder_sparse_step" in family.defaults:
        keys["decoder_sparse_step"] = 1
        keys["mlp_only_layers"] = [layer for layer in range(config.num_layers) if layer not in config.expert_layers]
    return keys
