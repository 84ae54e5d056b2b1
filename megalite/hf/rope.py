"""The rotary settings of a config.json, in both directions."""

import math
from typing import Any

from megalite.config.layer_spec import Llama3Scaling, RopeSpec, YarnScaling
from megalite.config.model import ModelConfig
from megalite.config.model_specs import rope_spec, yarn_mscale
from megalite.hf.family import FULL, SLIDING, ConfigValues, Family, Flags, HFConfig

_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_rope(values: ConfigValues, family: Family) -> Flags:
    hf_config = values.hf_config
    parameters = hf_config.get("rope_parameters") or family.defaults.get("rope_parameters", {})
    full = hf_config.get("rope_scaling") or parameters
    windowed: Any = {}
    if family.window_rope_key and isinstance(parameters, dict) and parameters.keys() & {FULL, SLIDING}:
        full = hf_config.get("rope_scaling") or {}
        windowed = parameters.get(SLIDING) or {}
        if isinstance(full, dict) and isinstance(parameters.get(FULL), dict):
            full = parameters[FULL] | full
    if not (_is_flat(full) and _is_flat(windowed)):
        values.refuse("rope_parameters", full, f"{family.name} has one set of them for all layers")
        return {}

    full = {key: hf_config[key] for key in ("rope_theta", "partial_rotary_factor") if key in hf_config} | full
    base = values.positive("rope_theta", full.get("rope_theta", 10000.0))
    flags = {"position_embedding_type": "rope", "rotary_base": base}
    fraction = full.get("partial_rotary_factor")
    if fraction is not None and "partial_rotary_factor" in family.defaults:
        flags["rotary_percent"] = min(values.positive("partial_rotary_factor", fraction), 1)
    elif fraction not in (None, 1):
        values.refuse("partial_rotary_factor", fraction, f"{family.name} is defined only for whole heads")
    scaling = _read_scaling(values, family, full)
    if "multi_latent_attention" in family.flags:
        flags["rope_type"] = scaling.pop("position_embedding_type", "rope")
    if family.window_rope_key:
        window_base = values.positive("rope_theta", windowed.get("rope_theta", hf_config[family.window_rope_key]))
        window_scaling = _read_scaling(values, family, windowed)
        if window_scaling not in ({}, scaling):
            values.refuse("rope_parameters", parameters, "layers with a window have the others' scaling, or none")
        flags["window_rotary_base"] = None if window_base == base else window_base
        flags["no_window_rope_scaling"] = window_scaling != scaling
    return flags | scaling


def _is_flat(rope: Any) -> bool:
    return isinstance(rope, dict) and not any(isinstance(value, dict) for value in rope.values())


def _read_scaling(values: ConfigValues, family: Family, rope: HFConfig) -> Flags:
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "default":
        return {}
    if rope_type not in ("linear", "llama3", "yarn"):
        values.refuse("rope_type", rope_type, "megalite has default, linear, llama3 and yarn")
        return {}
    is_latent = "multi_latent_attention" in family.flags
    if is_latent and rope_type != "yarn" and rope.get("mscale_all_dim"):
        values.refuse("mscale_all_dim", rope["mscale_all_dim"], "megalite has that only with yarn")
    if rope_type == "linear":
        return {"rotary_seq_len_interpolation_factor": values.positive("a rope factor", rope.get("factor"))}

    longest = values.number("max_position_embeddings", int)
    length = values.positive(
        _ORIGINAL_LENGTH, values.hf_config.get(_ORIGINAL_LENGTH, rope.get(_ORIGINAL_LENGTH, longest)), int
    )
    if rope_type == "llama3":
        return {
            "use_rope_scaling": True,
            "rope_scaling_factor": values.positive("a rope factor", rope.get("factor")),
            "rope_scaling_original_max_position_embeddings": length,
            "rope_scaling_low_freq_factor": values.positive("low_freq_factor", rope.get("low_freq_factor")),
            "rope_scaling_high_freq_factor": values.positive("high_freq_factor", rope.get("high_freq_factor")),
        }
    factor = longest / length if rope.get("factor") is None else values.positive("a rope factor", rope["factor"])
    return {
        "position_embedding_type": "yarn",
        "rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": length,
        "yarn_beta_fast": values.positive("beta_fast", rope.get("beta_fast") or 32),
        "yarn_beta_slow": values.positive("beta_slow", rope.get("beta_slow") or 1),
        # transformers does not look for this key among the settings of one layer type.
        "yarn_correction_range_round_to_int": bool(rope.get("truncate", True) or family.window_rope_key),
        **_read_mscales(values, rope, factor),
    }


