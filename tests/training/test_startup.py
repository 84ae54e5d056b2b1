"""What a job says and takes over before it trains."""

import shlex

import pytest
import torch

from megalite.cluster.launch import initialize
from megalite.commands import main
from megalite.inference import load_for_inference
from tests.support.jobs import logged
from tests.support.reference_gpt import ReferenceGPT

GPT3 = """--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 --max-position-embeddings 2048
    --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16 --micro-batch-size 1 --global-batch-size 1536
    --rampup-batch-size 16 16 5859375 --train-samples 146484375 --lr 6e-5 --fp16 --mock-data
    --tokenizer-type NullTokenizer --vocab-size 50256"""


def pretrain(capsys, *flags):
    main(["pretrain", *shlex.split(" ".join(flags))])
    return capsys.readouterr().out


def test_a_dry_run_describes_gpt3_and_writes_nothing(capsys, tmp_path):
    output = pretrain(capsys, GPT3, f"--dry-run --world-size 1024 --save {tmp_path}/a --load {tmp_path}/a")
    parameters = 96 * (12 * 12288**2 + 13 * 12288) + (50257 + 2048 + 2) * 12288
    assert f"{parameters:,} parameters" in output
    assert "TP 8, PP 16, DP 8" in output
    assert "1 in a microbatch x 192 microbatches x 8 DP ranks = 3,145,728 tokens" in output
    assert "epochs" in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path 1 {folder}/a 1 {folder}/b", "{folder}/b"),
        ("--load {folder}", "holds no checkpoint"),
        ("--save {folder}/file/run", "is not a folder that can be written"),
        ("--lr-warmup-iters 9", "must end before the decay"),
        ("--tensor-model-parallel-size 2 --world-size 3", "give as --world-size a multiple of 2"),
    ],
)
def test_a_dry_run_fails_where_the_run_would(gpt2, capsys, tmp_path, flags, message):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="1"):
        pretrain(capsys, gpt2.flags, "--dry-run", flags.format(folder=tmp_path))
    assert message.format(folder=tmp_path) in capsys.readouterr().err


def test_a_dry_run_looks_at_the_checkpoint_and_the_save_folder_as_the_run_does(gpt2, capsys, tmp_path):
    gpt2.plus(f"--save {tmp_path} --exit-interval 1 --no-save-optim").train()
    assert "--save has checkpoints up to 1" in pretrain(capsys, gpt2.flags, f"--dry-run --save {tmp_path}")
    for flags, message in ((f"--load {tmp_path}", "no state for"), (f"--save {tmp_path}/iter_0000001", "holds it")):
        with pytest.raises(SystemExit, match="1"):
            pretrain(capsys, gpt2.flags, "--dry-run", flags)
        assert message in capsys.readouterr().err


def test_a_checkpoint_supplies_the_flags_that_are_left_out(llama, corpus, capsys, tmp_path):
    llama.plus(f"--save {tmp_path} --train-iters 1").train()
    load = f"--load {tmp_path} --finetune"
    rest = f"""--data-path {corpus} --split 80,10,10 --micro-batch-size 2 --global-batch-size 12 --train-iters 1
        --seed 7 --lr 0.01 --eod-mask-loss --reset-position-ids --reset-attention-mask --no-compile"""
    expected = logged(llama.plus(f"{load} --train-iters 1").train(), "lm loss")[1]
    assert logged(pretrain(capsys, rest, load, "--use-checkpoint-args"), "lm loss")[1] == expected
    changed = pretrain(capsys, rest, load, "--use-checkpoint-args --rotary-base 7")
    assert "--rotary-base is 50.0 in the checkpoint, but 7.0 here" in changed
    assert logged(changed, "lm loss")[1] != expected


def test_only_the_differences_that_affect_the_job_are_printed(gpt2, capsys):
    def differences(flags):
        lines = pretrain(capsys, gpt2.flags, "--dry-run --null-tokenizer-eod-id 96", flags).splitlines()
        return " ".join(line for line in lines if line.startswith("unlike in Megatron"))

    assert "--calculate-per-token-loss" in differences("")
    assert "--calculate-per-token-loss" not in differences("--calculate-per-token-loss")
    assert "padding" not in differences("")
    assert "--padded-vocab-size 128" in differences("--make-vocab-size-divisible-by 128")
    assert "restarts rotary" in differences("--reset-position-ids --position-embedding-type rope")


@pytest.mark.parametrize("flags", ["", "--position-embedding-type rope --window-size 3,0 --group-query-attention"])
def test_the_kv_cache_gives_the_logits_of_the_whole_text(gpt2, tmp_path, flags):
    job = gpt2.plus(f"{flags} --num-query-groups {2 if flags else 6} --save {tmp_path} --exit-interval 1")
    weights = job.record()["steps"][0]["weights"]
    model, cache, tokens = load_for_inference(str(tmp_path), {})[0], {}, [5, 80, 3, 3, 41, 7, 60, 2, 19]
    parts = [model.logits(tokens[start:stop], start, cache) for start, stop in ((0, 3), (3, 4), (4, 8), (8, 9))]
    expected = ReferenceGPT(job.argv, lambda name, shape: weights[name]).logits(torch.tensor(tokens))
    torch.testing.assert_close(torch.cat(parts).double(), expected.detach(), rtol=0, atol=1e-5)


def test_a_torch_without_cuda_warns_of_the_gpus_that_it_leaves_idle(gpt2, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    output = pretrain(capsys, gpt2.flags, f"--train-iters 1 --save {tmp_path}")
    warning = "warning: THIS JOB RUNS ON THE CPU although it has GPUs (CUDA_VISIBLE_DEVICES=0)"
    assert warning in output
    with initialize():
        load_for_inference(str(tmp_path), {})
    assert capsys.readouterr().err.count(warning) == 2


def test_tf32_is_said_to_have_no_effect_where_it_has_none(gpt2, capsys):
    output = pretrain(capsys, gpt2.flags, "--train-iters 1 --tf32 --fp64")
    assert "--tf32 has no effect on a CPU" in output
    assert "--tf32 (needs a precision other than --fp64)" in output
