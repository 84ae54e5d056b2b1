"""Steps that are left out, and a W&B run that goes on."""

import os

import pytest

from megalite.errors import UserError
from megalite.training.bad_steps import SPIKE_WINDOW
from megalite.training.trainer import Trainer
from tests.support.cluster import assert_same_checkpoint
from tests.support.jobs import logged

SPIKE = SPIKE_WINDOW + 2
SMALL = "--num-layers 1 --global-batch-size 4 --eval-iters 0"


def magnify(steps):
    """The loss's gradient is 1000 times too large in these steps, and the trainer does not know."""
    run = Trainer._run_pipeline

    def magnified(trainer, microbatches, *, training):
        scale = Trainer.loss_scale
        Trainer.loss_scale = 1000.0 if trainer.progress.iteration + 1 in steps else 1.0
        try:
            return run(trainer, microbatches, training=training)
        finally:
            Trainer.loss_scale = scale

    Trainer._run_pipeline = magnified


def one_spike(mpu):
    magnify({SPIKE})


def lasting_rise(mpu):
    magnify(range(SPIKE, 1000))


def test_a_spike_is_skipped_like_a_listed_step_also_after_a_resume(gpt2, tmp_path):
    job = gpt2.plus(f"{SMALL} --train-iters {SPIKE + 2} --lr-decay-style cosine", strict=False)
    listed = job.plus(f"--iterations-to-skip {SPIKE} --save {tmp_path}/listed").train()
    assert set(range(1, SPIKE + 3)) - logged(listed, "lm loss").keys() == {SPIKE}
    assert logged(listed, "consumed samples")[SPIKE + 1] == 4 * (SPIKE + 1)

    guarded = job.plus(f"--skip-grad-norm-spikes 10 --save {tmp_path}/guarded --load {tmp_path}/guarded")
    guarded.plus(f"--exit-interval {SPIKE - 1}").train()
    log = guarded.train(before=one_spike)
    assert logged(log, "number of skipped iterations") == {SPIKE: 1, SPIKE + 1: 0, SPIKE + 2: 0}
    assert f"step {SPIKE} is a spike and was skipped" in log
    assert_same_checkpoint(tmp_path / "guarded", tmp_path / "listed")


def test_the_limit_on_skips_counts_through_a_resume_and_a_lasting_rise_is_accepted(gpt2, tmp_path):
    job = gpt2.plus(f"{SMALL} --train-iters {SPIKE + 20} --skip-grad-norm-spikes 10", strict=False)
    job.plus(f"--save {tmp_path} --exit-interval {SPIKE + 1}").train(before=lasting_rise)
    with pytest.raises(UserError, match=rf"step {SPIKE + 2} is a spike.* more in a row"):
        job.plus(f"--load {tmp_path} --max-consecutive-skipped-steps 2").train(before=lasting_rise)
    skipped = logged(job.plus(f"--load {tmp_path}").train(before=lasting_rise), "number of skipped iterations")
    assert (skipped[SPIKE + 2], skipped[SPIKE + 20]) == (1, 0)


def offline(mpu):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def offline_and_failing(mpu):
    import wandb

    def fail(*args, **kwargs):
        raise wandb.Error("no space")

    offline(mpu)
    wandb.Run.log = fail


@pytest.mark.slow
def test_a_resumed_job_continues_its_wandb_run_and_survives_its_failure(gpt2, tmp_path):
    def train(flags, before=offline):
        log = gpt2.plus(f"--wandb-project p --save {tmp_path} {flags}").train(before=before)
        return log, {path.name for path in tmp_path.glob("wandb/**/offline-run-*/*.wandb")}  # run-ID.wandb

    log, first = train("--exit-interval 1")
    assert (len(first), "warning" in log) == (1, False)
    log, resumed = train(f"--load {tmp_path}")
    assert (resumed, "warning" in log, len(list(tmp_path.glob("wandb/**/offline-run-*")))) == (first, False, 2)
    log, afresh = train("", offline_and_failing)
    assert (len(afresh), len(logged(log, "lm loss")), log.count("nothing more is sent to wandb")) == (2, 3, 1)
