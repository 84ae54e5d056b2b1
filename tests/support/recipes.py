"""The model of each example recipe, as a config of transformers."""

import torch


def _gpt3(layers, hidden, heads):
    return "gpt2", {"vocab_size": 50257, "n_positions": 2048, "n_layer": layers, "n_embd": hidden, "n_head": heads}


_CONFIGS = {
    "gpt3_345m": _gpt3(24, 1024, 16),
    "gpt3_1.3b": _gpt3(24, 2048, 16),
    "gpt3_175b": _gpt3(96, 12288, 96),
    "llama3_8b": ("llama", {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}),
    "mixtral_8x7b": ("mixtral", {"vocab_size": 32000}),
    "smollm3_3b": ("smollm3", {"vocab_size": 128256}),
    "olmo3_7b": ("olmo3", {"vocab_size": 100278}),
    "gpt_oss_20b": ("gpt_oss", {"vocab_size": 201088, "num_hidden_layers": 24, "num_local_experts": 32}),
    "qwen3_30b_a3b": ("qwen3_moe", {"vocab_size": 151936, "num_hidden_layers": 48, "head_dim": 128}),
    "deepseek_lite_muon": (
        "deepseek_v3",
        {"vocab_size": 102400, "num_hidden_layers": 27, "hidden_size": 2048, "intermediate_size": 10944}
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "first_k_dense_replace": 1}
        | {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408},
    ),
}
VOCABULARIES = {name: settings["vocab_size"] for name, (_, settings) in _CONFIGS.items()}


def parameters_in_transformers(name):
    import transformers

    kind, settings = _CONFIGS[name]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    return sum(parameter.numel() for parameter in model.parameters())
