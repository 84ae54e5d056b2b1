"""A config.json to a ModelConfig, and back. Configs of transformers 4 and 5 are read, and both read what is written."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from megalite.config.flags import build, refuse
from megalite.config.layer_spec import first_difference
from megalite.config.model import ModelConfig
from megalite.errors import UserError
from megalite.hf.families import FAMILIES, FC1, FC2, PROJECTION, QKV, Family, HFConfig

# The constants of --use-rope-scaling.
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_NULLABLE_KEYS = ("n_inner", "num_key_value_heads", "head_dim")  # null follows from other sizes, here as there
# Fields of layer specs that may differ in an export: the adapter adds zero biases, repeats KV heads and permutes rotary
# channels, and dropout does not change what the weights compute.
_CONVERTED_FIELDS = ("bias", "qkv_bias", "output_bias", "kv_heads", "interleaved", "dropout")
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_ACTIVATION_NAMES = {"swiglu": "--swiglu", "squared_relu": "--squared-relu", "gelu": "GELU", "gelu_tanh": "GELU"}


@dataclasses.dataclass(frozen=True)
class HFModel:
    """A model's config.json, and the ModelConfig that computes the same function."""

    family: Family
    hf_config: HFConfig  # with the family's defaults filled in
    config: ModelConfig

    @property
    def vocab_size(self) -> int:
        return self.hf_config["vocab_size"]


