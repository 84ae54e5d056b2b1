"""The `transformers` model families that megalite converts. Each is a table of config keys and module names.

A family that computes nothing new needs only an entry here: `config.py` and `state_dict.py` never name a family.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

HFConfig = dict[str, Any]  # the content of a config.json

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

    # config.json
    keys: dict[str, str]  # ModelConfig field -> key
    defaults: dict[str, Any]  # of the optional keys. The family has a feature only if the feature's key is here
    key_aliases: dict[str, str] = field(default_factory=dict)  # another name -> key
    export_only_keys: dict[str, str] = field(default_factory=dict)  # ModelConfig field -> a second key to write
    fixed: dict[str, bool] = field(default_factory=dict)  # keys that megalite computes at this value only
    activation_key: str
    activations: dict[str, str]  # HF name -> megalite name. Export takes the first that matches

    # The architecture
    normalization: str
    rope: bool
    qk_norm: bool = False
    sliding_window: Literal["none", "all layers", "any layers"] = "none"
    heads_divide_hidden: bool = False
    biases: dict[str, bool | str] = field(default_factory=dict)  # linear layer -> True, or the key that decides
    tokenizer_pattern: str | None = None  # part of the regex that AutoTokenizer imposes on any tokenizer.json

    # The state dict
    base_model: str  # the prefix of all names but lm_head
    layers: str
    modules: dict[str, str]  # megalite module -> HF module
    layer_modules: dict[str, tuple[str, ...]]  # megalite module -> the HF modules that it fuses. {} is an expert
    module_aliases: dict[str, str] = field(default_factory=dict)  # a part of a stored name -> what it stands for
    transposed: bool = False  # linear weights are [in, out]
    buffers: str  # a regex for the tensors in old files that are no weights

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.keys

    def has_bias(self, linear: str, hf_config: HFConfig) -> bool:
        rule = self.biases.get(linear, False)
        return rule if isinstance(rule, bool) else bool(hf_config.get(rule))

    def variant(self, name: str, architecture: str, **changes: Any) -> "Family":
        """Derive a family. `keys`, `defaults` and `layer_modules` extend this one's; other fields replace them."""
        for table in ("keys", "defaults", "layer_modules"):
            changes[table] = getattr(self, table) | changes.get(table, {})
        return replace(self, name=name, architecture=architecture, **changes)


GPT2 = Family(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    keys={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "ffn_hidden_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "hidden_dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "init_method_std": "initializer_range",
    },
    defaults={
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "initializer_range": 0.02,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    },
    key_aliases={"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    # n_ctx is the older name of n_positions, and the only one that llama.cpp's converter reads.
    export_only_keys={"hidden_dropout": "embd_pdrop", "max_position_embeddings": "n_ctx"},
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    activation_key="activation_function",
    activations={
        **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
        **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
        "relu2": "squared_relu",
    },
    normalization="LayerNorm",
    rope=False,
    heads_divide_hidden=True,
    biases=dict.fromkeys((QKV, PROJECTION, FC1, FC2), True),
    base_model="transformer",
    layers="h",
    modules={EMBEDDING: "wte", "embedding.position_embeddings": "wpe", "decoder.final_layernorm": "ln_f"},
    layer_modules={
        "input_layernorm": ("ln_1",),
        QKV: ("attn.c_attn",),
        PROJECTION: ("attn.c_proj",),
        "pre_mlp_layernorm": ("ln_2",),
        FC1: ("mlp.c_fc",),
        FC2: ("mlp.c_proj",),
    },
    transposed=True,
    buffers=r".*\.attn\.(masked_)?bias",
)

# What Llama and the families that follow it have in common.
_LLAMA_STYLE = Family(
    name="",
    architecture="",
    keys={
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "ffn_hidden_size": "intermediate_size",
        "max_position_embeddings": "max_position_embeddings",
        "norm_epsilon": "rms_norm_eps",
        "attention_dropout": "attention_dropout",
        "init_method_std": "initializer_range",
    },
    defaults={
        "rms_norm_eps": 1e-6,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    },
    activation_key="hidden_act",
    activations={"silu": "swiglu", "swish": "swiglu"},
    normalization="RMSNorm",
    rope=True,
    base_model="model",
    layers="layers",
    modules={EMBEDDING: "embed_tokens", "decoder.final_layernorm": "norm"},
    layer_modules={
        "input_layernorm": ("input_layernorm",),
        QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.q_layernorm": ("self_attn.q_norm",),
        "self_attention.k_layernorm": ("self_attn.k_norm",),
        PROJECTION: ("self_attn.o_proj",),
        "pre_mlp_layernorm": ("post_attention_layernorm",),
        FC1: ("mlp.gate_proj", "mlp.up_proj"),
        FC2: ("mlp.down_proj",),
        ROUTER: ("mlp.gate",),
        EXPERTS_UP: ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        EXPERTS_DOWN: ("mlp.experts.{}.down_proj",),
    },
    buffers=r".*rotary_emb\.inv_freq",
)
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}

LLAMA = _LLAMA_STYLE.variant(
    "llama",
    "LlamaForCausalLM",
    defaults={"max_position_embeddings": 2048},
    heads_divide_hidden=True,
    biases={QKV: "attention_bias", PROJECTION: "attention_bias", FC1: "mlp_bias", FC2: "mlp_bias"},
)

MISTRAL = _LLAMA_STYLE.variant(
    "mistral",
    "MistralForCausalLM",
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    sliding_window="all layers",
)

QWEN2 = _LLAMA_STYLE.variant(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults={**_QWEN_DEFAULTS, "num_key_value_heads": 32, "max_window_layers": 28},
    sliding_window="any layers",
    biases={QKV: True},
    tokenizer_pattern=r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|",
)

QWEN3 = _LLAMA_STYLE.variant(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults={**_QWEN_DEFAULTS, "num_key_value_heads": 32, "max_window_layers": 28, "head_dim": 128},
    qk_norm=True,
    sliding_window="any layers",
    biases={QKV: "attention_bias", PROJECTION: "attention_bias"},
)

MIXTRAL = MISTRAL.variant(
    "mixtral",
    "MixtralForCausalLM",
    keys={
        "num_experts": "num_local_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "intermediate_size",
    },
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    key_aliases={"num_experts": "num_local_experts"},
    layer_modules={
        ROUTER: ("block_sparse_moe.gate",),
        EXPERTS_UP: ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        EXPERTS_DOWN: ("block_sparse_moe.experts.{}.w2",),
    },
    module_aliases={".mlp.": ".block_sparse_moe."},  # transformers 5 can save it under either name
)

QWEN3_MOE = _LLAMA_STYLE.variant(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    keys={
        "num_experts": "num_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "moe_intermediate_size",
    },
    defaults={
        **_QWEN_DEFAULTS,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
    key_aliases={"num_local_experts": "num_experts"},
    qk_norm=True,
    sliding_window="all layers",
    biases=QWEN3.biases,
)

FAMILIES = {family.name: family for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE)}
