"""An exported model computes in transformers what it computed here, or is refused."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from megalite.config import model_specs
from tests.support.data import failure, snapshot
from tests.support.hf import (
    GPT2_FLAGS,
    LLAMA_FLAGS,
    NO_BIAS,
    UNTIED,
    assert_close,
    convert,
    hf_logits,
    load_hf_model,
    random_values,
    read,
    saved_run,
)
from tests.support.jobs import PP2, TP2

LLAMA = f"{LLAMA_FLAGS} {NO_BIAS}"
REWRITTEN = "--apply-layernorm-1p --rotary-interleaved"

# The flags, the family that they choose, and the others that can express them.
MODELS = {
    "gpt2": (f"{GPT2_FLAGS} --apply-layernorm-1p --padded-vocab-size 112 {TP2} {PP2}", ["gpt2"]),
    "gpt2 untied, exact GELU, no biases": (f"{GPT2_FLAGS} {UNTIED} {NO_BIAS} --add-qkv-bias", ["gpt2"]),
    "gpt2 squared ReLU, groups, no positions": (
        f"{GPT2_FLAGS} --squared-relu --group-query-attention --num-query-groups 2 --position-embedding-type none",
        ["gpt2"],
    ),
    "llama 3": (
        f"{LLAMA} {UNTIED} --use-rope-scaling --rope-scaling-factor 5 --rotary-base 500000 --kv-channels 16",
        ["llama", "mistral", "qwen2"],
    ),
    "llama with biases": (f"{LLAMA_FLAGS} {REWRITTEN} --rotary-seq-len-interpolation-factor 3", ["llama"]),
    "mistral": (f"{LLAMA} --window-size 4,0 --num-query-groups 1", ["mistral", "qwen2"]),
    "heads that do not divide": (f"{LLAMA} --hidden-size 20", ["mistral"]),
    "qwen2": (f"{LLAMA} --add-qkv-bias --rotary-interleaved", ["qwen2", "llama"]),
    "qwen2 windows": (f"{LLAMA} --window-size 4,0 --window-attn-skip-freq 2", ["qwen2"]),
    "qwen3": (
        f"{LLAMA} {UNTIED} {REWRITTEN} --qk-layernorm --add-qkv-bias --window-size 6,0 "
        f"--window-attn-skip-freq [0,1,1] {TP2}",
        ["qwen3"],
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_an_exported_model_gives_megalites_logits_in_transformers(tmp_path, case):
    flags, families = MODELS[case]
    logits = saved_run(tmp_path / "ckpt", flags)
    for family in families:
        named = ("--family", family) if family != families[0] else ()
        convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / family, *named)
        model = load_hf_model(tmp_path / family)
        assert model.config.model_type == family
        assert_close(hf_logits(model), logits)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, saved_run(folder, LLAMA)


def test_shards_keep_to_their_size(tmp_path, plain, capsys):
    convert("--load", plain[0], "--to-hf", tmp_path, "--max-shard-size", "12KiB")
    sizes = [sum(x.nbytes for x in load_file(file).values()) for file in tmp_path.glob("*.safetensors")]
    assert len(sizes) > 2 and max(sizes) <= 12 * 1024
    assert read(tmp_path / "model.safetensors.index.json")["metadata"]["total_size"] == sum(sizes)
    model = load_hf_model(tmp_path)
    assert_close(hf_logits(model), plain[1])
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 100
    assert "no tokenizer is written" in capsys.readouterr().out


def test_the_precision_is_the_runs_unless_another_is_named(tmp_path):
    saved_run(tmp_path / "ckpt", f"{LLAMA} --bf16")
    master = random_values("embedding.word_embeddings.weight", (101, 24))
    for dtype, flags in ((torch.bfloat16, ()), (torch.float32, ("--dtype", "float32"))):
        convert("--load", tmp_path / "ckpt", "--to-hf", tmp_path / str(dtype), *flags)
        weight = load_hf_model(tmp_path / str(dtype)).lm_head.weight
        assert weight.dtype == dtype and torch.equal(weight, master.to(dtype))


@pytest.mark.parametrize(
    ("flags", "family", "reasons"),
    [
        (
            f"{LLAMA} --rotary-percent 0.5 --normalization LayerNorm",
            None,
            ["--rotary-percent", "LayerNorm", "--swiglu"],
        ),
        (f"{GPT2_FLAGS} --kv-channels 8 --qk-layernorm --window-size 3,0", "gpt2", ["--kv-ch", "--qk-", "--window-"]),
        (f"{LLAMA_FLAGS} --window-size 3,0 --window-attn-skip-freq 2", "mistral", ["no bias in", "-skip-freq"]),
        (f"{LLAMA} --use-rope-scaling --rotary-seq-len-interpolation-factor 2", "qwen3", ["join", "needs --qk-"]),
    ],
)
def test_what_transformers_cannot_express_is_refused_with_every_reason(tmp_path, capsys, flags, family, reasons):
    saved_run(tmp_path / "ckpt", flags)
    named = ("--family", family) if family else ()
    message = failure(capsys, "convert", "--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf", *named)
    assert [reason for reason in reasons if reason not in message] == []
    assert not (tmp_path / "hf").exists()


def test_a_layer_variant_that_no_family_knows_is_not_lost_in_silence(tmp_path, capsys, monkeypatch):
    saved_run(tmp_path / "ckpt", LLAMA)
    usual = model_specs._attention_spec

    def without_rope_in_layer_1(config, layer):
        is_the_checkpoints = config.hidden_dropout > 0  # a llama's config.json cannot give that
        return replace(usual(config, layer), rope=None) if is_the_checkpoints and layer == 1 else usual(config, layer)

    monkeypatch.setattr(model_specs, "_attention_spec", without_rope_in_layer_1)
    message = failure(capsys, "convert", "--load", tmp_path / "ckpt", "--to-hf", tmp_path / "hf")
    assert "cannot express this model: layer 1 has another mixer.rope" in message
    assert not (tmp_path / "hf").exists()


def test_damage_found_halfway_leaves_nothing_and_nothing_is_overwritten(tmp_path, capsys):
    saved_run(ckpt := tmp_path / "ckpt", f"{LLAMA} {PP2}")
    before = snapshot(ckpt)
    assert "already holds" in failure(capsys, "convert", "--load", ckpt, "--to-hf", ckpt)
    assert snapshot(ckpt) == before
    file = max(ckpt.glob("*/*.safetensors"))
    half = file.stat().st_size // 2
    file.write_bytes(file.read_bytes()[:-half] + bytes(half))
    flags = ("--to-hf", tmp_path / "hf", "--max-shard-size", "10KB", "--dtype", "float32")
    assert f"{file} is damaged" in failure(capsys, "convert", "--load", ckpt, *flags)
    assert not (tmp_path / "hf").exists()
