"""--branch-from and --cooldown-iters: a new run that goes on from a step of another."""

import os
import shutil
import signal
from unittest import mock

import pytest

from megalite.checkpoint.format import read_manifest
from megalite.errors import UserError
from megalite.training.loop import train
from megalite.training.trainer import Trainer
from tests.support.checkpoints import contents, flip_a_bit, kept
from tests.support.data import run
from tests.support.jobs import PP2, SHARDED, TP2, logged
from tests.support.rank import before_step

COOLDOWN = "--cooldown-iters 4 --min-lr 0.002 --lr-wsd-decay-style linear"


@pytest.fixture
def branch(six_steps, root, tmp_path):
    return six_steps.plus(f"--branch-from {root}/iter_0000004 --load {tmp_path}/own --save {tmp_path}/own", dp=1)


def test_a_branch_with_the_same_flags_is_the_same_run(branch, root, tmp_path):
    assert list(logged(branch.plus(dp=2).train(), "lm loss")) == [5, 6]
    assert contents(tmp_path / "own/iter_0000006") == contents(root / "iter_0000006")
    assert read_manifest(tmp_path / "own/iter_0000006").run.lineage != read_manifest(root / "iter_0000006").run.lineage
    assert kept(tmp_path / "own") == ["6"]


def test_a_cooldown_is_the_end_of_a_wsd_run(six_steps, tmp_path):
    job = six_steps.plus("--lr-warmup-iters 2 --train-iters 7 --min-lr 0.002 --decoupled-lr 0.03", dp=1)
    job = job.plus("--lr-wsd-decay-style minus_sqrt")
    job.plus(f"--save {tmp_path}/wsd --lr-decay-style WSD --lr-wsd-decay-iters 3").train()
    job.plus(f"--save {tmp_path}/stable --exit-interval 4").train()
    job.plus(f"--save {tmp_path}/cool --branch-from {tmp_path}/stable --cooldown-iters 3").train()
    assert contents(tmp_path / "cool/iter_0000007") == contents(tmp_path / "wsd/iter_0000007")


@pytest.mark.parametrize(
    "flags",
    [
        "--global-batch-size 10 --lr-warmup-iters 900",
        "--step-batch-size-schedule '0:2 170:4' --lr 5",
        "--iterations-to-skip 6 --train-samples 5",
        "--no-load-optim",
    ],
)
def test_a_cooldown_takes_exactly_its_steps(branch, flags):
    log = branch.plus(f"{COOLDOWN} {flags}").train()
    expected = {5: 0.008, 6: 0.006, 7: 0.004, 8: 0.002}  # the log has the next step's
    if "skip" in flags:
        del expected[6]
    assert logged(log, "learning rate") == pytest.approx(expected)
    assert "the rate is 1.000e-02 at step 5" in log
    assert "it decays in steps 5 to 8" in log
    assert "before its schedule ends" not in log


def test_a_cooldown_starts_at_the_parents_rate_even_within_a_cooldown(branch, tmp_path):
    branch.plus(f"{COOLDOWN} --exit-interval 6").train()
    again = f"--branch-from {tmp_path}/own --load {tmp_path}/new --save {tmp_path}/new --cooldown-iters 2 --min-lr 0"
    assert logged(branch.plus(f"{COOLDOWN} {again}").train(), "learning rate") == pytest.approx({7: 0.003, 8: 0})


@pytest.mark.parametrize("flags", ["--ckpt-step 4", "--no-load-optim"])
def test_a_requeued_branch_has_the_bits_of_an_uninterrupted_one(llama, two_corpora, tmp_path, flags):
    job = llama.plus("--num-layers 2 --eval-iters 0 --vocab-size 1499 --split 1 --data-path 1 a --train-iters 9")
    job.plus(f"--save {tmp_path}/parent --global-batch-size 2 --exit-interval 4").train()
    changes = f"--data-path 1 {tmp_path}/a 2 {tmp_path}/b --seq-length 16 --max-position-embeddings 16 --rotary-base 99"
    job = job.plus(f"--branch-from {tmp_path}/parent {flags} {COOLDOWN} {changes} --global-batch-size 4 {SHARDED}")
    job = job.plus(PP2 if "step" in flags else TP2)
    log = job.plus(f"--save {tmp_path}/whole").train()
    assert "--rotary-base is 50.0 in the checkpoint, but 99.0 here" in log
    assert "fresh epochs begin" in log
    assert "the run's length went from 18 to 24 samples" in log
    assert "training data: 16 more samples" in log
    assert "--allow-data-repeats" not in log
    requeued = job.plus(f"--save {tmp_path}/own --load {tmp_path}/own --exit-interval 2")
    assert [list(logged(requeued.train(), "lm loss")) for _ in range(3)] == [[5, 6], [7, 8], []]
    assert contents(tmp_path / "own/iter_0000008") == contents(tmp_path / "whole/iter_0000008")
    assert read_manifest(tmp_path / "own/iter_0000008").run.consumed_tokens == 4 * 2 * 9 + 4 * 4 * 16


