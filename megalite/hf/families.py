"""The model families of `transformers` that megalite converts, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

Settings = dict[str, Any]  # a config.json

QKV, PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
FC1, FC2 = "mlp.linear_fc1", "mlp.linear_fc2"
ROUTER, EXPERTS_UP, EXPERTS_DOWN = "mlp.router", "mlp.experts.up", "mlp.experts.down"
EMBEDDING, HEAD = "embedding.word_embeddings", "output_layer"

# What --use-rope-scaling fixes.
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # the model_type
    architecture: str

    keys: Mapping[str, str]  # field of ModelConfig -> key of config.json
    defaults: Mapping[str, Any]  # of the keys that a config.json may leave out
    aliases: Mapping[str, str]  # other names of keys
    fixed: Mapping[str, Any]  # keys that megalite can follow at this value only
    activation_key: str
    activations: Mapping[str, str]  # theirs -> ours. Of several, export takes the first
    normalization: str
    rotary: bool
    qk_norm: bool = False
    windows: Literal["none", "all layers", "any layers"] = "none"
    heads_divide_hidden: bool = False
    biases: Mapping[str, bool | str]  # our linear layer -> True if it always has one, or the key that decides

    body: str  # the prefix of all names but the head's
    layers: str
    modules: Mapping[str, str]  # ours -> theirs
    layer_modules: Mapping[str, tuple[str, ...]]  # ours -> theirs, of which ours may fuse several. {} is an expert
    transposed: bool = False  # linear weights are [in, out]
    buffers: str  # matches the tensors in old files that are no weights

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.keys

    def has_bias(self, linear: str, settings: Settings) -> bool:
        rule = self.biases.get(linear, False)
        return rule if isinstance(rule, bool) else bool(settings.get(rule))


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
    aliases={"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    activation_key="activation_function",
    activations={
        **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
        **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
        "relu2": "squared_relu",
    },
    normalization="LayerNorm",
    rotary=False,
    heads_divide_hidden=True,
    biases=dict.fromkeys((QKV, PROJECTION, FC1, FC2), True),
    body="transformer",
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

LLAMA = Family(
    name="llama",
    architecture="LlamaForCausalLM",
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
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    },
    aliases={},
    fixed={},
    activation_key="hidden_act",
    activations={"silu": "swiglu", "swish": "swiglu"},
    normalization="RMSNorm",
    rotary=True,
    heads_divide_hidden=True,
    biases={QKV: "attention_bias", PROJECTION: "attention_bias", FC1: "mlp_bias", FC2: "mlp_bias"},
    body="model",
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
    },
    buffers=r".*rotary_emb\.inv_freq",
)

MISTRAL = replace(
    LLAMA,
    name="mistral",
    architecture="MistralForCausalLM",
    defaults={**LLAMA.defaults, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    windows="all layers",
    heads_divide_hidden=False,
    biases={},
)

QWEN2 = replace(
    MISTRAL,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={
        **MISTRAL.defaults,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "max_window_layers": 28,
    },
    windows="any layers",
    biases={QKV: True},
)

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={**QWEN2.defaults, "head_dim": 128},
    qk_norm=True,
    biases={QKV: "attention_bias", PROJECTION: "attention_bias"},
)

MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    architecture="MixtralForCausalLM",
    keys={
        **LLAMA.keys,
        "num_experts": "num_local_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "intermediate_size",
    },
    defaults={
        **MISTRAL.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    aliases={"num_experts": "num_local_experts"},
    layer_modules={
        **LLAMA.layer_modules,
        ROUTER: ("block_sparse_moe.gate",),
        EXPERTS_UP: ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        EXPERTS_DOWN: ("block_sparse_moe.experts.{}.w2",),
    },
)

QWEN3_MOE = replace(
    QWEN3,
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={**MIXTRAL.keys, "num_experts": "num_experts", "moe_ffn_hidden_size": "moe_intermediate_size"},
    defaults={
        **QWEN2.defaults,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
    aliases={"num_local_experts": "num_experts"},
    windows="all layers",
    layer_modules={
        **LLAMA.layer_modules,
        ROUTER: ("mlp.gate",),
        EXPERTS_UP: ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        EXPERTS_DOWN: ("mlp.experts.{}.down_proj",),
    },
)

FAMILIES = {family.name: family for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE)}
