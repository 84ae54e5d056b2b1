"""What describes a `transformers` model family. families.py has the families."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from megalite.config.model import ModelConfig

HFConfig = dict[str, Any]  # the content of a config.json
Flags = dict[str, Any]  # values of the fields of ModelConfig

FULL = "full_attention"  # the two `layer_types`
SLIDING = "sliding_attention"

# megalite's modules. All but the first two are relative to a layer.
EMBEDDING = "embedding.word_embeddings"
OUTPUT_LAYER = "output_layer"
QKV = "self_attention.linear_qkv"
PROJECTION = "self_attention.linear_proj"
FC1 = "mlp.linear_fc1"
FC2 = "mlp.linear_fc2"
ROUTER = "mlp.router"
EXPERTS_UP = "mlp.experts.up"
EXPERTS_DOWN = "mlp.experts.down"


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # the model_type
    architecture: str
    last_resort: bool = False  # it also fits plain models, which are better off in a family that more programs know

    # config.json
    keys: dict[str, str]  # ModelConfig field -> key
    defaults: dict[str, Any]  # of the optional keys. The family has a feature only if the feature's key is here
    key_aliases: dict[str, str] = field(default_factory=dict)  # another name -> key
    export_only_keys: dict[str, str] = field(default_factory=dict)  # ModelConfig field -> a second key to write
    fixed: dict[str, bool | float] = field(default_factory=dict)  # keys that megalite computes at this value only
    activation_key: str
    activations: dict[str, str]  # HF name -> megalite name. Export takes the first that matches
    # For the keys that are not just another name of a field:
    read: Callable[["ConfigValues"], Flags] = lambda values: {}
    write: Callable[[ModelConfig], HFConfig] = lambda config: {}

    # The architecture
    normalization: str
    rope: bool
    flags: Flags = field(default_factory=dict)  # that all of its models have
    window_rope_key: str | None = None  # if layers with a window have rotary settings of their own, their base's key
    qk_norm: bool | str = False  # or the key that decides
    sliding_window: Literal["none", "all layers", "any layers"] = "none"
    has_window_by_default: Callable[["ConfigValues", int], bool] = lambda values, layer: True  # without `layer_types`
    needs_experts: bool = True  # if it has them at all
    heads_divide_hidden: bool = False
    biases: dict[str, bool | str] = field(default_factory=dict)  # linear layer -> True, or the key that decides
    tokenizer_pattern: str | None = None  # part of the regex that AutoTokenizer imposes on any tokenizer.json

    # The state dict
    base_model: str  # the prefix of all names but lm_head
    layers: str
    modules: dict[str, str]  # megalite module -> HF module
    layer_modules: dict[str, tuple[str, ...]]  # megalite module -> the HF modules that it fuses. {} is an expert
    layer_parameters: dict[str, str] = field(default_factory=dict)  # whole names, for those that no module explains
    interleaved_experts: bool = False  # a layer's experts are one [experts, in, out], with gate and up alternating
    module_aliases: dict[str, str] = field(default_factory=dict)  # a part of a stored name -> what it stands for
    transposed: bool = False  # linear weights are [in, out]
    buffers: str  # a regex for the tensors in old files that are no weights

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.keys

    @property
    def has_sigmoid_routing(self) -> bool:
        """DeepSeek-V3's: with an expert bias, groups, shared experts and leading dense layers."""
        return "n_shared_experts" in self.defaults

    @property
    def has_mtp(self) -> bool:
        return "num_nextn_predict_layers" in self.defaults

    def has_bias(self, linear: str, hf_config: HFConfig) -> bool:
        rule = self.biases.get(linear, False)
        return rule if isinstance(rule, bool) else bool(hf_config.get(rule))

    def variant(self, name: str, architecture: str, **changes: Any) -> "Family":
        """Derive a family. `keys`, `defaults` and `layer_modules` extend this one's; other fields replace them.

        A key of None removes a field from `keys`.
        """
        for table in ("keys", "defaults", "layer_modules"):
            changes[table] = getattr(self, table) | changes.get(table, {})
        changes["keys"] = {name: key for name, key in changes["keys"].items() if key}
        return replace(self, name=name, architecture=architecture, **changes)


class ConfigValues:
    """The values of a config.json. A bad one is noted in `problems` and replaced, so that reading goes on."""

    def __init__(self, hf_config: HFConfig) -> None:
        self.hf_config = hf_config
        self.problems: list[str] = []

    def number(self, key: str, kind: type = float) -> Any:
        return self.positive(key, self.hf_config.get(key), kind)

    def count(self, key: str) -> int:
        """Return a whole number, which may be 0 or null."""
        return self.number(key, int) if self.hf_config.get(key) else 0

    def positive(self, key: str, value: Any, kind: type = float) -> Any:
        if type(value) in (int, kind) and 0 < value < math.inf:
            return kind(value)
        self.refuse(key, value, "expected a whole number above 0" if kind is int else "expected a number above 0")
        return 1

    def refuse(self, key: str, value: Any, reason: str) -> None:
        problem = f"config.json has {key} {json.dumps(value)[:80]}; {reason}"
        if problem not in self.problems:
            self.problems.append(problem)
