"""Mixtral and Qwen3-MoE, in each direction separately."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from megalite.checkpoint.load import open_checkpoint
from tests.support.data import failure, run
from tests.support.hf import (
    LLAMA_FLAGS,
    NO_BIAS,
    RUN,
    UNTIED,
    CommandLine,
    assert_close,
    assert_imports,
    convert,
    edit,
    hf_logits,
    hf_model,
    load_hf_model,
    read,
    refusal,
    saved_run,
)
from tests.support.jobs import PP2, TP2, logged

# The grouped matmuls of transformers need widths that 4 divides.
MIXTRAL = {"intermediate_size": 44, "num_local_experts": 12, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.02}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "head_dim": 8}
HF_MODELS = {
    "mixtral": ("mixtral", MIXTRAL | {"sliding_window": 5, "head_dim": 8}),
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0], "sliding_window": 5}),
    "qwen3_moe not renormalised": (
        "qwen3_moe",
        QWEN | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5, "attention_bias": True},
    ),
    "one tied expert": ("qwen3_moe", QWEN | {"num_experts": 1, "num_experts_per_tok": 1, "tie_word_embeddings": True}),
}

EXPERTS = f"{LLAMA_FLAGS} {NO_BIAS} --ffn-hidden-size 44 --num-experts 12 --moe-router-topk 3"
MEGALITE_MODELS = {
    "mixtral": (
        f"{EXPERTS} {UNTIED} --moe-ffn-hidden-size 20 --window-size 4,0 {TP2} --sequence-parallel {PP2}",
        "mixtral",
    ),
    "scaled": (f"{EXPERTS} --moe-router-topk-scaling-factor 1.5 --rotary-interleaved", "mixtral"),
    "qwen3_moe": (f"{EXPERTS} --qk-layernorm --moe-ffn-hidden-size 20 --moe-layer-freq 2", "qwen3_moe"),
    "qwen3_moe not renormalised": (
        f"{EXPERTS} --qk-layernorm --moe-router-pre-softmax --moe-layer-freq [0,1,1] --window-size 4,0 --add-qkv-bias",
        "qwen3_moe",
    ),
}


def saved(tmp_path, case, **options):
    kind, settings = HF_MODELS[case]
    model = hf_model(kind, **settings)
    model.save_pretrained(tmp_path / "hf", **options)
    return model


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("case", HF_MODELS)
def test_imported_experts_give_the_logits_of_transformers(tmp_path, case, fused):
    model = saved(tmp_path, case, save_original_format=not fused)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "hf" / "model.safetensors")) == fused
    assert_imports(tmp_path, model)


def test_the_hubs_qwen3_moe_loads_in_a_parallel_layout_and_a_missing_expert_is_named(tmp_path, capsys):
    model, folder = saved(tmp_path, "qwen3_moe", max_shard_size="20KB"), tmp_path / "hf"
    edit(folder / "config.json", drop=["num_local_experts", "rope_parameters"], num_experts=4, rope_theta=300.0)
    assert_imports(tmp_path, model, layout=f"{TP2} --sequence-parallel {PP2}")
    lost = "model.layers.2.mlp.experts.3.up_proj.weight"
    file = folder / read(folder / "model.safetensors.index.json")["weight_map"][lost]
    save_file({name: x.clone() for name, x in load_file(file).items() if name != lost}, file)
    assert f"missing tensors: {lost}" in refusal(tmp_path, capsys)


def test_an_imported_mixtral_samples_and_trains_and_keeps_its_balance_loss(tmp_path, corpus, capsys):
    model, ckpt = saved(tmp_path, "mixtral"), tmp_path / "ckpt"
    convert("--from-hf", tmp_path / "hf", "--save", ckpt)
    assert open_checkpoint(ckpt / "iter_0000000").run.flags["moe_aux_loss_coeff"] == pytest.approx([0.02 * 4 / 3])
    greedy = model.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=8, do_sample=False)[0].tolist()
    capsys.readouterr()
    run("generate", "--load", ckpt, "--prompt", "7 8 9", "--temperature", 0, "--tokens-to-generate", 8)
    assert capsys.readouterr().out.split() == [str(token) for token in greedy]
    flags = f"--load {ckpt} --finetune --use-checkpoint-args --data-path {corpus} --log-interval 1 --train-iters 12"
    losses = logged(CommandLine(f"{RUN} {flags} --global-batch-size 4 --micro-batch-size 4").train(), "lm loss")
    assert losses[12] < losses[1] - 0.3


@pytest.mark.parametrize("case", MEGALITE_MODELS)
def test_exported_experts_give_megalites_logits_in_transformers(tmp_path, case):
    flags, family = MEGALITE_MODELS[case]
    logits = saved_run(tmp_path / "ckpt", f"{flags} --moe-aux-loss-coeff 0.03")
    convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf", "--max-shard-size", "30KB")
    model = load_hf_model(tmp_path / "hf")
    assert model.config.model_type == family
    assert model.config.router_aux_loss_coef == pytest.approx(0.03 if family == "mixtral" else 0.02)  # x layers / k
    assert_close(hf_logits(model), logits)
    as_on_the_hub = "block_sparse_moe.experts.11.w3" if family == "mixtral" else "mlp.experts.11.up_proj"
    assert f"model.layers.2.{as_on_the_hub}.weight" in read(tmp_path / "hf/model.safetensors.index.json")["weight_map"]


@pytest.mark.parametrize(
    ("flags", "family", "reasons"),
    [
        (
            f"{EXPERTS} --moe-shared-expert-intermediate-size 8 --moe-router-score-function sigmoid "
            "--moe-router-enable-expert-bias --moe-router-num-groups 2 --moe-router-group-topk 1",
            None,
            ["mixtral", "qwen3_moe", "shared-expert", "sigmoid", "expert-bias", "group-topk"],
        ),
        (
            f"{EXPERTS.replace(NO_BIAS, '')} --moe-router-pre-softmax --moe-layer-freq 2",
            "mixtral",
            ["no bias in", "pre-softmax", "dense layers"],
        ),
        (EXPERTS, "llama", ["has no --num-experts"]),
        (f"{LLAMA_FLAGS} {NO_BIAS}", "mixtral", ["needs --num-experts"]),
    ],
)
def test_experts_that_transformers_cannot_express_are_refused(tmp_path, capsys, flags, family, reasons):
    saved_run(tmp_path / "ckpt", flags)
    named = ("--family", family) if family else ()
    message = failure(capsys, "convert", "--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf", *named)
    assert [reason for reason in reasons if reason not in message] == []
