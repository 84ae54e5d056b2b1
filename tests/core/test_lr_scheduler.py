from types import SimpleNamespace

import pytest
import torch
from megatron.core.num_microbatches_calculator import RampupBatchsizeNumMicroBatchesCalculator
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megalite.config.batch_sizes import BatchSizes
from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.errors import UserError
from tests.support.jobs import PP2, Job, logged
from tests.support.reference_gpt import ReferenceGPT

STYLES = ["constant", "linear", "cosine", "inverse-square-root"]
STYLES += [f"WSD {shape}" for shape in ("exponential", "linear", "cosine", "minus_sqrt")]
# Flags, and the warm-up, decay and cooldown that Megatron makes of them at a global batch of 12.
LENGTHS = [
    ("--train-iters 40 --lr-wsd-decay-iters 7", 0, 480, 84),
    ("--train-iters 40 --lr-decay-iters 31 --lr-warmup-iters 3 --lr-wsd-decay-iters 30", 36, 372, 360),
    ("--train-iters 40 --lr-decay-iters 31 --lr-warmup-fraction 0.13 --lr-wsd-decay-iters 7", 0.13 * 372, 372, 84),
    ("--train-samples 485 --lr-warmup-samples 50 --lr-wsd-decay-samples 101", 50, 485, 101),
    ("--train-samples 485 --lr-decay-samples 400 --lr-warmup-fraction .1 --lr-wsd-decay-samples 9", 40.0, 400, 9),
]


def megatrons(style, shape, warmup, decay, cooldown):
    group = {}
    scheduler = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[group]),
        *(1e-4, 1e-2, 3e-3, warmup, decay, style),
        *(0.0, 0.0, decay, "constant"),
        wsd_decay_steps=cooldown,
        lr_wsd_decay_style=shape,
    )
    while True:
        yield group["lr"]
        scheduler.step(12)


@pytest.mark.parametrize(("lengths", "warmup", "decay", "cooldown"), LENGTHS)
@pytest.mark.parametrize("style", STYLES)
def test_learning_rates_are_megatrons(gpt2, style, lengths, warmup, decay, cooldown):
    style, shape = (*style.split(), "linear")[:2]
    flags = f"{lengths} --lr-decay-style {style} --lr-wsd-decay-style {shape} --min-lr 3e-3 --lr-warmup-init 1e-4"
    ours = LRScheduler.of(Job(gpt2.flags.replace("--train-iters 3", "")).plus(flags).config)
    for step, expected in zip(range(45), megatrons(style, shape, warmup, decay, cooldown), strict=False):
        assert ours.at(12 * step).lr == pytest.approx(expected, rel=1e-14)


def test_the_first_update_uses_the_rate_at_zero_and_the_log_shows_the_next(gpt2):
    job = gpt2.plus("--lr-warmup-iters 2")
    run = job.record()
    moved = [
        (step["weights"]["decoder.final_layernorm.bias"] - run["initial"]["decoder.final_layernorm.bias"]).abs().max()
        for step in run["steps"]
    ]
    assert moved[0] == 0 < moved[1] <= 0.0051
    assert logged(job.train(), "learning rate") == {1: 0.005, 2: 0.01, 3: 0.01}


def test_a_warm_up_that_outlasts_the_decay_is_refused(gpt2):
    with pytest.raises(UserError, match="--lr-warmup-iters"):
        LRScheduler.of(gpt2.plus("--lr-warmup-iters 3").config)


@pytest.mark.parametrize("style", ["linear", "cosine"])
def test_the_decay_and_the_decoupled_rate_are_megatrons(gpt2, style):
    flags = f"""--train-iters 40 --lr-decay-style cosine --lr-warmup-iters 3 --decoupled-lr 0.05 --decoupled-min-lr 0.02
        --weight-decay-incr-style {style} --start-weight-decay 0.01 --end-weight-decay 0.3"""
    ours, group = LRScheduler.of(gpt2.plus(flags).config), {"max_lr": 0.05, "min_lr": 0.02}
    theirs = OptimizerParamScheduler(
        SimpleNamespace(param_groups=[group]), *(0, 0.01, 0, 36, 480, "cosine"), *(0.01, 0.3, 480, style)
    )
    for step in range(45):
        assert ours.at(12 * step)[1:] == pytest.approx((group["lr"], group["weight_decay"]), rel=1e-13)
        theirs.step(12)


@pytest.mark.parametrize("ramp", [(4, 2, 48), (2, 1, 7), (1, 1, 100), (6, 3, 1), (3, 3, 101)])
def test_batch_ramps_are_megatrons(ramp):
    ours, theirs = BatchSizes.ramp(ramp, 12), RampupBatchsizeNumMicroBatchesCalculator(12, 1, 1, False, 1, *ramp)
    consumed = 0
    for step in range(60):
        assert (ours.samples_after(step), ours.steps_within(consumed)) == (consumed, step)
        assert ours.steps_within(consumed - 1) == max(step - 1, 0)
        theirs.update(consumed, True)
        assert ours.at(consumed) == theirs.get_current_global_batch_size()
        consumed += ours.at(consumed)


def test_a_step_schedule_counts_tokens():
    sizes = BatchSizes.steps("0:16 2.4B:320, 1T:640", 2048)
    assert (sizes.starts, sizes.sizes) == ((0, 1171875, 488281250), (16, 320, 640))


def test_a_step_of_a_ramp_is_the_step_of_that_batch_size(gpt2):
    job = gpt2.plus("--fp64 --step-batch-size-schedule '0:4 70:12' --lr-decay-style linear --train-iters 4")
    log = job.plus(PP2, dp=2).train()
    assert logged(log, "global batch size") == {1: 4, 2: 4, 3: 12, 4: 12}
    assert logged(log, "learning rate") == pytest.approx(
        {n: 0.01 - 0.01 * c / 48 for n, c in enumerate((4, 8, 20, 32), 1)}
    )
    step = job.plus(PP2, dp=2).record()["steps"][0]
    _, gradients, _ = ReferenceGPT(job.argv).step([job.samples()[0][index] for index in range(4)], 0)
    torch.testing.assert_close(step["gradients"], gradients, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rampup-batch-size 4 5 100", "steps of 5 do not lead from 4 to --global-batch-size 12"),
        ("--rampup-batch-size 4 1 100", "the batch of 5 is not a multiple of --micro-batch-size 2"),
        ("--rampup-batch-size 4 2", "expected START INCREMENT SAMPLES"),
        ("--step-batch-size-schedule 9:4", "must start at 0"),
        ("--step-batch-size-schedule 0=4", "expected TOKENS:BATCH"),
        ("--step-batch-size-schedule 0:24", "must be at least that"),
        ("--start-weight-decay 0", "need --weight-decay-incr-style"),
        ("--window-size 4,4", "expected N,0"),
        ("--window-size 4,0 --window-attn-skip-freq [0,1]*2", "each of the 3 layers"),
        ("--window-size 4,0 --window-attn-skip-freq exit()", "expected a number, or a list"),
    ],
)
def test_bad_schedules_and_patterns_are_named(gpt2, flags, message):
    with pytest.raises(UserError, match=message):
        _ = gpt2.plus(flags).config
