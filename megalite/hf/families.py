"""The `transformers` model families that megalite converts. Each is a table of config keys and module names.

A family that computes nothing new needs only an entry here: no other module names a family.
"""

import math

from megalite.config.model_specs import rope_of_layer, softmax_scale
from megalite.hf.family import (
    EMBEDDING,
    EXPERTS_DOWN,
    EXPERTS_UP,
    FC1,
    FC2,
    PROJECTION,
    QKV,
    ROUTER,
    ConfigValues,
    Family,
    Flags,
)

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
    has_window_by_default=lambda values, layer: layer >= values.count("max_window_layers"),
    biases={QKV: True},
    tokenizer_pattern=r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|",
)

QWEN3 = _LLAMA_STYLE.variant(
    "qwen3",
    "Qwen3ForCausalLM",
    defaults={**_QWEN_DEFAULTS, "num_key_value_heads": 32, "max_window_layers": 28, "head_dim": 128},
    qk_norm=True,
    sliding_window="any layers",
    has_window_by_default=QWEN2.has_window_by_default,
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


def _smollm3_rotates(values: ConfigValues, layer: int) -> bool:
    """In `no_rope_layers`, a 1 is a layer that does rotate."""
    listed = values.hf_config["no_rope_layers"]
    if listed is None:
        return (layer + 1) % values.number("no_rope_layer_interval", int) != 0
    if isinstance(listed, list) and layer < len(listed) and listed[layer] in (0, 1):
        return bool(listed[layer])
    values.refuse("no_rope_layers", listed, "expected a zero or a one for each layer")
    return True


def _read_smollm3(values: ConfigValues) -> Flags:
    skips = [int(not _smollm3_rotates(values, layer)) for layer in range(values.number("num_hidden_layers", int))]
    return {"no_rope_freq": str(skips) if any(skips) else None}


SMOLLM3 = _LLAMA_STYLE.variant(
    "smollm3",
    "SmolLM3ForCausalLM",
    last_resort=True,
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "use_sliding_window": False,
        "sliding_window": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    read=_read_smollm3,
    write=lambda config: {
        "no_rope_layers": [int(rope_of_layer(config, n) is not None) for n in range(config.num_layers)]
    },
    sliding_window="any layers",
    has_window_by_default=lambda values, layer: not _smollm3_rotates(values, layer),
    biases=LLAMA.biases,
)

GRANITE = _LLAMA_STYLE.variant(
    "granite",
    "GraniteForCausalLM",
    last_resort=True,
    keys={name: name for name in ("embedding_multiplier", "attention_multiplier", "residual_multiplier")},
    defaults={
        "max_position_embeddings": 2048,
        **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    },
    read=lambda values: {"logit_multiplier": 1 / values.number("logits_scaling")},
    write=lambda config: {"logits_scaling": 1 / config.logit_scale},
    biases=LLAMA.biases,
)

_POST_NORMS = {
    "post_self_attn_layernorm": ("post_attention_layernorm",),
    "post_mlp_layernorm": ("post_feedforward_layernorm",),
}

OLMO2 = _LLAMA_STYLE.variant(
    "olmo2",
    "Olmo2ForCausalLM",
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    flags={"norm_placement": "post", "qk_layernorm_across_heads": True},
    qk_norm=True,
    biases=QWEN3.biases,
    layer_modules=_POST_NORMS,
)

OLMO3 = OLMO2.variant(
    "olmo3",
    "Olmo3ForCausalLM",
    defaults={"rope_theta": 5e5, "sliding_window": 4096},
    window_rope_key="rope_theta",
    sliding_window="any layers",
    has_window_by_default=lambda values, layer: (layer + 1) % 4 != 0,
)


def _read_gemma3(values: ConfigValues) -> Flags:
    return {
        "embedding_multiplier": math.sqrt(values.number("hidden_size", int)),
        "attention_multiplier": values.number("query_pre_attn_scalar") ** -0.5,
    }


GEMMA3 = _LLAMA_STYLE.variant(
    "gemma3_text",
    "Gemma3ForCausalLM",
    keys={"final_logit_softcapping": "final_logit_softcapping"},
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    fixed={"use_bidirectional_attention": False},
    activation_key="hidden_activation",
    activations={"gelu_pytorch_tanh": "geglu", "gelu_new": "geglu", "silu": "swiglu", "quick_gelu": "quick_geglu"},
    read=_read_gemma3,
    write=lambda config: {"query_pre_attn_scalar": max(round(softmax_scale(config) ** -2), 1)},
    flags={"norm_placement": "sandwich", "apply_layernorm_1p": True},
    window_rope_key="rope_local_base_freq",
    qk_norm=True,
    sliding_window="any layers",
    has_window_by_default=lambda values, layer: (layer + 1) % values.number("sliding_window_pattern", int) != 0,
    heads_divide_hidden=True,
    biases=QWEN3.biases,
    layer_modules={**_POST_NORMS, "pre_mlp_layernorm": ("pre_feedforward_layernorm",)},
)

GPT_OSS = _LLAMA_STYLE.variant(
    "gpt_oss",
    "GptOssForCausalLM",
    keys={
        "num_experts": "num_local_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "intermediate_size",
        "activation_func_clamp_value": "swiglu_limit",
    },
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    },
    key_aliases=MIXTRAL.key_aliases,
    fixed={"swiglu_alpha": 1.702},
    activations={"silu": "quick_geglu"},  # the model does not read this key
    flags={"glu_linear_offset": 1.0, "softmax_type": "learnable"},
    sliding_window="any layers",
    has_window_by_default=lambda values, layer: layer % 2 == 0,
    biases={**QWEN3.biases, ROUTER: True, EXPERTS_UP: True, EXPERTS_DOWN: True},
    layer_modules={ROUTER: ("mlp.router",)},
    layer_parameters={
        "self_attention.softmax_offset": "self_attn.sinks",
        f"{EXPERTS_UP}.weight": "mlp.experts.gate_up_proj",
        f"{EXPERTS_UP}.bias": "mlp.experts.gate_up_proj_bias",
        f"{EXPERTS_DOWN}.weight": "mlp.experts.down_proj",
        f"{EXPERTS_DOWN}.bias": "mlp.experts.down_proj_bias",
    },
    interleaved_experts=True,
)

