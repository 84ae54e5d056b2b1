"""Capture and replay. The equivalence tests also run it, since it is on by default."""

import contextlib
import functools
import itertools
import weakref
from collections import Counter

import pytest
import torch

from megalite.core.kernels.gemm import Gemm
from megalite.core.pipeline.stage import _probe_sum
from megalite.core.pipeline.unit_runner import UnitRunner
from megalite.core.replay import Replayed, call_with_autograd, host_call
from megalite.errors import UserError
from megalite.model import block as block_module
from megalite.model.mlp import MLP
from megalite.training.recipe import Recipe
from tests.support.jobs import (
    CP2,
    EP2,
    EXPERTS,
    GEMMA,
    GPT_OSS,
    GRID,
    MLA,
    MTP,
    OLMO,
    PP2,
    SP,
    TP2,
    assert_same_bits,
    logged,
)
from tests.support.observe import warm_step

SHARED = "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate"


def run_through(function, *args, send=None):
    passes = function(*args)
    results = [next(passes)]
    with contextlib.suppress(StopIteration):
        while True:
            results.append(passes.send(send))
    return results


def test_a_replay_runs_the_operators_and_host_calls_on_new_tensors_and_no_other_python():
    weight, calls = torch.tensor([2.0, 3.0]), Counter()

    @host_call
    def count(x):
        calls["host"] += 1
        return x + calls["host"]

    def function(x):
        calls["python"] += 1
        y = count(x=x * weight)
        grad = yield y
        yield grad * y

    replayed = Replayed(function, [weight], "test")
    run_through(replayed, torch.ones(2), send=torch.ones(2))
    weight += 1
    y, product = run_through(replayed, torch.tensor([10.0, 20.0]), send=torch.tensor([1.0, -1.0]))
    assert (y.tolist(), product.tolist()) == ([32, 82], [32, -82])
    assert calls == {"python": 1, "host": 2}


def test_inputs_that_are_one_tensor_in_the_capture_may_differ_in_a_replay():
    def function(x, y):
        yield x - 2 * y

    replayed, x = Replayed(function, [], "test"), torch.ones(1)
    run_through(replayed, x, x)
    assert run_through(replayed, x, 5 * x) == [-9]


def test_a_capture_that_is_abandoned_or_still_open_is_not_replayed():
    def function(x):
        grad = yield x + 1
        yield grad * x

    replayed, x = Replayed(function, [], "test"), torch.full((1,), 3.0)
    next(replayed(x))
    still_open = replayed(x)
    next(still_open)
    assert run_through(replayed, 2 * x, send=x) == [7, 18]
    assert replayed.replay is None
    still_open.send(x + 0)
    next(still_open, None)
    assert replayed.replay is not None


def test_what_a_replay_would_not_read_again_is_refused():
    stray = torch.ones(3)

    def reads_a_stray_tensor(x):
        yield x + stray

    def reads_a_number(x):
        yield x * x.sum().item()

    for function, message in [(reads_a_stray_tensor, "came from outside"), (reads_a_number, "would not read")]:
        with pytest.raises(AssertionError, match=message):
            run_through(Replayed(function, [], "test"), torch.ones(3))


def test_a_suspended_replay_keeps_only_what_a_later_pass_reads():
    made = []

    @host_call
    def make(x):
        result = x + 1
        made.append(weakref.ref(result))
        return result

    def function(x):
        saved = make(make(x))
        yield make(saved)
        yield saved.sum()

    replayed = Replayed(function, [], "test")
    run_through(replayed, torch.ones(1))
    passes = replayed(torch.ones(1))
    next(passes)
    assert [tensor() is not None for tensor in made[3:]] == [False, True, False]


def test_a_call_with_autograd_follows_its_arguments_in_a_replay():
    class Power:
        def __init__(self, exponent):
            self.exponent = exponent

    def function(x, power):
        x = x.detach().requires_grad_()
        y = call_with_autograd(lambda x, power: x**power.exponent, (2 * x,), power)
        grad = yield y.detach()
        yield torch.autograd.grad(y, x, grad)[0]

    replayed = Replayed(function, [], "test")
    assert run_through(replayed, torch.ones(1), Power(2), send=torch.ones(1)) == [4, 8]
    assert run_through(replayed, torch.ones(1), Power(3), send=torch.ones(1)) == [8, 24]


