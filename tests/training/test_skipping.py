"""Steps that are skipped because they are listed, or because their gradient norm is a spike."""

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
