"""From a config.json, of transformers 4 or 5, to the ModelConfig that computes the same function."""

import dataclasses
import json

from megalite.config.flags import build, refuse, syntax_of
from megalite.config.job import FIELDS
from megalite.config.layer_spec import GATED_ACTIVATIONS
from megalite.config.model import ModelConfig
from megalite.errors import UserError
from megalite.hf.families import FAMILIES
from megalite.hf.family import FULL, QKV, SLIDING, ConfigValues, Family, Flags, HFConfig
from megalite.hf.rope import read_rope

# Null follows from other sizes or turns something off, here as there.
_NULLABLE_KEYS = ("n_inner", "num_key_value_heads", "head_dim", "q_lora_rank", "final_logit_softcapping")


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
    flags = reader.sizes() | reader.layer() | family.flags | family.read(reader)
    if family.rope:
        flags |= read_rope(reader, family)
    if family.sliding_window != "none":
        flags |= reader.sliding_window(flags["num_layers"])
    if family.has_experts:
        read_experts = reader.sigmoid_routing if family.has_sigmoid_routing else reader.experts
        flags |= read_experts(flags["num_layers"], flags["moe_router_topk"])
    if family.has_mtp:
        flags["mtp_num_layers"] = reader.count("num_nextn_predict_layers")
    refuse(reader.problems)
    config = build(ModelConfig, flags)
    refuse([f"config.json gives flags that megalite refuses: {problem}" for problem in config.problems()])
    return HFModel(family, reader.hf_config, config)