@pytest.mark.parametrize(
    ("model", "flags", "dp"),
    [
        ("gpt2", "--attention-dropout 0", 1),
        ("gpt2", f"--bf16 {TP2} --recompute-activations --recompute-modules mlp", 1),
        ("gpt2", f"--fp16 --loss-scale 8 {GRID} --recompute-granularity full --recompute-num-layers 2", 1),
        ("llama", f"--bf16 {PP2} --pipeline-schedule zb-v --zero-stage 3", 2),
        ("llama", f"--bf16 {TP2} {SP} --tp-comm-overlap {CP2}", 1),
        ("gpt2", f"--fp16 {EXPERTS} {SHARED} {TP2} {SP} --initial-loss-scale 8 --loss-scale-window 1", 1),
        ("llama", f"--bf16 {EXPERTS} {SHARED} {EP2} --moe-layer-recompute", 2),
        ("gpt2", f"--bf16 --attention-dropout 0 {GEMMA} {TP2} {SP}", 1),
        ("llama", f"--bf16 {OLMO} {TP2}", 1),
        ("gpt2", f"--bf16 --attention-dropout 0 {GPT_OSS} {EXPERTS}", 1),
        ("llama", f"--bf16 {MLA} {MTP} {TP2} {SP}", 1),
    ],
)
def test_replay_changes_no_bit(model, flags, dp, request):
    job = request.getfixturevalue(model).plus(f"{flags} --seq-length 8 --train-iters 2 --eval-iters 1", dp=dp)
    assert_same_bits(job.record(), job.plus("--no-block-replay").record())


def python_passes_of_second_step(mpu, job, change):
    """Return how often each block's modules ran. `change(block)` may give a context for the step."""
    session, step = warm_step(mpu, job)
    passes, can_fuse = Counter(), block_module.can_fuse

    def counted(module, *classes):  # a pass asks once about its attention, and a patched method would end the replay
        passes[module] += 1
        return can_fuse(module, *classes)

    block_module.can_fuse = counted
    blocks = session.trainer.units[1:4]
    context = change(blocks[1])
    with context if isinstance(context, contextlib.AbstractContextManager) else contextlib.nullcontext():
        step()
    session.close()
    return [passes[block.self_attention] for block in blocks]


def change_nothing(block):
    pass


def hook_a_linear_layer(block):
    block.mlp.linear_fc1.register_forward_hook(lambda *_: None)


def hook_a_gradient(block):
    block.input_layernorm.weight.register_hook(lambda grad: grad)


def patch_a_class(block):
    forward = MLP.forward
    MLP.forward = lambda *args: forward(*args)


def patch_another_method(block):
    block.mlp.without_bias = functools.partial(MLP.without_bias, block.mlp)


def hook_every_module(block):
    torch.nn.modules.module.register_module_forward_hook(lambda *_: None)


def offload_activations(block):
    return torch.autograd.graph.save_on_cpu()


def hook_the_block(block):
    def check(block, inputs, output):
        assert isinstance(inputs[0], torch.Tensor)
        assert isinstance(output.hidden, torch.Tensor)

    block.register_forward_hook(check)


@pytest.mark.parametrize(
    ("flags", "change", "expected"),
    [
        ("", change_nothing, [0, 0, 0]),
        ("--recompute-granularity full", change_nothing, [0, 0, 0]),
        (EXPERTS, change_nothing, [0, 0, 0]),
        ("--no-block-replay", change_nothing, [6, 6, 6]),
        ("", hook_a_linear_layer, [0, 6, 0]),
        ("", hook_a_gradient, [0, 6, 0]),
        ("", hook_the_block, [1, 6, 1]),  # its neighbours are captured again, with no deferred add
        ("", patch_another_method, [0, 6, 0]),
        ("", patch_a_class, [6, 6, 6]),
        ("", hook_every_module, [6, 6, 6]),
        ("", offload_activations, [6, 6, 6]),
    ],
)
def test_a_block_is_replayed_until_a_script_watches_it(gpt2, flags, change, expected):
    assert gpt2.plus(flags).run(python_passes_of_second_step, change) == [expected]


