"""What start-up says of the learning rates is what the steps then use."""

import re

import pytest

from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.core.train_state import TrainState
from megalite.errors import UserError
from megalite.training.schedule_check import RemainingSchedule, check_schedule
from tests.support.jobs import logged

WSD = "--lr-decay-style WSD --lr-wsd-decay-style linear --lr-wsd-decay-iters 4 --override-opt_param-scheduler"
AT_STEP_20 = TrainState(iteration=20, consumed_train_samples=240, scheduled_samples=240)


def remaining(job, progress=AT_STEP_20, earlier=None):
    return RemainingSchedule(job.config, LRScheduler.of(job.config), progress, earlier)


def said(job, progress=AT_STEP_20, earlier=None):
    lines = []
    check_schedule(remaining(job, progress, earlier), lines.append)
    return lines


@pytest.mark.parametrize(
    ("flags", "progress", "line"),
    [
        (
            f"{WSD} --train-iters 24",
            AT_STEP_20,
            "1.000e-02 at step 21, peaks with 1.000e-02 at step 21, and is 2.500e-03 at step 24; "
            "it decays in steps 21 to 24",
        ),
        (
            "--lr-decay-style linear --lr-warmup-iters 2 --lr-decay-iters 6 --min-lr 0.001 --train-iters 9",
            TrainState(),
            "0.000e+00 at step 1, peaks with 1.000e-02 at step 3, and is 1.000e-03 at step 9; "
            "it decays in steps 3 to 6",
        ),
        (
            f"{WSD} --lr-wsd-decay-iters 0 --train-iters 24",
            AT_STEP_20,
            "1.000e-02 at step 21, peaks with 1.000e-02 at step 21, and is 1.000e-02 at step 24; "
            "no step of the decay is among them",
        ),
    ],
)
def test_the_schedule_that_is_left_is_described(gpt2, flags, progress, line):
    assert said(gpt2.plus(flags), progress) == [f"schedule: the rate is {line}"]


@pytest.mark.parametrize("batch", [6, 14, 24])
def test_a_cool_down_with_another_batch_is_told_the_flags_that_give_it(gpt2, batch):
    job = gpt2.plus(f"{WSD} --train-iters 24 --global-batch-size {batch}")
    if batch < 12:
        with pytest.raises(UserError, match="the learning rate is 0 in every step that is left, 21 to 24") as error:
            said(job)
        message = str(error.value)
    else:
        message = said(job)[1]
        assert message.startswith(
            "warning: the run will end at a learning rate of 1.000e-02" if batch == 24 else "warn"
        )
    advised = remaining(job.plus(re.search(r"give (--\S+ \d+)", message)[1]))
    assert [advised.rate(step) for step in range(21, 26)] == pytest.approx([0.01, 0.0075, 0.005, 0.0025, 0])


@pytest.mark.parametrize(
    ("flags", "problem", "floor"),
    [
        ("--global-batch-size 6 --min-lr 0.002", "jumps from the checkpoint's 1.000e-02 to 2.000e-03", 0.002),
        ("--global-batch-size 11 --micro-batch-size 1", "steps 24 to 24 have a learning rate of 0", 0),
        ("--global-batch-size 60", "jumps from the checkpoint's 1.000e-02 to 8.000e-03", 0),  # it warms up again
    ],
)
def test_a_cool_down_that_is_only_partly_lost_is_told_the_flags_that_give_it(gpt2, flags, problem, floor):
    stable = gpt2.plus(f"{WSD} --lr-warmup-iters 5 --train-iters 100")
    job = stable.plus(f"--train-iters 24 {flags}")
    _, warning = said(job, earlier=LRScheduler.of(stable.config))
    assert problem in warning
    advice = warning.partition("give ")[2]
    if "(in place of" in advice:
        job = job.without("--lr-warmup-iters 5")
    advised = job.plus(advice.replace("(in place of --lr-warmup-iters)", ""))
    expected = [floor + (0.01 - floor) * share for share in (1, 0.75, 0.5, 0.25)]
    assert [remaining(advised).rate(step) for step in range(21, 25)] == pytest.approx(expected)
    assert len(said(advised, earlier=LRScheduler.of(stable.config))) == 1


@pytest.mark.parametrize("flags", ["--decoupled-min-lr 0.001", "--lr 0"])
def test_a_decoupled_rate_does_not_hide_a_rate_of_zero(gpt2, flags):
    with pytest.raises(UserError, match="is 0 in every step"):
        said(gpt2.plus(f"{WSD} --train-iters 24 --global-batch-size 6 --decoupled-lr 0.01 {flags}"))


def test_a_resume_onto_the_floor_is_warned_of(gpt2, tmp_path):
    job = gpt2.plus(f"{WSD} --train-iters 9 --min-lr 0.001 --num-layers 1 --eval-iters 0 --load {tmp_path}")
    job.plus(f"--save {tmp_path} --exit-interval 4").train()
    log = job.plus("--train-iters 5 --global-batch-size 6").train()
    assert "at step 5 the learning rate jumps from the checkpoint's 1.000e-02 to 1.000e-03; for the decay" in log


def test_a_rate_of_zero_may_be_asked_for_and_a_finished_run_is_left_alone(gpt2):
    assert "0.000e+00" in said(gpt2.plus("--lr 0 --train-iters 24"))[0]
    assert said(gpt2.plus("--lr-decay-style linear --train-iters 20")) == []


def test_skipped_steps_leave_a_run_hot_and_its_advice_finishes_the_decay(gpt2, tmp_path):
    flags = "--lr-decay-style linear --train-iters 5 --iterations-to-skip 2 3 --num-layers 1 --eval-iters 0"
    job = gpt2.plus(f"{flags} --save {tmp_path} --load {tmp_path}")
    log = job.train()
    assert "and is 6.000e-03 at step 5" in log
    assert logged(log, "learning rate") == {1: 0.008, 4: 0.006, 5: 0.004}
    for tense in ("will end", "has ended"):
        assert f"the run {tense} at a learning rate of 4.000e-03, 24 samples before" in log
    log = job.plus(re.search("resume with (.*)", log)[1]).train()
    assert logged(log, "learning rate") == {6: 0.002, 7: 0}
    assert "warning: the run" not in log


def test_wsd_without_a_cool_down_keeps_the_peak(gpt2):
    scheduler = LRScheduler.of(gpt2.plus(f"{WSD} --lr-wsd-decay-iters 0 --min-lr 0.001").config)
    rates = [scheduler.at(samples).lr for samples in (0, 35, 36, 37)]
    assert rates == pytest.approx([0.01, 0.01, 0.01, 0.001], rel=1e-14)  # as in Megatron
