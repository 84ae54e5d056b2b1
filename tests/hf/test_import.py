"""An imported model computes what transformers computes, or is refused."""

import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megalite.checkpoint.load import open_checkpoint
from tests.support.data import failure, snapshot
from tests.support.hf import (
    RUN,
    CommandLine,
    assert_imports,
    convert,
    edit,
    hf_model,
    read,
    refusal,
)
from tests.support.jobs import PP2, TP2, logged

LLAMA3 = {"rope_type": "llama3", "factor": 5.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]

MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2 untied, exact GELU": ("gpt2", {"activation_function": "gelu", "tie_word_embeddings": False, "n_inner": None}),
    "gpt2 squared ReLU": ("gpt2", {"activation_function": "relu2"}),
    "llama 3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5, "head_dim": 16, "max_position_embeddings": 9000}),
    "llama tied, linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "tie_word_embeddings": True}),
    "llama attention biases": ("llama", {"attention_bias": True, "num_key_value_heads": 6}),
    "llama MLP biases": ("llama", {"mlp_bias": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 8}),
    "qwen2 late windows": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2 window off": ("qwen2", {"sliding_window": 5, "max_window_layers": 0, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", WINDOW | {"layer_types": MIXED, "head_dim": 8, "attention_bias": True}),
}


def saved(tmp_path, case, **options):
    kind, settings = MODELS[case]
    model = hf_model(kind, **settings)
    model.save_pretrained(tmp_path / "hf", **options)
    return model


@pytest.mark.parametrize("case", MODELS)
def test_an_imported_model_gives_the_logits_of_transformers(tmp_path, case):
    assert_imports(tmp_path, saved(tmp_path, case))


def test_attention_is_sharp_in_these_models():
    weights = hf_model("llama")(torch.arange(24)[None], output_attentions=True).attentions
    assert torch.stack(weights)[..., -1, :].amax(-1).mean() > 5 / 24


@pytest.mark.parametrize("case", ["gpt2", "qwen3"])
def test_shards_on_both_sides_load_in_a_parallel_layout(tmp_path, case):
    model = saved(tmp_path, case, max_shard_size="20KB")
    assert_imports(tmp_path, model, "--max-shard-size", "12kB", layout=f"{TP2} {PP2}")
    sizes = [sum(x.nbytes for x in load_file(file).values()) for file in tmp_path.glob("ckpt/*/*.safetensors")]
    assert len(list(tmp_path.glob("hf/*.safetensors"))) > 2 and len(sizes) > 2 and max(sizes) <= 12_000


@pytest.mark.parametrize("case", ["llama 3", "llama tied, linear", "qwen2 late windows"])
def test_a_config_of_transformers_4_means_the_same(tmp_path, case):
    model, path = saved(tmp_path, case), tmp_path / "hf" / "config.json"
    old = {"rope_theta": 300.0, "rope_scaling": None} | MODELS[case][1]
    edit(path, drop=["rope_parameters", "layer_types", "head_dim"], **old)
    assert_imports(tmp_path, model)


