"""A log and a checkpoint say how to repeat their run. Averages of checkpoints say what they are made of."""

import re
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file

import megalite
from megalite.checkpoint.format import read_manifest
from megalite.checkpoint.reproduce import software
from tests.support.checkpoints import contents, stored_weights
from tests.support.commands import run as run_command
from tests.support.data import failure, run
from tests.support.jobs import Job, logged


def printed_flags(capsys, folder):
    capsys.readouterr()
    run("inspect", folder, "--flags")
    return capsys.readouterr()


def script_flags(parser):
    parser.add_argument("--note", dest="remark")


@pytest.mark.parametrize(
    "flags",
    [
        "--no-overlap-grad-reduce --moe-layer-freq '[1]*1' --note \"it's $a\" --wandb-exp-name=-x",
        "--branch-from {root} --cooldown-iters 2 --use-checkpoint-args",
        "--load {root} --cooldown-iters 2",
        "--load {root} --train-iters 8 --no-load-optim",
        "--finetune --load {root} --save {root} --no-load-optim --ckpt-step 4",
    ],
)
def test_the_printed_flags_train_the_same_bits(six_steps, root, tmp_path, capsys, flags):
    folder = root if "finetune" in flags else tmp_path / "first"
    job = six_steps.plus(f"--train-iters 3 --save-interval 0 --load {folder} --save {folder}", dp=1)
    log = job.plus(flags.format(root=root), extra_flags=script_flags).train()
    name = f"iter_{max(logged(log, 'lm loss')):07d}"
    output = printed_flags(capsys, folder)
    assert (output.err, output.out.count("\n")) == ("", 1)
    words = run_command("sh", "-c", f"printf '%s\\n' {output.out}").stdout.splitlines()
    Job(f"{shlex.join(words)} --load {tmp_path}/again --save {tmp_path}/again", extra_flags=script_flags).train()
    assert contents(tmp_path / "again" / name) == contents(folder / name)
    script_values = [read_manifest(each / name).run.script_flags for each in (folder, tmp_path / "again")]
    assert script_values[0] == script_values[1]


def test_the_printed_flags_keep_a_cyclic_order_on_other_ranks(six_steps, tmp_path, capsys):
    job = six_steps.plus(f"--dataloader-type cyclic --train-iters 2 --save {tmp_path}/run --fp64")
    losses = logged(job.train(), "lm loss")
    assert logged(Job(printed_flags(capsys, tmp_path / "run").out).train(), "lm loss") == losses


def test_flags_that_changed_on_the_way_get_a_warning(six_steps, root, capsys):
    job = six_steps.plus(f"--load {root} --save {root} --ckpt-step 4 --micro-batch-size 1 --log-interval 2", dp=1)
    job.train()
    assert printed_flags(capsys, root).err == ""
    job.plus("--clip-grad 2").train()
    assert "resumed with other flags after step 4; these are its last" in printed_flags(capsys, root).err


def test_the_log_and_the_checkpoint_have_the_versions_and_the_scripts_commit(six_steps, tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text("")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    versions = {"megalite": megalite.__version__, "torch": torch.__version__}
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run_command(*git, "init")
    run_command(*git, "commit", "--allow-empty", "-m", "Start")
    assert software.__wrapped__() == versions  # the script is not tracked
    run_command(*git, "add", script)
    run_command(*git, "commit", "-m", "Train")
    commit = run_command(*git, "rev-parse", "HEAD").stdout.strip()
    software.cache_clear()
    job = six_steps.plus(f"--train-iters 1 --save {tmp_path}/run", dp=1)
    log = job.train()
    software.cache_clear()
    assert (
        f"software: megalite {megalite.__version__}, torch {torch.__version__}, script {script}, commit {commit}\n"
        in log
    )
    assert Job(re.search("resolved flags: (.*)", log)[1]).config.stored_flags() == job.config.stored_flags()
    stored = read_manifest(tmp_path / "run/iter_0000001").run.software
    assert stored == versions | {"script": str(script), "commit": commit}
    script.write_text("changed")
    assert software.__wrapped__()["commit"] == f"{commit}-dirty"


def test_an_average_is_the_weighted_mean_and_can_be_exported_and_trained(six_steps, tmp_path, capsys):
    job = six_steps.without("--qk-layernorm").plus("--hidden-size 24 --save-interval 1", dp=1)
    job.plus(f"--save {tmp_path}/run --exit-interval 3").train()
    paths = [tmp_path / f"run/iter_000000{step}" for step in (3, 1, 2)]
    average = ["convert", "--average", *paths, "--average-weights", 3, 1, 4, "--max-shard-size", "5KB"]
    run(*average, "--save", tmp_path / "mean")
    a, b, c = map(stored_weights, paths)
    mean = stored_weights(tmp_path / "mean/iter_0000003")
    assert mean.keys() == a.keys()
    for name, values in mean.items():
        assert torch.equal(values, ((3 * a[name].double() + b[name].double() + 4 * c[name].double()) / 8).float())
    run("inspect", tmp_path / "mean")
    assert f"average: 0.125 of {paths[1]}" in capsys.readouterr().out

    run(*average[:-2], "--to-hf", tmp_path / "direct", "--no-tokenizer")
    run("convert", "--load", tmp_path / "mean", "--to-hf", tmp_path / "saved", "--no-tokenizer")
    direct, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("direct", "saved"))
    torch.testing.assert_close(direct, saved, rtol=0, atol=0)
    assert list(logged(job.plus(f"--branch-from {tmp_path}/mean --no-load-optim").train(), "lm loss")) == [4, 5, 6]


def test_what_cannot_be_averaged_is_refused(six_steps, root, tmp_path, capsys):
    six_steps.plus(f"--save {tmp_path}/other --train-iters 1 --num-layers 2", dp=1).train()
    for words, message in [
        ([root], "needs two checkpoints or more"),
        ([root, root, "--average-weights", 1], "a weight for each of the 2"),
        ([root, tmp_path / "absent"], "absent holds no checkpoint"),
        ([root, tmp_path / "other"], "--num-layers is 2 in"),
    ]:
        assert message in failure(capsys, "convert", "--save", tmp_path / "mean", "--average", *words)
    assert not (tmp_path / "mean").exists()
