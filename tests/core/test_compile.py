"""The default path, with torch.compile. Most other tests pass --no-compile, because compiling takes long."""

import gc
import os

import pytest
import torch
from torch._dynamo.utils import counters

from megalite.cluster.launch import LocalRanks
from megalite.core.kernels.compiled import CompiledFunction
from megalite.core.layout import Layout
from megalite.training.trainer import Trainer
from tests.support.fake_kernels import lose_the_compiler
from tests.support.jobs import (
    EXPERTS,
    GEMMA,
    GPT_OSS,
    MLA,
    MTP,
    OLMO,
    OVERLAP,
    PP2,
    SP,
    TP2,
    assert_same_bits,
    assert_same_run,
    distance,
)
from tests.support.ranks import run_ranks

SHORT = "--fp64 --seq-length 8 --global-batch-size 8 --train-iters 2 --eval-iters 1"


def compiled(job):
    return job.without("--no-compile")


class ThisProcess:
    """Runs a job where it finds what this process has compiled: one rank here, and several in forks."""

    def __init__(self, mpu):
        self.mpu = mpu

    def run_ranks(self, layout, function, *args):
        if layout.size() == 1:
            return [call_compiled(self.mpu, function, args)]
        return LocalRanks(start_method="fork", strict=True).run(layout, lambda mpu: call_compiled(mpu, function, args))


def call_compiled(mpu, function, args):
    """Call the function, and fail unless it runs compiled code, all without graph breaks."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(mpu, *args)
    names = {event.name() for event in profile.profiler.kineto_results.events()}
    assert {"_RunGraphs", "_RunGraphsBackward"} <= names
    assert not counters["graph_break"]
    return result


def record_in_turn(mpu, jobs):
    # Neither autograd's threads for a GPU nor Inductor's pool of threads would survive a fork.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from torch._inductor import config as inductor_config

    inductor_config.compile_threads = 1
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or Dynamo would fall back to eager code
    return [compiled(job).plus(machine=ThisProcess(mpu)).record() for job in jobs]


def check_with_shared_compilations(*jobs):
    [records] = run_ranks(Layout(), record_in_turn, jobs)
    for job, record in zip(jobs, records, strict=True):
        assert_same_run(record, job.reference())


def test_compiled_gpt2_and_experts_have_the_reference_gradients(gpt2):
    check_with_shared_compilations(gpt2.plus(SHORT), gpt2.plus(f"{SHORT} {EXPERTS}"))


@pytest.mark.slow
def test_compiled_variants_have_the_reference_gradients(gpt2):
    variants = (f"{GEMMA} --z-loss-weight 0.2", f"{OLMO} {GPT_OSS} {EXPERTS}", f"{MLA} {MTP} --mtp-num-layers 1")
    check_with_shared_compilations(*(gpt2.plus(f"{SHORT} {flags} --num-layers 1") for flags in variants))


def test_compiled_llama_has_the_reference_gradients_alone_and_under_tp_pp_and_zero_3(llama):
    # The first model has the sizes of a TP rank of the second, so the eight ranks have little left to compile.
    half = llama.plus(f"{SHORT} --num-attention-heads 6 --num-query-groups 3 --ffn-hidden-size 21")
    check_with_shared_compilations(half, llama.plus(f"{SHORT} {TP2} {PP2} --zero-stage 3", dp=2))


@pytest.mark.parametrize("flags", [OVERLAP, "--zero-stage 3 --recompute-granularity full"])
def test_the_pipelines_compile_warm_up_changes_no_bit(gpt2, flags):
    job = gpt2.plus(f"--pipeline-model-parallel-size 3 --train-iters 2 --eval-iters 1 {flags}", dp=2)
    assert_same_bits(compiled(job).record(before=lose_the_compiler), job.record())


def forbid_graph_breaks_and_late_compiles(mpu):
    update, graphs = Trainer.clip_and_update, []

    def checked_update(trainer, result):
        functions = [x for x in gc.get_objects() if type(x) is CompiledFunction]
        graphs.append(sum(len(function.graphs) for function in functions) + counters["stats"]["unique_graphs"])
        assert graphs[0] == graphs[-1] == 11, graphs  # not one for each layer or chunk
        assert not counters["graph_break"]
        update(trainer, result)

    Trainer.clip_and_update = checked_update


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_long_sequences_compile_each_function_once_and_have_the_reference_gradients(model, request):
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