def captures_of_each_unit(mpu, job):
    session, step = warm_step(mpu, job)
    scales = {session.trainer.loss_scale}
    for _ in range(2):
        step()
        scales.add(session.trainer.loss_scale)
    assert len(scales) == 3
    session.close()
    return {len(runner._captures) for stage in session.trainer._executor.stages.values() for runner in stage._runners}


def test_one_capture_serves_every_loss_scale(gpt2):
    assert gpt2.plus(f"{EXPERTS} --fp16 --initial-loss-scale 8 --loss-scale-window 1").run(captures_of_each_unit) == [
        {1}
    ]


def outputs_that_hooks_kept(mpu, job):
    session, step = warm_step(mpu, job)
    kept = []
    for block in session.trainer.units[1:3]:
        last_module = block.mlp.linear_fc2 if isinstance(block.mlp, MLP) else block.mlp.experts
        last_module.register_forward_hook(lambda module, inputs, output: kept.append(output))
    step()
    session.close()
    return [x.untyped_storage().nbytes() == x.nbytes for x in kept]


def test_a_deferred_add_frees_nothing_that_a_script_has_seen(llama):
    assert llama.plus(EXPERTS).run(outputs_that_hooks_kept) == [[True] * 12]


def nan_in_one_gemm(method, place, mpu):
    """In the fourth microbatch of the second block, which is replayed."""
    start, calls = UnitRunner.__init__, itertools.count()

    def init(runner, unit, *args, **options):
        start(runner, unit, *args, **options)
        if unit.name == "decoder.layers.1":
            unit.mlp.linear_fc1._gemm = spoilt_gemm

    def spoilt(gemm, *args):
        product = getattr(Gemm, method)(gemm, *args)
        if next(calls) == 3:
            product[place] = torch.nan
        return product

    spoilt_gemm = type("Spoilt", (Gemm,), {method: host_call(spoilt)})()
    UnitRunner.__init__ = init


@pytest.mark.parametrize(("method", "where"), [("forward", "forward"), ("dgrad", "backward")])
@pytest.mark.parametrize("place", [(5, 3), (17, 0)])
def test_a_nan_in_a_replay_is_traced_to_its_block(gpt2, method, where, place):
    with pytest.raises(UserError, match=f"first in the {where} pass of Block decoder.layers.1, microbatch 3"):
        gpt2.plus("--hidden-size 12").train(before=functools.partial(nan_in_one_gemm, method, place))


@pytest.mark.parametrize("shape", [(12, 12), (37, 12), (5, 12), (9, 2), (9, 1)])
def test_a_blocks_probe_sees_every_row_and_column(shape):
    places = [(row, slice(None)) for row in range(shape[0])] + [(slice(None), column) for column in range(shape[1])]
    for place in places:
        x = torch.zeros(shape)
        x[place] = torch.nan
        assert _probe_sum(x, of_stock_block=True).isnan(), place


def samples_of_many_lengths(*_):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(96, (3 + index // 2 % 7,), generator=generator) for index in range(36)]


def dicts_of_many_lengths(*_):
    samples = []
    for ids in samples_of_many_lengths():
        positions = torch.arange(len(ids) - 1)
        samples.append({"tokens": ids[:-1], "labels": ids[1:], "position_ids": positions, "loss_mask": positions >= 0})
    return samples, samples, None


def short_samples(*_):
    samples = [sample for sample in dicts_of_many_lengths()[0] if len(sample["tokens"]) == 4]
    return samples, samples, None


def test_the_balancing_losses_follow_the_samples_own_length(gpt2):
    job = gpt2.without("--eod-mask-loss").plus(
        f"{EXPERTS} --hidden-dropout 0 --attention-dropout 0 --global-batch-size 4 --train-iters 1 --eval-iters 0",
        recipe=Recipe(dataset=short_samples),
    )
    longer, exact = job.train(), job.plus("--seq-length 4").train()
    for loss in ("load_balancing_loss", "seq_load_balancing_loss"):
        assert logged(longer, loss) == logged(exact, loss) != {}


def test_microbatches_of_changing_length_are_not_replayed_at_another(gpt2):
    job = gpt2.without("--eod-mask-loss").plus(recipe=Recipe(dataset=dicts_of_many_lengths))
    assert_same_bits(job.record(), job.plus("--no-block-replay").record())