# What DeepSeek-V3 and the families that follow it have in common. MTP layers are stored after the last layer.
_DEEPSEEK_STYLE = _LLAMA_STYLE.variant(
    "",
    "",
    keys={
        "num_experts": "n_routed_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "moe_intermediate_size",
        "moe_router_topk_scaling_factor": "routed_scaling_factor",
    },
    defaults={"num_experts_per_tok": 8, "n_shared_experts": 1, "norm_topk_prob": True, "num_nextn_predict_layers": 1},
    key_aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    layer_modules={
        "mlp.shared.linear_fc1": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        "mlp.shared.linear_fc2": ("mlp.shared_experts.down_proj",),
        **{name: (name,) for name in ("enorm", "hnorm", "eh_proj")},
        "final_layernorm": ("shared_head.norm",),
    },
    layer_parameters={f"{ROUTER}.expert_bias": "mlp.gate.e_score_correction_bias"},
    # An MTP layer's embedding and head are copies of the model's.
    buffers=r".*rotary_emb\.inv_freq|.*layers\.\d+\.(embed_tokens|shared_head\.head)\.weight",
)

GLM4_MOE = _DEEPSEEK_STYLE.variant(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    qk_norm="use_qk_norm",
    biases={QKV: "attention_bias"},
)

DEEPSEEK_V3 = _DEEPSEEK_STYLE.variant(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    keys={
        "num_query_groups": None,
        "kv_channels": None,
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        **{name: name for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
    },
    defaults={
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
    },
    export_only_keys={"num_query_groups": "num_key_value_heads"},
    fixed={"attention_bias": False},
    read=lambda values: {"mla_rotary_interleaved": bool(values.hf_config["rope_interleave"])},
    write=lambda config: {"rope_interleave": config.mla_rotary_interleaved},
    flags={"multi_latent_attention": True, "attention_latent_norm_epsilon": 1e-6},
    qk_norm=True,
    needs_experts=False,
    layer_modules={
        "self_attention.linear_q_proj": ("self_attn.q_proj",),
        "self_attention.linear_q_down_proj": ("self_attn.q_a_proj",),
        "self_attention.q_layernorm": ("self_attn.q_a_layernorm",),
        "self_attention.linear_q_up_proj": ("self_attn.q_b_proj",),
        "self_attention.linear_kv_down_proj": ("self_attn.kv_a_proj_with_mqa",),
        "self_attention.kv_layernorm": ("self_attn.kv_a_layernorm",),
        "self_attention.linear_kv_up_proj": ("self_attn.kv_b_proj",),
    },
)

# Of those that fit a model equally well, an export takes the first.
_DENSE = (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, GRANITE, OLMO2, OLMO3, GEMMA3)
_WITH_EXPERTS = (MIXTRAL, QWEN3_MOE, GPT_OSS, GLM4_MOE, DEEPSEEK_V3)
FAMILIES = {family.name: family for family in (*_DENSE, *_WITH_EXPERTS)}