@pytest.mark.parametrize("zipped", [True, False])
def test_gpt2s_original_pickle_has_bare_names_and_masks(tmp_path, zipped):
    model = saved(tmp_path, "gpt2")
    (tmp_path / "hf" / "model.safetensors").unlink()
    masks = {"h.0.attn.bias": torch.ones(1, 1, 30, 30, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    tensors = model.transformer.state_dict() | masks | {"lm_head.weight": model.lm_head.weight}
    torch.save(tensors, tmp_path / "hf" / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_imports(tmp_path, model)


def test_an_imported_model_trains_and_then_resumes_in_its_own_folder(tmp_path, corpus):
    saved(tmp_path, "qwen3").bfloat16().save_pretrained(tmp_path / "hf")
    convert("--from-hf", tmp_path / "hf", "--save", ckpt := tmp_path / "ckpt")
    run = open_checkpoint(ckpt / "iter_0000000").run
    assert (run.origin, run.vocab_size, run.flags["null_tokenizer_eod_id"]) == ("huggingface", 101, 5)
    flags = f"--load {ckpt} --save {ckpt} --finetune --use-checkpoint-args --data-path {corpus} --log-interval 1"
    job = CommandLine(f"{RUN} {flags} --train-iters 12 --global-batch-size 4 --micro-batch-size 4")
    first, second = (logged(job.plus(end).train(), "lm loss") for end in ("--exit-interval 6", ""))
    assert (list(first), list(second)) == ([1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12])
    assert second[12] < first[1] - 0.3


@pytest.mark.parametrize(
    ("case", "changes", "reasons"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}, ["inverse_layer", '"relu"']),
        ("gpt2", {"scale_attn_weights": False, "n_head": "6"}, ["scale_attn_weights", "n_head"]),
        ("gpt2", {"model_type": "bert"}, ["bert", "qwen3"]),
        ("gpt2", {"n_layer": 2}, ["does not explain: transformer.h.2"]),
        ("gpt2", {"n_inner": 40, "tie_word_embeddings": False}, ["missing tensors: lm_head", r"\(24, 42\), not"]),
        (
            "qwen3",
            {"rope_scaling": {"type": "longrope", "factor": 4}, "hidden_act": "gelu"},
            ["longrope", "hidden_act"],
        ),
        ("qwen3", {"layer_types": ["linear_attention"] * 3, "is_causal": False}, ["layer_types", "is_causal"]),
        ("qwen3", {"tie_word_embeddings": True}, ["but they differ"]),
        ("mistral", {"layer_types": MIXED, "partial_rotary_factor": 0.5}, ["layer_types", "partial_rotary"]),
        (
            "mistral",
            {"quantization_config": {"bits": 4}, "auto_map": {"AutoModelForCausalLM": "x.Y"}},
            ["quant", "code"],
        ),
        ("llama 3", {"rope_parameters": LLAMA3 | {"high_freq_factor": 0.5}}, ["must be below"]),
        ("llama 3", {"num_key_value_heads": 4}, ["does not divide"]),
    ],
)
def test_what_megalite_cannot_compute_is_refused_with_every_reason(tmp_path, capsys, case, changes, reasons):
    saved(tmp_path, case)
    edit(tmp_path / "hf" / "config.json", **changes)
    message = refusal(tmp_path, capsys)
    assert [reason for reason in reasons if not re.search(reason, message)] == []


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_files_are_named_and_run_no_code(tmp_path, capsys):
    saved(tmp_path, "mistral", max_shard_size="40KB")
    folder = tmp_path / "hf"
    index, shard = folder / "model.safetensors.index.json", min(folder.glob("*.safetensors"))
    save_file({name: x.to(torch.int8) for name, x in load_file(shard).items()}, shard)
    assert "quantised" in refusal(tmp_path, capsys)
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is damaged" in refusal(tmp_path, capsys)
    shard.unlink()
    assert shard.name in refusal(tmp_path, capsys)
    edit(index, weight_map=dict.fromkeys(read(index)["weight_map"], "../elsewhere.safetensors"))
    assert "same folder" in refusal(tmp_path, capsys)
    index.unlink()
    assert "has no model.safetensors" in refusal(tmp_path, capsys)
    torch.save({"x": _MakesAFolder(tmp_path / "ran")}, folder / "pytorch_model.bin")
    assert "could run code" in refusal(tmp_path, capsys) and not (tmp_path / "ran").exists()
    (folder / "config.json").write_text("{")
    assert "not JSON" in refusal(tmp_path, capsys)
    shutil.rmtree(folder)
    assert "not a folder" in refusal(tmp_path, capsys)


def test_a_folder_in_use_is_left_alone(tmp_path, capsys):
    saved(tmp_path, "gpt2")
    before = snapshot(tmp_path / "hf")
    assert "already holds" in failure(capsys, "convert", "--from-hf", tmp_path / "hf", "--save", tmp_path / "hf")
    assert snapshot(tmp_path / "hf") == before


def test_mixed_up_flags_are_refused(capsys):
    assert "give either" in failure(capsys, "convert", "--from-hf", "./a", "--to-hf", "b")
    message = failure(capsys, "convert", "--from-hf", "./a", "--save", "b", "--family", "gpt2", "--max-shard-size", "x")
    assert "--family is for --to-hf" in message and "500MB" in message