def test_a_branch_that_is_killed_within_a_save_ends_with_the_same_bits(branch, tmp_path):
    job = branch.plus(f"{COOLDOWN} --save-interval 1 --async-save --global-batch-size 8", dp=2)
    job.plus(f"--save {tmp_path}/whole --load {tmp_path}/whole").train()
    with pytest.raises(UserError, match="rank 1 ended with status -9"):
        job.train(before=kill_rank_1_in_step_7)
    assert list(logged(job.train(), "lm loss")) in ([6, 7, 8], [7, 8])
    assert contents(tmp_path / "own/iter_0000008") == contents(tmp_path / "whole/iter_0000008")


def kill_rank_1_in_step_7(mpu):
    def kill(trainer):
        if mpu.rank == 1 and trainer.progress.iteration == 6:
            os.kill(os.getpid(), signal.SIGKILL)

    before_step(kill)


def fail_in_the_first_step(mpu, job):
    with mock.patch.object(Trainer, "train_step", side_effect=MemoryError), pytest.raises(MemoryError):
        train(job.config, mpu, job.recipe)


def test_a_branch_that_is_killed_before_its_first_step_keeps_its_start(branch, root):
    later = shutil.move(root / "iter_0000006", root.parent / "later")
    (root / "latest_checkpointed_iteration.txt").write_text("4")
    job = branch.plus(f"--branch-from {root} {COOLDOWN}")
    job.run(fail_in_the_first_step)
    shutil.move(later, root / "iter_0000006")
    (root / "latest_checkpointed_iteration.txt").write_text("6")
    assert list(logged(job.train(), "lm loss")) == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save {root}", "is the run that --branch-from names"),
        ("--load {root}", "is the run that --branch-from names"),
        ("--load {other}", "holds a run that is no branch"),
        ("--branch-from {root}/absent", "holds no checkpoint"),
        ("--branch-from {root}/iter_0000003", r"its run has only the steps \[2, 4, 6\]"),
        ("--train-iters 3", "the branch has no step to take: its parent is at step 4"),
        ("--finetune", "--finetune starts at step 0; drop one"),
        ("--cooldown-iters 2 --min-lr 0.01", "1.000e-02, which is not above --min-lr 0.01"),
        ("--hidden-size 24", "--hidden-size is 20 in the checkpoint"),
    ],
)
def test_a_branch_that_cannot_be_meant_is_refused(branch, root, uninterrupted, flags, message):
    with pytest.raises(UserError, match=message):
        branch.plus(flags.format(root=root, other=uninterrupted)).train()


def test_a_cooldown_needs_a_run_and_keeps_its_flags(six_steps, branch, tmp_path):
    with pytest.raises(UserError, match="needs a run to cool down"):
        six_steps.plus(COOLDOWN, dp=1).train()
    with pytest.raises(UserError, match="needs a checkpoint with a learning rate"):
        six_steps.plus(f"{COOLDOWN} --load {tmp_path}/own --save {tmp_path}/own", dp=1).train()
    branch.without("--train-iters 3").without("--train-iters 6").plus(f"{COOLDOWN} --exit-interval 5").train()
    with pytest.raises(UserError, match="give --cooldown-iters 4 to go on"):
        branch.train()
    with pytest.raises(UserError, match="--cooldown-iters 4 -> 5"):
        branch.plus(f"{COOLDOWN} --cooldown-iters 5").train()
    log = branch.plus(f"{COOLDOWN} --cooldown-iters 2 --override-opt_param-scheduler").train()
    assert logged(log, "learning rate") == {6: 0.002}


def test_a_cooldown_can_be_planned(branch, capsys):
    run("plan", *branch.plus(f"{COOLDOWN} --world-size 1 --top 1").argv)
    assert "--cooldown-iters 4" in capsys.readouterr().out.splitlines()[-1]


def test_a_run_can_cool_down_in_its_own_folder(six_steps, root):
    job = six_steps.plus(f"--load {root} --save {root} {COOLDOWN} --exit-interval 4", dp=1)
    assert [list(logged(job.train(), "lm loss")) for _ in range(2)] == [[7, 8], [9, 10]]


def test_a_branch_never_falls_back_to_an_earlier_step(branch, root):
    flip_a_bit(root / "iter_0000006" / "rank_00000.safetensors")
    with pytest.raises(UserError, match="choose another --ckpt-step"):
        branch.plus(f"--branch-from {root} {COOLDOWN}").train()


def test_fine_tuning_warns_of_rereading_its_parents_data(six_steps, root, two_corpora, capsys):
    job = six_steps.plus(f"--pretrained-checkpoint {root} --train-iters 1", dp=1)
    warning = "from the start, but its weights have been trained on 24 samples"
    assert warning in job.train()
    run("pretrain", *job.argv, "--dry-run")
    assert warning in capsys.readouterr().out
    assert warning not in job.without(f"--data-path {job.config.data.data_path[0]}").plus("--mock-data").train()