def _read_mscales(values: ConfigValues, rope: HFConfig, factor: float) -> Flags:
    """transformers uses the two keys for cos and sin only if both are set, and an `attention_factor` before either."""
    mscale, all_dim = (
        values.positive(key, rope[key]) if rope.get(key) else 0.0 for key in ("mscale", "mscale_all_dim")
    )
    if rope.get("attention_factor") is not None:
        amplitude = values.positive("attention_factor", rope["attention_factor"])
    elif mscale and all_dim:
        return {"mscale": mscale, "mscale_all_dim": all_dim}
    else:
        amplitude = yarn_mscale(factor, 1)
    if factor <= 1:
        if amplitude != 1:
            values.refuse("attention_factor", amplitude, "megalite has one only with a factor above 1")
        return {}
    mscale = (amplitude * yarn_mscale(factor, all_dim) - 1) / (0.1 * math.log(factor))
    return {"mscale": round(mscale, 13), "mscale_all_dim": all_dim}


def rope_keys(family: Family, config: ModelConfig) -> HFConfig:
    """Return the keys of transformers 4, which 5 reads too. 4 would silently ignore 5's rope_parameters."""
    full = config.rope
    windowed = rope_spec(config, windowed=True)
    assert full and windowed
    scaling = _scaling_keys(full, config)
    is_implied = scaling["rope_type"] == "default" and "rope_parameters" not in family.defaults
    keys: HFConfig = {"rope_theta": float(full.base), "rope_scaling": None if is_implied else scaling}
    if "partial_rotary_factor" in family.defaults:
        keys["partial_rotary_factor"] = config.rotary_percent
    if family.window_rope_key:  # here 5 reads the old keys otherwise than 4, so it gets its own too
        keys.setdefault(family.window_rope_key, float(windowed.base))
        keys["rope_parameters"] = {
            layer_type: {"rope_theta": float(spec.base), **_scaling_keys(spec, config)}
            for layer_type, spec in ((FULL, full), (SLIDING, windowed))
        }
    return keys


def _scaling_keys(spec: RopeSpec, config: ModelConfig) -> HFConfig:
    scaling = spec.scaling
    if isinstance(scaling, Llama3Scaling):
        return {
            "rope_type": "llama3",
            "factor": float(scaling.factor),
            "low_freq_factor": float(scaling.slow_turns),
            "high_freq_factor": float(scaling.fast_turns),
            _ORIGINAL_LENGTH: scaling.original_length,
        }
    if isinstance(scaling, YarnScaling):
        keys = {
            "rope_type": "yarn",
            "factor": float(scaling.factor),
            "beta_slow": float(scaling.slow_turns),
            "beta_fast": float(scaling.fast_turns),
            _ORIGINAL_LENGTH: scaling.original_length,
        }
        if not scaling.whole_channels:
            keys["truncate"] = False
        if config.mscale_all_dim:
            keys["mscale_all_dim"] = float(config.mscale_all_dim)
        if config.mscale > 0 and config.mscale_all_dim:
            keys["mscale"] = float(config.mscale)
        elif config.mscale != 1 or config.mscale_all_dim:
            keys["attention_factor"] = scaling.amplitude
        return keys
    if spec.interpolation_factor != 1:
        return {"rope_type": "linear", "factor": float(spec.interpolation_factor)}
    return {"rope_type": "default"}
