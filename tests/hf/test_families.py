"""Tiny models of the families with block variants give the logits of transformers, in each direction separately."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from megalite.config.data import TokenizerConfig
from megalite.core.units import Context
from megalite.data.tokenizer import build_tokenizer
from megalite.inference import load_for_inference, sample
from tests.support.data import failure
from tests.support.hf import (
    LLAMA2,
    LLAMA_FLAGS,
    NO_BIAS,
    TOKENS,
    UNTIED,
    assert_close,
    assert_imports,
    assert_same_ids,
    convert,
    edit,
    hf_logits,
    hf_model,
    imported_logits,
    load_hf_model,
    refusal,
    saved_run,
    trained_sentencepiece,
)
from tests.support.jobs import PP2, TP2

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWS = {"sliding_window": 5, "layer_types": [SLIDING, FULL, SLIDING]}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 10, "beta_fast": 1.2, "beta_slow": 0.1}
LLAMA3 = {"rope_type": "llama3", "factor": 3.0, "low_freq_factor": 0.3, "high_freq_factor": 2.0}
LLAMA3["original_max_position_embeddings"] = 20
ROUTING = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
ROUTING |= {"n_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
LATENT = {"kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 5, "num_key_value_heads": 6}


def by_layer_type(full):
    return {
        "rope_parameters": {FULL: full | {"rope_theta": 200.0}, SLIDING: {"rope_type": "default", "rope_theta": 9.0}}
    }


# The first of each family also runs at TP 2 x PP 2.
THEIRS = {
    "smollm3": {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, "sliding_window": 5, "mlp_bias": True},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "olmo2": {"attention_bias": True, "head_dim": 8},
    "olmo3": {"head_dim": 8, **WINDOWS, **by_layer_type(YARN | {"attention_factor": 1.3})},
    "gemma3_text": {"head_dim": 8, "query_pre_attn_scalar": 20, "final_logit_softcapping": 1.5, **WINDOWS}
    | by_layer_type({"rope_type": "linear", "factor": 2.0}),
    "gpt_oss": {
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 0.8,
        "intermediate_size": 20,
        **WINDOWS,
    }
    | {"rope_scaling": YARN | {"truncate": False}},
    "glm4_moe": {"head_dim": 8, "use_qk_norm": True, "attention_bias": True, **ROUTING},
    "deepseek_v3": {
        "q_lora_rank": 14,
        "rope_scaling": YARN | {"mscale": 0.8, "mscale_all_dim": 1.4},
        **LATENT,
        **ROUTING,
    },
    "deepseek_v3 lite": {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": YARN | {"mscale_all_dim": 0.7}}
    | LATENT
    | ROUTING
    | {"norm_topk_prob": False, "n_group": 1, "topk_group": 1},
    "qwen2 yarn": {"head_dim": 8, "rope_scaling": YARN | {"mscale": 0.5}},
    "llama llama3": {"head_dim": 8, "rope_scaling": LLAMA3},
}


def assert_same_continuation(folder, model):
    ours, _ = load_for_inference(str(folder), {})
    prompt = TOKENS[0, :7].tolist()
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=14, do_sample=False, eos_token_id=None)
    assert list(itertools.islice(sample(ours, prompt, 101, 0, 0, 0), 14)) == expected[0, 7:].tolist()
    cache, tokens = {}, expected[0].tolist()
    steps = [ours.logits(prompt, 0, cache), *(ours.logits([tokens[at]], at, cache) for at in range(7, 21))]
    assert_close(torch.cat(steps), hf_logits(model, expected.numpy())[0])


@pytest.mark.parametrize("case", THEIRS)
def test_an_import_gives_the_logits_and_the_continuation_of_transformers(tmp_path, case):
    model = hf_model(case.split()[0], pad_token_id=None, **THEIRS[case])
    model.save_pretrained(tmp_path / "hf")
    assert_imports(tmp_path, model)
    assert_same_continuation(tmp_path / "ckpt", model)
    if " " not in case:
        assert_close(imported_logits(tmp_path / "ckpt", f"{TP2} {PP2}"), hf_logits(model))


OUR_WINDOWS = "--window-size 4,0 --window-attn-skip-freq 2"
OUR_YARN = """--position-embedding-type yarn --rotary-scaling-factor 3 --yarn-original-max-position-embeddings 10
    --yarn-beta-fast 1.2 --yarn-beta-slow 0.1"""
OUR_OLMO = f"{LLAMA_FLAGS} {NO_BIAS} --norm-placement post --qk-layernorm --qk-layernorm-across-heads"
OUR_ROUTING = f"""{NO_BIAS} --num-experts 12 --moe-router-topk 4 --moe-ffn-hidden-size 12 --moe-layer-freq [0,1,1]
    --moe-router-score-function sigmoid --moe-router-topk-scaling-factor 1.7 --moe-shared-expert-intermediate-size 24"""
OUR_LATENT = f"""{LLAMA_FLAGS} {NO_BIAS} --num-query-groups 6 --multi-latent-attention --kv-lora-rank 10 --qk-head-dim 6
    --qk-pos-emb-head-dim 8 --v-head-dim 5 --qk-layernorm --attention-latent-norm-epsilon 1e-6"""
FOUR_EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 20"
UNGATED = LLAMA_FLAGS.replace("--swiglu", "")
OURS = {
    "smollm3": f"{LLAMA_FLAGS} --no-rope-freq [1,0,0] {OUR_WINDOWS}",
    "granite": f"{LLAMA_FLAGS} --use-mup --mup-base-hidden-size 16 --mup-embedding-mult 2 --residual-multiplier 0.6",
    "olmo2": f"{OUR_OLMO} --rotary-interleaved --apply-layernorm-1p {UNTIED}",
    "olmo3": f"{OUR_OLMO} {OUR_WINDOWS} {OUR_YARN} --mscale 2 --no-window-rope-scaling",
    "gemma3_text": f"""{UNGATED} {NO_BIAS} --geglu --norm-placement sandwich --qk-layernorm {OUR_WINDOWS}
        --embedding-multiplier {24**0.5} --attention-multiplier 0.25 --final-logit-softcapping 1.5
        --window-rotary-base 9 --no-window-rope-scaling --rotary-seq-len-interpolation-factor 2""",
    "gpt_oss": f"""{UNGATED} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.8 {FOUR_EXPERTS}
        --softmax-type learnable {OUR_WINDOWS} {OUR_YARN} --no-yarn-correction-range-round-to-int""",
    "glm4_moe": f"{LLAMA_FLAGS} {OUR_ROUTING} --add-qkv-bias --qk-layernorm --rotary-percent 0.5 --rotary-interleaved",
    "deepseek_v3": f"""{OUR_LATENT} {OUR_ROUTING} {OUR_YARN} --mscale 0.8 --mscale-all-dim 1.4 --q-lora-rank 14
        --moe-router-enable-expert-bias --moe-router-num-groups 3 --moe-router-group-topk 2""",
    "deepseek_v3 dense": f"{OUR_LATENT} --no-mla-rotary-interleaved",
    "gpt_oss plain": f"""{UNGATED} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 7 {FOUR_EXPERTS}
        --softmax-type off-by-one --moe-router-topk-scaling-factor 2""",
    "llama yarn": f"{LLAMA_FLAGS} {OUR_YARN} --mscale-all-dim 0.5 --mtp-num-layers 1",
    "llama llama3": f"{LLAMA_FLAGS} --use-rope-scaling --rope-scaling-original-max-position-embeddings 20",
}


def export(tmp_path, *flags):
    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf", "--no-tokenizer", *flags)


@pytest.mark.parametrize("case", OURS)
def test_an_export_gives_megalites_logits(tmp_path, case):
    expected = saved_run(tmp_path / "ckpt", OURS[case] if " " in case else f"{OURS[case]} {TP2} {PP2}")
    export(tmp_path)
    model = load_hf_model(tmp_path / "hf", attn_implementation="eager")
    assert model.config.model_type == case.split()[0]
    assert_close(hf_logits(model), expected)
    if " " not in case:
        assert_close(imported_logits(tmp_path / "ckpt"), hf_logits(model))


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe"])
def test_mtp_layers_go_both_ways_and_compute_as_in_transformers(tmp_path, kind):
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    saved_run(tmp_path / "ckpt", f"{OURS[kind]} --mtp-num-layers 1 --hidden-dropout 0 --attention-dropout 0")
    export(tmp_path)
    convert("--from-hf", tmp_path / "hf", "--save", tmp_path / "again")
    ours, _ = load_for_inference(str(tmp_path / "again"), {})
    tokens = torch.from_numpy(TOKENS[:1])
    positions = torch.arange(tokens.shape[1])[None]
    context, hidden = Context(batch={"tokens": tokens, "position_ids": positions}, training=True), None
    with torch.no_grad():
        for unit in ours._gpt.units:
            hidden, _ = unit(hidden, context)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager")
        trunk = model.model(tokens).last_hidden_state
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]  # how it finds them in the published models
        mtp = MtpModel.from_pretrained(model)
        expected = mtp.forward_layer(0, trunk[:, :-1], positions[:, :-1], None, input_ids=tokens[:, 1:])
    assert_close(hidden[1][:-1], expected[0])


@pytest.mark.parametrize("family", [case for case in OURS if " " not in case])
def test_autotokenizer_gives_the_trained_ids_beside_each_family(tmp_path, family):
    model_file = trained_sentencepiece(tmp_path, **LLAMA2)
    saved_run(
        tmp_path / "ckpt", OURS[family], f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {model_file}"
    )
    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf")
    config = TokenizerConfig(tokenizer_type="SentencePieceTokenizer", tokenizer_model=model_file)
    assert_same_ids(tmp_path / "hf", build_tokenizer(config))


def test_an_expert_bias_stays_in_fp32_in_a_16_bit_export(tmp_path):
    saved_run(tmp_path / "ckpt", OURS["deepseek_v3"])
    export(tmp_path, "--dtype", "bfloat16")
    wide = [name for name, x in load_file(tmp_path / "hf/model.safetensors").items() if x.dtype == torch.float32]
    assert sorted(wide) == [f"model.layers.{n}.mlp.gate.e_score_correction_bias" for n in (1, 2)]


@pytest.mark.parametrize(("kind", "window_base"), [("gemma3_text", 9.0), ("olmo3", 300.0)])
def test_the_rotary_keys_of_transformers_4_give_the_same_model(tmp_path, kind, window_base):
    parameters = {FULL: YARN | {"rope_theta": 300.0}, SLIDING: {"rope_type": "default", "rope_theta": window_base}}
    model = hf_model(
        kind, pad_token_id=None, head_dim=8, sliding_window=5, num_hidden_layers=6, rope_parameters=parameters
    )
    model.save_pretrained(tmp_path / "hf")
    old_keys = {"rope_theta": 300.0, "rope_scaling": YARN, "rope_local_base_freq": 9.0}
    edit(tmp_path / "hf/config.json", drop=["rope_parameters", "layer_types"], **old_keys)
    assert_imports(tmp_path, model)


@pytest.mark.parametrize(
    ("flags", "family", "message"),
    [
        (f"{LLAMA_FLAGS} --attention-output-gate", "llama", "it has no --attention-output-gate"),
        (f"{LLAMA_FLAGS} --final-logit-softcapping 9", "granite", "it has no --final-logit-softcapping"),
        (
            f"{LLAMA_FLAGS} --logit-multiplier 2 --norm-placement post",
            "llama",
            "needs --norm-placement pre; it needs --logit-m",
        ),
        (f"{OURS['gemma3_text']} --attention-multiplier 0.3", "gemma3_text", "needs --attention-multiplier 0.3015"),
        (f"{OURS['deepseek_v3']} --moe-router-topk 2", "deepseek_v3", "needs --moe-router-group-score-topk 2"),
        (
            f"{OUR_LATENT} --attention-latent-norm-epsilon 1e-5",
            "deepseek_v3",
            "needs --attention-latent-norm-epsilon 1e-06",
        ),
    ],
)
def test_an_export_that_would_lose_a_variant_is_refused(tmp_path, capsys, flags, family, message):
    saved_run(tmp_path / "ckpt", flags)
    words = ["convert", "--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf", "--no-tokenizer"]
    assert message in failure(capsys, *words, "--family", family)
    assert message in failure(capsys, *words)
    assert not (tmp_path / "hf").exists()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers [1]; expected a zero or a one for each layer"),
        ("granite", {"logits_scaling": 0}, "logits_scaling 0; expected a number above 0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "megalite computes only false"),
        ("olmo3", {"rope_parameters": {FULL: LLAMA3, SLIDING: YARN}}, "have the others' scaling, or none"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "megalite computes only 1.702"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "convert the model's unquantised weights"),
        ("glm4_moe", {"num_experts_per_tok": 1}, "its weight would always be 1"),
        ("deepseek_v3", {"n_group": "8"}, 'n_group "8"; expected a whole number'),
    ],
)
def test_a_config_that_megalite_cannot_compute_is_refused(tmp_path, capsys, kind, changes, message):
    hf_model(kind, pad_token_id=None, **THEIRS[kind]).config.save_pretrained(tmp_path / "hf")
    edit(tmp_path / "hf/config.json", **changes)
    assert message in refusal(tmp_path, capsys)