def from_hf_config(hf_config: HFConfig) -> HFModel:
    """Translate a config.json. What megalite cannot compute is refused, with every reason."""
    model_type = str(hf_config.get("model_type"))
    if model_type not in FAMILIES:
        raise UserError(f"config.json has the model_type {model_type}; megalite converts {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    aliased = {key: hf_config[alias] for alias, key in family.key_aliases.items() if alias in hf_config}
    reader = _ConfigReader(family, family.defaults | hf_config | aliased)
    reader.check_supported()
    flags = reader.sizes() | reader.layer()
    if family.rope:
        flags |= reader.rope()
    if family.sliding_window != "none":
        flags |= reader.sliding_window(flags["num_layers"])
    if family.has_experts:
        flags |= reader.experts(flags["num_layers"], flags["moe_router_topk"])
    refuse(reader.problems)
    config = build(ModelConfig, flags)
    refuse([f"config.json gives flags that megalite refuses: {problem}" for problem in config.problems()])
    return HFModel(family, reader.hf_config, config)


class _ConfigReader:
    """Each method returns some fields of ModelConfig, and adds to `problems`."""

    def __init__(self, family: Family, hf_config: HFConfig) -> None:
        self.family = family
        self.hf_config = hf_config
        self.problems: list[str] = []

    def check_supported(self) -> None:
        hf_config = self.hf_config
        for key, value in {**self.family.fixed, "is_causal": True}.items():
            if bool(hf_config.get(key, value)) != value:
                self._refuse(key, hf_config[key], f"megalite computes only {json.dumps(value)}")
        if hf_config.get("quantization_config"):
            self.problems.append("config.json has a quantization_config; convert the model's unquantised weights")
        if isinstance(hf_config.get("auto_map"), dict) and "AutoModelForCausalLM" in hf_config["auto_map"]:
            self.problems.append(
                "config.json has an auto_map, so the model comes with code of its own; "
                f"if {self.family.architecture} computes the same, remove that key"
            )

    def sizes(self) -> dict[str, Any]:
        flags: dict[str, Any] = {"hidden_dropout": 0.0}
        for field, key in {**self.family.keys, "padded_vocab_size": "vocab_size"}.items():
            value = self.hf_config.get(key)
            if field in ("hidden_dropout", "attention_dropout", "init_method_std"):
                flags[field] = self._positive(key, value, float) if value else 0.0
            elif value is not None or key not in _NULLABLE_KEYS:
                flags[field] = self._positive(key, value, float if field == "norm_epsilon" else int)
        num_groups = flags.pop("num_query_groups", flags["num_attention_heads"])
        if num_groups != flags["num_attention_heads"]:
            flags |= {"group_query_attention": True, "num_query_groups": num_groups}
        return flags

    def layer(self) -> dict[str, Any]:
        family = self.family
        hf_activation = self.hf_config[family.activation_key]
        activation = family.activations.get(str(hf_activation))
        if activation is None:
            self._refuse(family.activation_key, hf_activation, f"megalite has {', '.join(family.activations)}")
        has_biases = any(family.has_bias(linear, self.hf_config) for linear in (PROJECTION, FC1, FC2))
        return {
            "normalization": family.normalization,
            "qk_layernorm": family.qk_norm,
            "swiglu": activation == "swiglu",
            "squared_relu": activation == "squared_relu",
            "no_bias_gelu_fusion": activation == "gelu",
            "disable_bias_linear": not has_biases,
            "add_qkv_bias": not has_biases and family.has_bias(QKV, self.hf_config),
            "untie_embeddings_and_output_weights": not self.hf_config["tie_word_embeddings"],
        }

    def rope(self) -> dict[str, Any]:
        hf_config = self.hf_config
        rope = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            self._refuse("rope_parameters", rope, "megalite has one set of them for all layers")
            return {}
        rope = {key: hf_config[key] for key in ("rope_theta", "partial_rotary_factor") if key in hf_config} | rope
        base = self._positive("rope_theta", rope.get("rope_theta", 10000.0), float)
        flags = {"position_embedding_type": "rope", "rotary_base": base}
        fraction = rope.get("partial_rotary_factor")
        if fraction not in (None, 1):
            self._refuse("partial_rotary_factor", fraction, f"{self.family.name} is defined only for whole heads")
        rope_type = rope.get("rope_type", rope.get("type", "default"))
        if rope_type == "linear":
            flags["rotary_seq_len_interpolation_factor"] = self._positive("a rope factor", rope.get("factor"), float)
        elif rope_type == "llama3":
            flags["use_rope_scaling"] = True
            flags["rope_scaling_factor"] = self._positive("a rope factor", rope.get("factor"), float)
            original = "original_max_position_embeddings"
            rope[original] = hf_config.get(original, rope.get(original, hf_config["max_position_embeddings"]))
            for key, value in _LLAMA3_ROPE.items():
                if rope.get(key) != value:
                    self._refuse(key, rope.get(key), f"--use-rope-scaling has {value}")
        elif rope_type != "default":
            self._refuse("rope_type", rope_type, "megalite has default, linear and llama3")
        return flags

    def sliding_window(self, num_layers: int) -> dict[str, Any]:
        hf_config = self.hf_config
        switched_off = "use_sliding_window" in self.family.defaults and not hf_config["use_sliding_window"]
        if switched_off or hf_config["sliding_window"] is None:
            return {}
        per_layer = self.family.sliding_window == "any layers"
        first_sliding = 0
        if per_layer and hf_config["max_window_layers"]:
            first_sliding = self._positive("max_window_layers", hf_config["max_window_layers"], int)
        implied_types = [_FULL if layer < first_sliding else _SLIDING for layer in range(num_layers)]
        types = hf_config.get("layer_types") or implied_types
        allowed = [_FULL, _SLIDING] if per_layer else [_SLIDING]
        if not isinstance(types, list) or len(types) != num_layers or any(kind not in allowed for kind in types):
            self._refuse("layer_types", types, f"expected {' or '.join(allowed)} for each of {num_layers} layers")
            return {}
        size = self._positive("sliding_window", hf_config["sliding_window"], int)
        pattern = [int(kind == _SLIDING) for kind in types]
        if not any(pattern):
            return {}
        return {"window_size": f"{size - 1},0", "window_attn_skip_freq": None if all(pattern) else str(pattern)}

    def experts(self, num_layers: int, topk: int) -> dict[str, Any]:
        hf_config = self.hf_config
        pattern = [1] * num_layers
        if "decoder_sparse_step" in self.family.defaults:
            step = self._positive("decoder_sparse_step", hf_config["decoder_sparse_step"], int)
            dense = hf_config.get("mlp_only_layers") or []
            if not isinstance(dense, list):
                self._refuse("mlp_only_layers", dense, "expected a list of layers")
                return {}
            pattern = [int((layer + 1) % step == 0 and layer not in dense) for layer in range(num_layers)]
            if not any(pattern):
                self._refuse("mlp_only_layers", dense, "no layer has experts, so give it a dense model_type")
                return {}
        coefficient = hf_config.get("router_aux_loss_coef", 0.001)
        coefficient = self._positive("router_aux_loss_coef", coefficient, float) if coefficient else 0.0
        return {
            "moe_layer_freq": "1" if all(pattern) else str(pattern),
            "moe_router_pre_softmax": "norm_topk_prob" in self.family.defaults and not hf_config["norm_topk_prob"],
            "moe_router_load_balancing_type": ("aux_loss",),
            # Under an even load, the loss of transformers is k for the whole model, and megalite's is 1 for each layer.
            "moe_aux_loss_coeff": (coefficient * topk / sum(pattern),),
        }

    def _positive(self, key: str, value: Any, kind: type) -> Any:
        """Return `value` as an int or a float. A bad value is noted and replaced by 1, so that reading goes on."""
        if type(value) in (int, kind) and 0 < value < math.inf:
            return kind(value)
        self._refuse(key, value, "expected a whole number above 0" if kind is int else "expected a number above 0")
        return 1

    def _refuse(self, key: str, value: Any, reason: str) -> None:
        self.problems.append(f"config.json has {key} {json.dumps(value)[:80]}; {reason}")


def fitting_families(config: ModelConfig, name: str | None) -> list[Family]:
    """Return the named family, or else all that can express the model, those with the fewest biases first."""
    if name:
        candidates = [FAMILIES[name]]
    else:
        candidates = [family for family in FAMILIES.values() if family.has_experts == bool(config.expert_layers)]
    mismatches = {family.name: "; it ".join(_mismatches(family, config)) for family in candidates}
    fitting = [family for family in candidates if not mismatches[family.name]]
    if not fitting:
        refuse([f"{kind} cannot express this model: it {reasons}" for kind, reasons in mismatches.items()])

    def num_biases(family: Family) -> int:
        return len([linear for linear in family.biases if family.has_bias(linear, _bias_keys(family, config))])

    return sorted(fitting, key=num_biases)


def _mismatches(family: Family, config: ModelConfig) -> Iterator[str]:
    """Yield each reason why the family cannot express the model, as the end of a sentence about the family."""
    if config.normalization != family.normalization:
        yield f"has no {config.normalization}"
    if config.activation not in family.activations.values():
        yield f"has no {_ACTIVATION_NAMES[config.activation]}"

    if family.rope != (config.positions == "rope"):  # no positions at all become learned ones that are zero
        yield "needs rotary positions" if family.rope else "has no rotary positions"
    elif family.rope:
        if config.rotary_channels != config.head_size:
            yield "has no --rotary-percent"
        if config.use_rope_scaling and config.rotary_seq_len_interpolation_factor not in (None, 1):
            yield "cannot join --use-rope-scaling with --rotary-seq-len-interpolation-factor"

    if family.has_experts != bool(config.expert_layers):
        yield "needs --num-experts" if family.has_experts else "has no --num-experts"
    elif family.has_experts:
        yield from _expert_mismatches(family, config)

    if config.qk_layernorm != family.qk_norm:
        yield "needs --qk-layernorm" if family.qk_norm else "has no --qk-layernorm"
    without_bias = [linear.split(".")[1] for linear in _linears_with_bias(config) if linear not in family.biases]
    if without_bias:
        yield f"has no bias in {', '.join(without_bias)}"
    windows = {config.window(layer) for layer in range(config.num_layers)}
    if family.sliding_window == "none" and windows != {None}:
        yield "has no --window-size"
    elif family.sliding_window == "all layers" and len(windows) > 1:
        yield "has no --window-attn-skip-freq"
    if "kv_channels" not in family.keys and config.num_attention_heads * config.head_size != config.hidden_size:
        yield "has no --kv-channels other than hidden / heads"
    elif family.heads_divide_hidden and config.hidden_size % config.num_attention_heads:
        yield "needs a number of heads that divides --hidden-size"


def _expert_mismatches(family: Family, config: ModelConfig) -> Iterator[str]:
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


def to_hf_config(family: Family, config: ModelConfig, vocab_size: int, seq_length: int | None) -> HFConfig:
    """Return the config.json of a model, in one of its `fitting_families`."""
    values = dataclasses.asdict(config) | {
        "ffn_hidden_size": config.ffn_size,
        "moe_ffn_hidden_size": config.expert_size,
        "kv_channels": config.head_size,
        "num_query_groups": config.kv_heads,
        "max_position_embeddings": config.max_position_embeddings or seq_length,
    }
    activations = [hf_name for hf_name, name in family.activations.items() if name == config.activation]
    hf_config = {
        "architectures": [family.architecture],
        "model_type": family.name,
        "vocab_size": vocab_size,
        **{key: values[field] for field, key in family.keys.items()},
        family.activation_key: activations[0],
        "tie_word_embeddings": not config.untie_embeddings_and_output_weights,
        **family.fixed,
        **_bias_keys(family, config),
        **_sliding_window_keys(family, config),
    }
    if family.has_experts:
        hf_config |= _expert_keys(family, config)
    if family.rope:
        hf_config |= _rope_keys(config)
    return hf_config | {key: values[field] for field, key in family.export_only_keys.items()}


def check_same_layers(config: ModelConfig, exported: HFModel) -> None:
    """Refuse an export that would lose a field of a layer spec, as of a variant that no family knows yet."""
    difference = first_difference(config.layer_specs, exported.config.layer_specs, ignoring=_CONVERTED_FIELDS)
    if difference:
        raise UserError(f"{exported.family.name} cannot express this model: {difference}")


def _linears_with_bias(config: ModelConfig) -> tuple[str, ...]:
    if config.disable_bias_linear:
        return (QKV,) if config.add_qkv_bias else ()
    return (QKV, PROJECTION, FC1, FC2)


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
        keys["layer_types"] = [_SLIDING if window else _FULL for window in windows]
    return keys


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


def _rope_keys(config: ModelConfig) -> HFConfig:
    """Return the keys of transformers 4, which 5 reads too. 4 would silently ignore 5's rope_parameters."""
    scaling: HFConfig | None = None
    if config.use_rope_scaling:
        scaling = {"rope_type": "llama3", "factor": float(config.rope_scaling_factor), **_LLAMA3_ROPE}
    elif config.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(config.rotary_seq_len_interpolation_factor)}
    return {"rope_theta": float(config.rotary_base), "rope_scaling": scaling}
