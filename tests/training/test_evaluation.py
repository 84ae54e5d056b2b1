"""Validation on fixed sets, and `megalite eval`, against the reference model in fp64."""

import json
import math
import re

import numpy as np
import pytest
import torch

import megalite
from megalite.checkpoint.format import read_manifest
from megalite.errors import UserError
from megalite.training.loop import train
from megalite.training.recipe import Recipe
from tests.support.checkpoints import stored_weights
from tests.support.command_lines import problems
from tests.support.commands import run as run_command
from tests.support.commands import torchrun
from tests.support.data import failure, run, stored, write_dataset
from tests.support.jobs import CP2, EP2, EXPERTS, GRID, PP2, PP3, SP, TP2, TP3, logged
from tests.support.reference_gpt import ReferenceGPT
from tests.support.text import TEXTS, huggingface_folder, load


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """In samples of 8 tokens, web has 23 and code 7, the last of them short. An empty document comes first."""
    folder = tmp_path_factory.mktemp("sets")
    generator = np.random.default_rng(1)
    for name, size, ids in (("web", 181, 96), ("code", 52, 20)):
        tokens = generator.integers(ids, size=size)
        cuts = np.sort(generator.choice(np.arange(1, size), size // 7, replace=False))
        tokens[cuts - 1] = 96
        write_dataset(folder / name, [[], *np.split(tokens, cuts)], 97)
    return folder


@pytest.fixture(scope="module")
def job(llama, corpus, sets):
    job = llama.without(f"--data-path {corpus}").without("--split 80,10,10")
    return job.plus(f"--fp64 --seq-length 8 --train-data-path {corpus} --valid-data-path {sets}/web {sets}/code")


def whole_loss(job, weights, prefix, length=8, eod=96):
    """Return the sum of the losses and their number, one window of the joined documents at a time."""
    model = ReferenceGPT(job.argv, lambda name, shape: weights[name].double())
    tokens = torch.tensor([token for document in stored(prefix) for token in document])
    losses = []
    for start in range(0, len(tokens) - 1, length):
        window = tokens[start : start + length + 1]
        each = -model.logits(window[:-1]).log_softmax(-1)[torch.arange(len(window) - 1), window[1:]]
        losses += each[window[:-1] != eod].tolist()
    return sum(losses), len(losses)


def evaluations(mpu, job):
    seen = []

    class Watch(megalite.Callback):
        def after_evaluation(self, event):
            seen.append((event.step, event.metrics))

    train(job.config, mpu, job.recipe, callbacks=[Watch()])
    return seen


@pytest.mark.parametrize(
    ("model", "layout", "dp"),
    [
        ("", f"{TP3} {PP2} --micro-batch-size 3", 1),
        ("", f"{GRID} --zero-stage 3 --eval-global-batch-size 5", 1),
        (EXPERTS, f"{CP2} {EP2} --micro-batch-size 1", 3),
    ],
)
def test_full_validation_is_the_loss_of_each_whole_set(job, sets, tmp_path, model, layout, dp):
    job = job.plus(f"{model} --train-iters 1 --full-validation --eval-per-corpus --eval-iters 0 --save {tmp_path}")
    ((_, actual),) = job.plus(layout, dp).run(evaluations)[0]
    web, code = (whole_loss(job, stored_weights(tmp_path / "iter_0000001"), sets / name) for name in ("web", "code"))
    expected = {"": (web[0] + code[0]) / (web[1] + code[1]), " web": web[0] / web[1], " code": code[0] / code[1]}
    assert actual == pytest.approx({f"lm loss validation{name}": loss for name, loss in expected.items()}, abs=1e-12)


def test_the_same_weights_get_the_same_line_under_each_sets_name(job, tmp_path):
    job = job.plus("--lr 0 --weight-decay 0 --eval-interval 1 --start-eval-at-iter 2 --multiple-validation-sets")
    log = job.plus(f"--full-validation --validation-set-names w c --save {tmp_path}").train()
    lines = re.findall(r"^ validation-(\w) loss at iteration (\d).* \| lm loss value: (\S+) \| lm loss PPL", log, re.M)
    assert [line[:2] for line in lines] == [(name, step) for step in "233" for name in "wc"]
    assert len({line[2] for line in lines}) == 2
    assert read_manifest(tmp_path / "iter_0000003").run.progress.consumed_valid_samples == 0
    with pytest.raises(UserError, match="has 3 names, but there are 2 validation sets"):
        job.plus("--validation-set-names a b c").train()
    assert problems("--validation-set-names a") == ["--validation-set-names needs --multiple-validation-sets"]


def test_each_of_several_sets_is_validated_as_it_would_be_alone(job, sets):
    job = job.plus("--train-iters 2 --eval-interval 1")
    several = job.plus("--multiple-validation-sets").run(evaluations)[0]
    alone = job.plus(f"--valid-data-path {sets}/code").run(evaluations)[0]
    assert [values["lm loss validation-1"] for _, values in several] == [v["lm loss validation"] for _, v in alone]


def test_the_evaluations_batch_size_is_free_of_the_layout_and_counts_through_a_resume(gpt2, tmp_path):
    job = gpt2.plus("--fp64 --num-layers 2 --train-iters 4 --eval-interval 1 --start-eval-at-iter 2")
    expected = job.plus("--micro-batch-size 1 --eval-global-batch-size 1 --eval-iters 10 --train-iters 4").run(
        evaluations
    )[0]
    job = job.plus(f"--eval-global-batch-size 5 --eval-iters 2 {PP2} --save {tmp_path} --load {tmp_path}", dp=2)
    actual = job.plus("--exit-interval 3").run(evaluations)[0] + job.run(evaluations)[0]
    assert [step for step, _ in actual] == [2, 3, 4, 4, 4]
    assert [values for _, values in actual] == [pytest.approx(values, abs=1e-12) for _, values in expected]
    assert read_manifest(tmp_path / "iter_0000004").run.progress.consumed_valid_samples == 30


def own_sets(setup, sizes):
    samples = np.random.default_rng(0).integers(96, size=(40, 10))
    valid = {"few": samples[:5], "many": samples[5:16]} if setup.flags.multiple_validation_sets else samples[:5]
    return samples, valid, None


def without_a_mask(setup, sizes):
    items = [{"tokens": torch.zeros(9, dtype=torch.int64)}] * 41
    return items, items, None


def test_a_scripts_datasets_are_read_whole_too(gpt2):
    job = gpt2.plus("--fp64 --train-iters 1 --lr 0 --full-validation", recipe=Recipe(dataset=own_sets))
    ((_, alone),) = job.plus("--micro-batch-size 1").run(evaluations)[0]
    ((_, several),) = job.plus("--multiple-validation-sets", dp=2).run(evaluations)[0]
    assert several.keys() == {"lm loss validation-few", "lm loss validation-many"}
    assert several["lm loss validation-few"] == pytest.approx(alone["lm loss validation"], abs=1e-12)
    with pytest.raises(UserError, match="41 samples, which micro-batch x DP = 2 does not divide"):
        job.without("--eod-mask-loss").plus(recipe=Recipe(dataset=without_a_mask)).train()


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert logged(job.plus(f"--save {folder} --eval-iters 0").train(), "lm loss")
    return folder


@pytest.mark.parametrize(
    ("ranks", "flags", "length"),
    [
        (1, "--micro-batch-size 5", 8),
        (1, "--seq-length 19", 19),
        pytest.param(4, f"{TP2} {SP} --zero-stage 3 --micro-batch-size 3", 8, marks=pytest.mark.slow),
        (3, PP3, 8),
    ],
)
def test_the_command_scores_each_set_once_in_any_layout(job, trained, sets, tmp_path, capsys, ranks, flags, length):
    words = ["eval", "--load", trained, "--data-path", sets / "web", sets / "code", "--json", tmp_path / "a/b.json"]
    words += ["--fp64", "--no-compile", *flags.split()]
    if ranks == 1:
        run(*words)
        output = capsys.readouterr().out
    else:
        result = run_command(*torchrun(ranks), "-m", "megalite", *words)
        assert result.returncode == 0, result.stderr
        output = result.stdout
    results = json.loads((tmp_path / "a/b.json").read_text())
    assert (results["version"], results["iteration"], results["seq_length"]) == (1, 3, length)
    for name, result in zip(("web", "code"), results["sets"], strict=True):
        total, count = whole_loss(job, stored_weights(trained / "iter_0000003"), sets / name, length)
        assert (result["name"], result["tokens"], result["bits_per_byte"]) == (name, count, None)
        assert result["loss"] == pytest.approx(total / count, abs=1e-12)
        assert output.count(f" validation-{name} loss at iteration 3 | lm loss value: {total / count:.6E} | ") == 1


@pytest.mark.parametrize("flags", ["", "--eod-mask-loss"])
def test_bits_per_byte_are_those_of_the_text(llama, tmp_path, capsys, flags):
    tokenizer = [
        "--tokenizer-type",
        "HuggingFaceTokenizer",
        "--tokenizer-model",
        huggingface_folder(tmp_path, eos_token="</s>"),
    ]
    tokenizer.append("--tokenizer-hf-no-include-special-tokens")
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    run("preprocess", "--input", tmp_path / "in.jsonl", "--output-prefix", tmp_path / "t", "--append-eod", *tokenizer)
    data = tmp_path / "t_text_document"
    job = llama.without("--eod-mask-loss").plus(f"--data-path {data} --split 1 --train-iters 1 --save {tmp_path}/run")
    job.plus(f"{' '.join(map(str, tokenizer))} {flags}").train()
    run("eval", "--load", tmp_path / "run", "--data-path", data, "--json", tmp_path / "out.json", "--no-compile")
    (result,) = json.loads((tmp_path / "out.json").read_text())["sets"]
    spelling = load("HuggingFaceTokenizer", tmp_path).backend.id_to_token  # with a character for each byte
    unpredicted = [document[0] for document in stored(data)[: None if flags else 1]]
    assert result["bytes"] == len("".join(TEXTS).encode()) - len("".join(map(spelling, unpredicted)))
    assert result["tokens"] == sum(map(len, stored(data))) - len(unpredicted)
    bits = result["loss"] * result["tokens"] / math.log(2) / result["bytes"]
    assert result["bits_per_byte"] == pytest.approx(bits)
    assert re.search(
        rf"^ validation loss at iteration 1 \| .* \| bits per byte: {bits:.6f} \|", capsys.readouterr().out, re.M
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path 1 {sets}/web", "takes no weights here"),
        ("--data-path {sets}/absent", "cannot find"),
        ("--load {sets}", "holds no checkpoint"),
        ("--json {sets}", "is not a file that can be written"),
        ("--lr 1", "--lr is not supported"),
        ("--vocab-size 99", "the tokenizer has 100 ids"),
        ("--validation-set-names a b", "has 2 names, but there are 1"),
        (TP2, "does not divide the number of ranks, 1"),
    ],
)
def test_bad_input_gets_one_message(trained, sets, capsys, flags, message):
    error = failure(capsys, "eval", "--load", trained, "--data-path", sets / "web", *flags.format(sets=sets).split())
    assert message in error
    assert error.count("\n") == 1
