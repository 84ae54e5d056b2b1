"""One command line, run again and again on a folder that may hold other runs' checkpoints."""

import shutil

import pytest

from megalite.checkpoint.folder import TRACKER
from megalite.errors import UserError
from tests.support.checkpoints import contents, flip_a_bit, kept
from tests.support.jobs import logged


@pytest.fixture
def job(six_steps, root):
    return six_steps.plus(f"--load {root} --save {root}", dp=1)


def steps(job):
    return list(logged(job.train(), "lm loss"))


@pytest.mark.parametrize("flags", ["--no-load-optim", "--ckpt-step 4"])
def test_flags_about_the_base_do_not_disturb_a_requeued_finetuning(job, root, tmp_path, flags):
    job = job.plus(f"--finetune {flags} --train-iters 3 --lr-warmup-iters 2")
    job.plus(f"--save {tmp_path}/whole").train()
    job.plus("--exit-interval 1").train()
    assert steps(job) == [2, 3]
    assert contents(root / "iter_0000003") == contents(tmp_path / "whole" / "iter_0000003")


def test_a_step_of_a_pretrained_checkpoint_is_not_looked_for_among_the_runs_own(job, root, tmp_path):
    job = job.plus(f"--pretrained-checkpoint {root} --ckpt-step 4 --load {tmp_path}/own --save {tmp_path}/own")
    assert [steps(job.plus("--exit-interval 1")) for _ in range(2)] == [[1], [2]]


def test_a_dropped_optimizer_and_a_missing_base_are_announced(job, tmp_path):
    assert "schedule start afresh" in job.plus("--no-load-optim").train()
    log = job.plus(f"--finetune --load {tmp_path}/new --save {tmp_path}/new --exit-interval 1").train()
    assert "warning: --finetune has no weights" in log


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_finetuning_does_not_start_over_when_the_tracker_is_lost(job, root, damage):
    job = job.plus("--finetune --exit-interval 1")
    job.train()
    damage(root / TRACKER)
    assert steps(job) == [2]


@pytest.mark.parametrize("flag", ["--finetune", ""])
def test_finetuning_falls_back_past_the_checkpoints_of_its_base(job, root, flag):
    job = job.plus("--save-interval 0")
    for stop in (1, 3):
        job.plus(f"--finetune --exit-interval {stop}").train()
    flip_a_bit(root / "iter_0000003" / "rank_00000.safetensors")
    assert steps(job.plus(f"{flag} --exit-interval 2")) == [2]


def test_a_fallback_passes_over_a_save_that_megatron_never_finished(job, root):
    shutil.rmtree(root / "iter_0000004")
    (root / "iter_0000004").mkdir()
    (root / "iter_0000004" / "__0_0.distcp").touch()
    flip_a_bit(root / "iter_0000006" / "manifest.json")
    log = job.plus("--exit-interval 3").train()
    assert "iter_0000006/manifest.json is damaged" in log
    assert list(logged(log, "lm loss")) == [3]


def test_retention_spares_the_base_after_finetune_is_dropped(job, root):
    job = job.plus("--train-iters 7 --save-interval 0 --keep-last-checkpoints 1")
    job.plus("--finetune --exit-interval 1").train()
    job.train()
    assert kept(root) == ["2", "4", "6", "7"]


def test_retention_spares_the_run_that_a_forgotten_load_left_behind(six_steps, root):
    log = six_steps.plus(f"--save {root} --train-iters 7 --save-interval 5 --keep-last-checkpoints 1", dp=1).train()
    assert f"give --load {root}" in log
    assert kept(root) == ["2", "4", "6", "7"]


def test_an_evaluation_leaves_the_save_folder_alone(job, root, tmp_path):
    job = job.plus("--skip-train --eval-iters 1 --ckpt-step 2")
    assert "warning" not in job.train()
    job.plus(f"--save {tmp_path}/new").train()
    assert not (tmp_path / "new").exists()


def test_a_damaged_base_is_not_blamed_on_the_empty_load_folder(job, root, tmp_path):
    (root / "iter_0000006" / "rank_00000.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match=r"iter_0000006/rank_00000\.safetensors is damaged") as error:
        job.plus(f"--pretrained-checkpoint {root} --load {tmp_path}/own --save {tmp_path}/own").train()
    assert f"{tmp_path}/own" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ckpt-step 2", "needs a --load folder"),
        ("--ckpt-step 2 --load {tmp}/new --save {tmp}/new", "needs a --load folder"),
        ("--ckpt-step 2 --load {root}/iter_0000002", "is one checkpoint"),
        ("--load {tmp}/loop --save {tmp}/loop", "is not a folder that can be written"),
    ],
)
def test_a_start_that_cannot_be_the_one_asked_for_fails_and_is_not_finished(six_steps, root, tmp_path, flags, message):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "status").write_text("finished")
    with pytest.raises(UserError, match=message):
        six_steps.plus(f"{flags.format(tmp=tmp_path, root=root)} --status-file {tmp_path}/status", dp=1).train()
    assert (tmp_path / "status").read_text() == "running\n"


def test_flags_about_saves_are_reported_when_nothing_is_saved(six_steps):
    log = six_steps.plus("--async-save --exit-interval 1", dp=1).train()
    assert "no effect here: --save-interval (needs --save) --async-save (needs --save)" in log
    assert log.count("--async-save (needs --save)") == 1
