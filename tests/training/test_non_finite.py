"""Loss scaling, and steps that are not finite."""

import functools
import itertools

import pytest
import torch

from megalite.config.training import OptimizerConfig
from megalite.core.train_state import LossScale
from megalite.errors import UserError
from megalite.model.block import Block
from tests.support.jobs import PP2, SHARDED, TP2, logged


def test_the_scale_follows_megatrons_rule():
    config = OptimizerConfig(initial_loss_scale=16, min_loss_scale=2, loss_scale_window=3, hysteresis=2)
    scale, values = LossScale.initial(config), []
    for outcome in "x.x..x...xxxx":
        scale = scale.after_overflow(config) if outcome == "x" else scale.after_good_step(config)
        values.append(scale.value)
    assert values == [16, 16, 8, 8, 8, 4, 4, 4, 8, 8, 4, 2, 2]


def overflow(rank, steps, mpu):
    """In the gradient that one rank's first block passes back, in one microbatch."""
    original, passes = Block.forward, itertools.count()

    def forward(block, hidden, context):
        output, _ = original(block, hidden, context)
        if mpu.rank == rank and context.training and block.name.endswith(f".{2 * mpu.pp.index}"):
            step, microbatch = divmod(next(passes), 6 // mpu.dp.size)
            if step + 1 in steps and microbatch == 1:
                output.register_hook(lambda grad: grad * torch.inf)
        return output, None

    Block.forward = forward


@pytest.mark.parametrize(
    ("flags", "rank"),
    [
        (f"--fp16 --initial-loss-scale 64 {SHARDED}", 0),
        ("--fp16 --initial-loss-scale 64 --zero-stage 3 --optimizer-cpu-offload", 1),
        ("--bf16 --no-check-for-nan-in-loss-and-grad", 2),
        ("--bf16 --no-check-for-nan-in-loss-and-grad --zero-stage 2", 3),
    ],
)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(gpt2, flags, rank):
    run = gpt2.plus(f"{flags} {PP2}", dp=2).record(before=functools.partial(overflow, rank, [2]))
    for kind in ("weights", "moments"):
        first, second, third = (step[kind] for step in run["steps"])
        assert all(torch.equal(first[name], second[name]) for name in first)
        assert all(third[name].isfinite().all() and not torch.equal(second[name], third[name]) for name in first)


def test_the_report_names_the_step_the_rank_and_the_first_layer_and_nothing_is_saved(gpt2, tmp_path):
    job = gpt2.plus(f"--bf16 {PP2} --zero-stage 3 --save {tmp_path} --save-interval 1", dp=2)
    origin = "first in the backward pass of Block decoder.layers.2, microbatch 1, on rank 3"
    with pytest.raises(UserError, match=f"gradient is not finite at iteration 2: {origin}. "):
        job.train(before=functools.partial(overflow, 3, [2]))
    assert [path.name for path in tmp_path.glob("iter*")] == ["iter_0000001"]
    log = job.plus("--no-check-for-nan-in-loss-and-grad").train(before=functools.partial(overflow, 3, [2]))
    assert f"step 2 is not finite and was skipped: {origin}" in log


def nan_in_forward(mpu):
    original = Block.forward

    def forward(block, hidden, context):
        spoilt = mpu.rank == 1 and block.name == "decoder.layers.1"
        return original(block, hidden, context)[0] * (torch.nan if spoilt else 1), None

    Block.forward = forward


def test_a_nan_is_traced_back_through_later_stages_and_other_ranks(gpt2):
    origin = "loss is not finite at iteration 1: first in the forward pass of Block decoder.layers.1, microbatch 0"
    with pytest.raises(UserError, match=f"{origin}, on rank 1. "):
        gpt2.plus(f"{TP2} {PP2}").train(before=nan_in_forward)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bf16", "gradient is not finite at iteration 1:"),
        ("--fp16 --initial-loss-scale 2", "3, at a loss scale of 1:"),
        ("--no-check-for-nan-in-loss-and-grad --max-consecutive-skipped-steps 2", "iteration 3: .* more in a row"),
    ],
)
def test_a_run_that_cannot_recover_stops(gpt2, flags, message):
    with pytest.raises(UserError, match=message):
        gpt2.plus(f"{flags} {PP2}").record(before=functools.partial(overflow, 1, [1, 2, 3]))


def test_skipped_steps_use_data_and_leave_the_schedule(gpt2):
    log = gpt2.plus("--fp16 --initial-loss-scale 4194304 --hysteresis 1 --train-iters 12 --lr-warmup-iters 11").train()
    skipped = [step for step, count in logged(log, "number of skipped iterations").items() if count]
    assert 1 in skipped
    assert len(skipped) < 12
    assert logged(log, "loss scale")[12] == 2 ** (22 - len(skipped))
    assert logged(log, "consumed samples")[12] == 144
    assert logged(log, "learning rate")[12] == pytest.approx(0.01 * (12 - len(skipped)) / 11)
    assert not logged(log, "lm loss").keys() & skipped
