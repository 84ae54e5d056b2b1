"""What the dry run says of a run's disk, epochs, tokens and memory."""

import re
import shutil
from types import SimpleNamespace

import pytest

from megalite.checkpoint.folder import WriterLease, saved_iterations
from megalite.planner import disk
from megalite.training.loop import train
from tests.support.data import failure, run


def dry_run(capsys, job):
    run("pretrain", *job.argv, "--dry-run")
    return capsys.readouterr().out


def checkpoints_after_each_commit(mpu, job):
    counts = []

    def commit(lease, iteration, original=WriterLease.commit):
        original(lease, iteration)
        counts.append(len(saved_iterations(lease.root)))

    WriterLease.commit = commit
    train(job.config, mpu, job.recipe)
    return counts


@pytest.mark.parametrize(
    "flags",
    [
        "--save-interval 4 --no-save-optim",
        "--save-interval 2 --keep-last-checkpoints 2 --freeze-params '*mlp*'",
        "--save-interval 1 --save-retain-interval 3 --fp64",
        "--save-interval 1 --keep-last-checkpoints 3 --save-retain-interval 4 --optimizer muon",
    ],
)
def test_the_disk_is_what_the_run_takes(gpt2, tmp_path, capsys, monkeypatch, flags):
    job = gpt2.plus(f"--train-iters 9 --num-layers 1 --global-batch-size 2 --eval-iters 0 --save {tmp_path} {flags}")
    monkeypatch.setattr(disk, "_size", str)
    saves, each, most = map(int, re.search(r"(\d+) saves of (\d+); at most (\d+)", dry_run(capsys, job)).groups())
    (counts,) = job.run(checkpoints_after_each_commit)
    assert (saves, most) == (len(counts), max(counts))
    content = (tmp_path / "iter_0000009/rank_00000.safetensors").read_bytes()
    assert each == len(content) - 8 - int.from_bytes(content[:8], "little")


def test_a_job_that_will_not_fit_has_not_passed(gpt2, tmp_path, capsys, monkeypatch):
    assert dry_run(capsys, gpt2.plus(f"--save {tmp_path}")).endswith("the dry run passed\n")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000, total=10**9))
    assert dry_run(capsys, gpt2.plus(f"--save {tmp_path}")).endswith(f"checkpoints will not fit in {tmp_path}\n")
    large = gpt2.plus("--hidden-size 30000 --ffn-hidden-size 90000")
    assert "will not fit --gpu-type a100-80gb" in failure(capsys, "pretrain", *large.argv, "--dry-run")


def test_many_epochs_get_a_warning(gpt2, capsys):
    assert "warning" not in dry_run(capsys, gpt2.plus("--train-iters 400"))
    assert re.search(r"warning: the run reads \S+ 4\d times", dry_run(capsys, gpt2.plus("--train-iters 1000")))


def test_tokens_are_counted_at_the_length_at_which_they_were_read(llama, tmp_path, capsys):
    llama.plus(f"--save {tmp_path} --exit-interval 2").train()
    job = llama.plus(f"--branch-from {tmp_path} --cooldown-iters 5 --seq-length 11 --global-batch-size 4")
    assert f"run: 7 steps, 44 samples, {24 * 9 + 20 * 11} tokens" in dry_run(capsys, job)
