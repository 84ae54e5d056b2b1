"""Checkpoints that Megatron-LM wrote, exported without a stop in between."""

import pytest

from megalite.checkpoint.megatron import dist_format
from megalite.checkpoint.megatron.args import stored_args
from megalite.commands import main
from tests.support.hf import TOKENS, assert_close, convert, hf_logits, imported_logits, load_hf_model

RUNS = {"gpt2-blend": "gpt2", "llama-bf16": "llama", "padded-vocabulary": "gpt2", "tied-distributed-optimizer": "gpt2"}


@pytest.mark.parametrize("name", RUNS)
def test_a_megatron_checkpoint_gives_megalites_logits_in_transformers(tmp_path, megatron_runs, name):
    folder, tokens = megatron_runs / name / "checkpoint", TOKENS[:, :16]
    convert("--load", folder, "--to-hf", tmp_path, "--dtype", "float32")
    model = load_hf_model(tmp_path)
    assert model.config.model_type == RUNS[name]
    assert_close(hf_logits(model, tokens), imported_logits(folder, tokens=tokens))


def test_a_model_that_megalite_lacks_is_used_only_on_request(tmp_path, megatron_runs, monkeypatch, capsys):
    changed = {"moe_expert_capacity_factor": 1.0, "attention_sinks": 4}
    monkeypatch.setattr(dist_format, "stored_args", lambda *found: stored_args(*found) | changed)
    flags = ("--load", megatron_runs / "experts" / "checkpoint", "--to-hf", tmp_path / "hf")
    with pytest.raises(SystemExit):
        convert(*flags)
    assert "--moe-expert-capacity-factor 1.0, which megalite does not have" in capsys.readouterr().err
    assert not (tmp_path / "hf").exists()
    convert(*flags, "--allow-model-mismatch")
    assert "attention_sinks=4" in "".join(capsys.readouterr())
    assert (tmp_path / "hf" / "config.json").exists()

    sampling = ["generate", "--load", str(flags[1]), "--prompt", "7", "--tokens-to-generate", "1"]
    with pytest.raises(SystemExit):
        main(sampling)
    assert "which megalite does not have" in capsys.readouterr().err
    main([*sampling, "--allow-model-mismatch"])
    assert capsys.readouterr().out.startswith("7")
