"""From a config.json, of transformers 4 or 5, to megalite's flags."""

import dataclasses
import json
import math
from typing import Any

from megalite.config.flags import build, refuse
from megalite.config.model import ModelConfig
from megalite.errors import UserError
from megalite.hf.families import FAMILIES, FC1, FC2, LLAMA3_ROPE, MIXTRAL, PROJECTION, QKV, Family, Settings

_DERIVED_KEYS = ("n_inner", "num_key_value_heads", "head_dim")  # null follows from other sizes, as our flags do


@dataclasses.dataclass(frozen=True)
class HFModel:
    """A model as `transformers` sees it, and the flags that compute the same function."""

    family: Family
    settings: Settings
    config: ModelConfig

    @property
    def vocab_size(self) -> int:
        return self.settings["vocab_size"]


def read_config(settings: Settings) -> HFModel:
    """What megalite cannot compute is refused, with every reason."""
    if (kind := str(settings.get("model_type"))) not in FAMILIES:
        raise UserError(f"config.json has the model_type {kind}; megalite converts {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    aliased = {key: settings[alias] for alias, key in family.aliases.items() if alias in settings}
    reader = _Reader(family, {**family.defaults, **settings, **aliased})
    reader.check()
    flags = reader.sizes() | reader.parts() | (reader.rotary() if family.rotary else {})
    flags |= reader.windows(flags["num_layers"])
    flags |= reader.experts(flags["num_layers"], flags["moe_router_topk"]) if family.has_experts else {}
    refuse(reader.problems)
    config = build(ModelConfig, flags)
    refuse([f"config.json gives flags that megalite refuses: {problem}" for problem in config.problems()])
    return HFModel(family, reader.settings, config)


class _Reader:
    """Each method gives some flags, and adds to `problems`."""

    def __init__(self, family: Family, settings: Settings) -> None:
        self.family, self.settings = family, settings
        self.problems: list[str] = []

    def check(self) -> None:
        settings = self.settings
        for key, value in {**self.family.fixed, "is_causal": True}.items():
            if bool(settings.get(key, value)) != value:
                self._refuse(key, settings[key], f"megalite computes only {json.dumps(value)}")
        if settings.get("quantization_config"):
            self.problems.append("config.json has a quantization_config; convert the model's unquantised weights")
        if isinstance(settings.get("auto_map"), dict) and "AutoModelForCausalLM" in settings["auto_map"]:
            self.problems.append(
                "config.json has an auto_map, so the model comes with code of its own; "
                f"if {self.family.architecture} computes the same, remove that key"
            )

    def sizes(self) -> dict[str, Any]:
        flags: dict[str, Any] = {"hidden_dropout": 0.0}
        for field, key in {**self.family.keys, "padded_vocab_size": "vocab_size"}.items():
            value = self.settings.get(key)
            if value is None and key in _DERIVED_KEYS:
                continue
            if field.endswith("dropout") or field == "init_method_std":
                flags[field] = self._number(key, value, float) if value else 0.0
            else:
                flags[field] = self._number(key, value, float if field == "norm_epsilon" else int)
        heads = flags["num_attention_heads"]
        groups = flags.pop("num_query_groups", heads)
        return flags | ({} if groups == heads else {"group_query_attention": True, "num_query_groups": groups})

    def parts(self) -> dict[str, Any]:
        family, settings = self.family, self.settings
        named = settings[family.activation_key]
        if (activation := family.activations.get(str(named))) is None:
            self._refuse(family.activation_key, named, f"megalite has {', '.join(family.activations)}")
        biased = any(family.has_bias(linear, settings) for linear in (PROJECTION, FC1, FC2))
        return {
            "normalization": family.normalization,
            "qk_layernorm": family.qk_norm,
            "swiglu": activation == "swiglu",
            "squared_relu": activation == "squared_relu",
            "no_bias_gelu_fusion": activation == "gelu",
            "disable_bias_linear": not biased,
            "add_qkv_bias": not biased and family.has_bias(QKV, settings),
            "untie_embeddings_and_output_weights": not settings["tie_word_embeddings"],
        }

    def rotary(self) -> dict[str, Any]:
        settings = self.settings
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            self._refuse("rope_parameters", rope, "megalite has one set of them for all layers")
            return {}
        rope = {key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings} | rope
        base = self._number("rope_theta", rope.get("rope_theta", 10000.0), float)
        flags = {"position_embedding_type": "rope", "rotary_base": base}
        if (share := rope.get("partial_rotary_factor")) not in (None, 1):
            self._refuse("partial_rotary_factor", share, f"{self.family.name} is defined only for whole heads")
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind == "linear":
            flags["rotary_seq_len_interpolation_factor"] = self._number("a rope factor", rope.get("factor"), float)
        elif kind == "llama3":
            factor = self._number("a rope factor", rope.get("factor"), float)
            flags |= {"use_rope_scaling": True, "rope_scaling_factor": factor}
            original = "original_max_position_embeddings"
            rope[original] = settings.get(original, rope.get(original, settings["max_position_embeddings"]))
            for key, value in LLAMA3_ROPE.items():
                if rope.get(key) != value:
                    self._refuse(key, rope.get(key), f"--use-rope-scaling has {value}")
        elif kind != "default":
            self._refuse("rope_type", kind, "megalite has default, linear and llama3")
        return flags

    def windows(self, layers: int) -> dict[str, Any]:
        settings, rule = self.settings, self.family.windows
        switched_on = rule != "none" and (
            "use_sliding_window" not in self.family.defaults or settings["use_sliding_window"]
        )
        if not switched_on or settings["sliding_window"] is None:
            return {}
        first = 0
        if rule == "any layers" and settings["max_window_layers"]:
            first = self._number("max_window_layers", settings["max_window_layers"], int)
        kinds = ["full_attention", "sliding_attention"]
        given = settings.get("layer_types") or [kinds[layer >= first] for layer in range(layers)]
        allowed = kinds if rule == "any layers" else kinds[1:]
        if not isinstance(given, list) or len(given) != layers or any(kind not in allowed for kind in given):
            self._refuse("layer_types", given, f"expected {' or '.join(allowed)} for each of {layers} layers")
            return {}
        pattern = [kinds.index(kind) for kind in given]
        size = self._number("sliding_window", settings["sliding_window"], int)
        flags = {"window_size": f"{size - 1},0", "window_attn_skip_freq": None if all(pattern) else str(pattern)}
        return flags if any(pattern) else {}

    def experts(self, layers: int, topk: int) -> dict[str, Any]:
        settings, pattern = self.settings, [1] * layers
        if self.family is not MIXTRAL:
            step = self._number("decoder_sparse_step", settings["decoder_sparse_step"], int)
            if not isinstance(dense := settings.get("mlp_only_layers") or [], list):
                self._refuse("mlp_only_layers", dense, "expected a list of layers")
                return {}
            pattern = [int((layer + 1) % step == 0 and layer not in dense) for layer in range(layers)]
            if not any(pattern):
                self._refuse("mlp_only_layers", dense, "no layer has experts, so give it the model_type qwen3")
                return {}
        weight = settings.get("router_aux_loss_coef", 0.001)
        weight = self._number("router_aux_loss_coef", weight, float) if weight else 0.0
        return {
            "moe_layer_freq": "1" if all(pattern) else str(pattern),
            "moe_router_pre_softmax": self.family is not MIXTRAL and not settings["norm_topk_prob"],
            "moe_router_load_balancing_type": ("aux_loss",),
            # Under an even load, their loss is k for the whole model, and ours 1 for each layer.
            "moe_aux_loss_coeff": (weight * topk / sum(pattern),),
        }

    def _number(self, key: str, value: Any, kind: type) -> Any:
        if type(value) in (int, kind) and 0 < value < math.inf:
            return kind(value)
        self._refuse(key, value, f"expected a {'whole ' if kind is int else ''}number above 0")
        return 1

    def _refuse(self, key: str, value: Any, reason: str) -> None:
        self.problems.append(f"config.json has {key} {json.dumps(value)[:80]}; {reason}")