class _ConfigReader(ConfigValues):
    """Each method returns some fields of ModelConfig, and adds to `problems`."""

    def __init__(self, family: Family, hf_config: HFConfig) -> None:
        super().__init__(hf_config)
        self.family = family

    def check_supported(self) -> None:
        hf_config = self.hf_config
        for key, value in {**self.family.fixed, "is_causal": True}.items():
            given = hf_config.get(key, value)
            if (bool(given) if isinstance(value, bool) else given) != value:
                self.refuse(key, hf_config[key], f"megalite computes only {json.dumps(value)}")
        if hf_config.get("quantization_config"):
            self.problems.append("config.json has a quantization_config; convert the model's unquantised weights")
        if isinstance(hf_config.get("auto_map"), dict) and "AutoModelForCausalLM" in hf_config["auto_map"]:
            self.problems.append(
                "config.json has an auto_map, so the model comes with code of its own; "
                f"if {self.family.architecture} computes the same, remove that key"
            )

    def sizes(self) -> Flags:
        flags: Flags = {"hidden_dropout": 0.0}
        for field, key in {**self.family.keys, "padded_vocab_size": "vocab_size"}.items():
            value = self.hf_config.get(key)
            if field in ("hidden_dropout", "attention_dropout", "init_method_std"):
                flags[field] = self.positive(key, value, float) if value else 0.0
            elif value is not None or key not in _NULLABLE_KEYS:
                flags[field] = self.positive(key, value, syntax_of(FIELDS[field]).kind)
        num_groups = flags.pop("num_query_groups", flags["num_attention_heads"])
        if num_groups != flags["num_attention_heads"]:
            flags |= {"group_query_attention": True, "num_query_groups": num_groups}
        return flags

    def layer(self) -> Flags:
        family = self.family
        qk_norm = family.qk_norm
        hf_activation = self.hf_config[family.activation_key]
        activation = family.activations.get(str(hf_activation))
        if activation is None:
            self.refuse(family.activation_key, hf_activation, f"megalite has {', '.join(family.activations)}")
        has_biases = any(family.has_bias(linear, self.hf_config) for linear in family.biases if linear != QKV)
        return {
            "normalization": family.normalization,
            "qk_layernorm": bool(self.hf_config.get(qk_norm)) if isinstance(qk_norm, str) else qk_norm,
            **{name: activation == name for name in (*GATED_ACTIVATIONS, "squared_relu")},
            "no_bias_gelu_fusion": activation == "gelu",
            "disable_bias_linear": not has_biases,
            "add_qkv_bias": not has_biases and family.has_bias(QKV, self.hf_config),
            "untie_embeddings_and_output_weights": not self.hf_config["tie_word_embeddings"],
        }

    def sliding_window(self, num_layers: int) -> Flags:
        hf_config = self.hf_config
        switched_off = "use_sliding_window" in self.family.defaults and not hf_config["use_sliding_window"]
        if switched_off or hf_config["sliding_window"] is None:
            return {}
        per_layer = self.family.sliding_window == "any layers"
        implied_types = [SLIDING if self.family.has_window_by_default(self, n) else FULL for n in range(num_layers)]
        types = hf_config.get("layer_types") or implied_types
        allowed = [FULL, SLIDING] if per_layer else [SLIDING]
        if not isinstance(types, list) or len(types) != num_layers or any(kind not in allowed for kind in types):
            self.refuse("layer_types", types, f"expected {' or '.join(allowed)} for each of {num_layers} layers")
            return {}
        size = self.positive("sliding_window", hf_config["sliding_window"], int)
        pattern = [int(kind == SLIDING) for kind in types]
        if not any(pattern):
            return {}
        return {"window_size": f"{size - 1},0", "window_attn_skip_freq": None if all(pattern) else str(pattern)}

    def experts(self, num_layers: int, topk: int) -> Flags:
        hf_config = self.hf_config
        pattern = [1] * num_layers
        if "decoder_sparse_step" in self.family.defaults:
            step = self.positive("decoder_sparse_step", hf_config["decoder_sparse_step"], int)
            dense = hf_config.get("mlp_only_layers") or []
            if not isinstance(dense, list):
                self.refuse("mlp_only_layers", dense, "expected a list of layers")
                return {}
            pattern = [int((layer + 1) % step == 0 and layer not in dense) for layer in range(num_layers)]
            if not any(pattern):
                self.refuse("mlp_only_layers", dense, "no layer has experts, so give it a dense model_type")
                return {}
        coefficient = hf_config.get("router_aux_loss_coef", 0.001)
        coefficient = self.positive("router_aux_loss_coef", coefficient, float) if coefficient else 0.0
        return {
            "moe_layer_freq": "1" if all(pattern) else str(pattern),
            "moe_router_pre_softmax": "norm_topk_prob" in self.family.defaults and not hf_config["norm_topk_prob"],
            "moe_router_load_balancing_type": ("aux_loss",),
            # Under an even load, the loss of transformers is k for the whole model, and megalite's is 1 for each layer.
            "moe_aux_loss_coeff": (coefficient * topk / sum(pattern),),
        }

    def sigmoid_routing(self, num_layers: int, topk: int) -> Flags:
        dense_layers = min(self.count("first_k_dense_replace"), num_layers)
        if dense_layers == num_layers:
            return {"num_experts": None}
        normalizes = bool(self.hf_config["norm_topk_prob"])
        if normalizes and topk == 1:
            self.refuse("norm_topk_prob", True, "with one expert for each token, its weight would always be 1")
        shared_width = self.count("n_shared_experts") * self.number("moe_intermediate_size", int)
        flags = {
            "moe_layer_freq": f"[0]*{dense_layers}+[1]*{num_layers - dense_layers}",
            "moe_router_score_function": "sigmoid",
            "moe_router_topk_normalization": normalizes,
            "moe_router_enable_expert_bias": True,
            "moe_router_load_balancing_type": ("none",),
            "moe_shared_expert_intermediate_size": shared_width or None,
        }
        groups = self.count("n_group")
        top_groups = self.count("topk_group")
        if top_groups == groups:
            return flags
        flags |= {"moe_router_num_groups": groups, "moe_router_group_topk": top_groups}
        # transformers scores a group by its best two.
        return flags if top_groups and topk // top_groups == 2 else flags | {"moe_router_group_score_topk": 2}
