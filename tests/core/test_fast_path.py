"""The properties of the fast path that can be counted, and so hold on any device."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megalite.core import comm
from megalite.core.pipeline.stage import Stage
from megalite.training import loop
from megalite.training.trainer import Trainer
from tests.support.jobs import OVERLAP, PP2, SHARDED, SP, TP2, assert_same_run, distance


def warm_step(mpu, job):
    session = job.start(mpu)

    def step():
        return session.trainer.train_step(session.data.train.load)

    step()
    return session, step


class Watch(TorchDispatchMode):
    def __init__(self, observe):
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.observe(function.__name__.split(".")[0], result)
        return result


def count_reads(mpu, job):
    """In each pass of the real loop, logging included."""
    reads, step = [[]], Trainer.train_step
    tolist = torch.Tensor.tolist  # on a CPU it dispatches no operation
    torch.Tensor.tolist = lambda tensor: reads[-1].append("tolist") or tolist(tensor)
    Trainer.train_step = lambda *args: reads.append([]) or step(*args)
    synchronizing = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select")
    with Watch(lambda name, _: name in synchronizing and reads[-1].append(name)):
        loop.train(job.config, mpu, job.recipe)
    return reads[1:]


@pytest.mark.parametrize("flags", ["", "--zero-stage 3"])
def test_a_step_reads_from_the_device_once(llama, flags):
    llama = llama.plus(flags)
    job = llama.plus(f"{TP2} {SP} {PP2} {OVERLAP} --fp16 --loss-scale 8 --log-num-zeros-in-grad --eval-iters 0", dp=2)
    assert job.plus(strict=False).run(count_reads) == [[["tolist"]] * 3] * 8


def peak_fp32_logits(mpu, job):
    _, step = warm_step(mpu, job)
    rows = [0]

    def observe(name, result):
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and result.shape[1:] == (97,):
            rows.append(len(result) if len(result) != job.config.model.hidden_size else 0)  # not the transposed table

    with Watch(observe):
        step()
    return max(rows)


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_fp32_logits_exist_for_part_of_a_microbatch_only(gpt2, precision):
    assert gpt2.plus(precision).run(peak_fp32_logits) == [9]  # of 18 tokens


def saved_for_backward(mpu, job):
    """The most elements that are held for backward at once, and the shapes of all that ever is."""
    _, step = warm_step(mpu, job)
    live, shapes, peak = weakref.WeakSet(), set(), [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            live.add(self)
            shapes.add(tuple(tensor.shape))
            peak.append(sum(saved.tensor.numel() for saved in live))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        step()
    return max(peak), shapes


@pytest.mark.parametrize("flags", ["", "--attention-dropout 0", "--attention-dropout 0 --attention-backend unfused"])
def test_attention_scores_are_never_kept(gpt2, flags):
    [(_, shapes)] = gpt2.plus(flags).run(saved_for_backward)
    assert shapes
    assert not [shape for shape in shapes if shape.count(9) > 1]


def test_recomputation_and_sequence_parallelism_keep_less(gpt2):
    def peak(flags):
        return gpt2.plus(f"--num-layers 6 --ffn-hidden-size 80 --micro-batch-size 12 {flags}").run(saved_for_backward)[
            0
        ][0]

    everything, full = peak(""), "--recompute-granularity full"
    assert peak("--recompute-activations --recompute-modules mlp") < 0.75 * everything
    assert peak(full) < peak(f"{full} --recompute-num-layers 2") < 0.4 * everything
    assert 0.45 * everything < peak(f"{full} --recompute-method block --recompute-num-layers 3") < 0.7 * everything
    assert peak(f"{TP2} {SP}") < 0.52 * everything < peak(TP2)


def units_run_beside_collectives(mpu, job):
    """For each reduction and gather of a step, how many units ran between its start and the wait for it."""
    session, step = warm_step(mpu, job)
    clock, started, spans = [0], {}, {"reduce_scatter": [], "all_gather": []}

    def ticking(original):
        def tick(*args):
            clock[0] += 1
            return original(*args)

        return tick

    def starting(name, original):
        def begin(group, *args, **kwargs):
            pending = original(group, *args, **kwargs)
            if group.size > 1:
                started[pending] = name, clock[0]
            return pending

        return begin

    def wait(pending, original=comm.AsyncHandle.wait):
        if pending in started:
            name, then = started.pop(pending)
            spans[name].append(clock[0] - then)
        return original(pending)

    Stage._run_unit, Stage._backward_unit, comm.AsyncHandle.wait = (
        ticking(Stage._run_unit),
        ticking(Stage._backward_unit),
        wait,
    )
    for name in spans:
        setattr(comm.Group, name, starting(name, getattr(comm.Group, name)))
    step()
    session.close()
    return spans


def test_reductions_and_gathers_overlap_compute_when_asked(gpt2):
    blocking, overlapped = (gpt2.plus(flags, dp=2).run(units_run_beside_collectives)[0] for flags in (SHARDED, OVERLAP))
    assert set(blocking["reduce_scatter"]) == set(blocking["all_gather"]) == {0}
    for spans in overlapped.values():
        assert sum(span > 0 for span in spans) >= 3  # a bucket for each block
    for spans in gpt2.plus("--zero-stage 3", dp=2).run(units_run_beside_collectives)[0].values():
        assert sum(span > 0 for span in spans) >= 3 * 3  # in each microbatch, unasked


def forbid_graph_breaks_and_late_compiles(mpu):
    from torch._dynamo.utils import counters

    update, graphs = Trainer.clip_and_update, []

    def checked_update(trainer, result):
        graphs.append(counters["stats"]["unique_graphs"])
        assert graphs[0] == graphs[-1] == 12, graphs  # the probe and 11 regions, not one for each layer or chunk
        assert not counters["graph_break"]
        update(trainer, result)

    Trainer.clip_and_update = checked_update


def compiled(job):
    return job.without("--no-compile")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_compiled_regions_have_the_reference_gradients(model, request):
    sizes = "--seq-length 300 --max-position-embeddings 300 --global-batch-size 4 --eval-iters 1 --num-layers 4"
    job = request.getfixturevalue(model).plus(f"--fp64 {sizes} --make-vocab-size-divisible-by 128")
    actual = compiled(job).plus(f"{TP2} {SP}").record(before=forbid_graph_breaks_and_late_compiles)
    assert_same_run(actual, job.reference())


@pytest.mark.slow
def test_compiled_bf16_is_as_accurate_as_uncompiled(gpt2):
    job = gpt2.plus("--bf16 --attention-dropout 0 --train-iters 1 --eval-iters 1")
    exact, plain, fast = (
        run["steps"][0]["gradients"] for run in (job.reference(), job.record(), compiled(job).record())
    )
    assert distance(fast, plain) > 0
    assert distance(fast, exact) <= 3 * distance(plain, exact)
