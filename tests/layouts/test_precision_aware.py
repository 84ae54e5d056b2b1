"""Master weights with remainders, and bf16 moments. test_equivalence.py also has the moments, in fp64."""

import dataclasses
import functools
import math
from unittest import mock

import pytest
import torch

from megalite.checkpoint.load import open_checkpoint
from megalite.config.parsing import parse_job
from megalite.core.kernels.backends import Kernels
from megalite.core.optimizer import narrow_update
from megalite.core.optimizer.bf16_state import dither_of, join_main, round_dithered, split_main
from megalite.core.optimizer.optimizer import Optimizer
from megalite.core.optimizer.update_rules import AdamW
from megalite.core.sharding import Box
from megalite.core.zero import buckets
from megalite.errors import UserError
from megalite.training.recipe import Recipe
from megalite.verify import compare
from megalite.verify.shrink import prepare
from tests.support import jobs
from tests.support.jobs import (
    BF16_MOMENTS,
    EP2,
    EXPERTS,
    PP2,
    REMAINDERS,
    SHARDED,
    SP,
    TP2,
    assert_same_bits,
    assert_same_run,
    distance,
    reference,
)
from tests.support.megatron_writer import split_main_param
from tests.support.reference_gpt import untidy_values

EVERYTHING = f"--bf16 {REMAINDERS} {BF16_MOMENTS} --adam-beta2 0.999"


@pytest.fixture(scope="session")
def small(gpt2):
    return gpt2.plus("--num-layers 2 --global-batch-size 4")


def edge_cases():
    """Every high half, with the low halves around zero and around a tie."""
    low = torch.tensor([0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    return (torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] * 2**16 + low).flatten().view(torch.float32)


def test_a_finite_master_weight_comes_back_exactly_and_any_other_stays_not_finite():
    main = edge_cases()
    weight, remainder = torch.empty_like(main, dtype=torch.bfloat16), torch.empty_like(main, dtype=torch.int16)
    split_main(main, weight, remainder)
    joined, finite = join_main(weight, remainder), main.isfinite()
    assert torch.equal(joined[finite].view(torch.int32), main[finite].view(torch.int32))
    assert not joined[~finite].isfinite().any()
    assert not weight[~finite].isfinite().any()  # or the loss would not show it

    assert torch.equal(weight[finite], split_main_param(main)[0][finite])  # Transformer Engine's
    no_tie = finite & (remainder != -(2**15))
    assert torch.equal(weight[no_tie], main[no_tie].bfloat16())


def test_a_dither_is_unbiased_and_keeps_what_bf16_can_hold():
    values = torch.tensor([1.001, -3.3e-20, 0.99999, 0.0, 1.5, math.inf, -math.inf])
    rounded = round_dithered(values, torch.tensor([dither_of(step) for step in range(2**16)])[:, None].int())
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert torch.equal(rounded.double().mean(0), values.double())
    assert round_dithered(torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32), 9).isnan().all()


def second_moment_after_a_drop(mpu, job, steps):
    """One large gradient, and then many small ones. Return the second moment of one matrix."""
    session = job.start(mpu, quiet=True)
    store, rates = session.trainer.store, session.trainer.scheduler.at(0)
    generator = torch.Generator().manual_seed(0)
    for number in range(1, steps + 1):
        for bucket in store.buckets:
            bucket.grads.shard.normal_(std=100 if number == 1 else 0.1, generator=generator)
        session.trainer.optimizer.step(number, rates, 1.0)
    session.close()
    return next(s.values for s in store.local_shards("exp_avg_sq") if "fc1.weight" in s.spec.name).double().numpy()


def test_a_bf16_second_moment_decays_at_the_default_beta(small):
    job = small.plus("--num-layers 1 --adam-beta2 0.999")
    [exact], [narrow] = (job.plus(x).run(second_moment_after_a_drop, 1000) for x in ("", "--exp-avg-sq-dtype bf16"))
    assert exact.mean() == pytest.approx(10 / math.e, rel=0.15)  # rounded to the nearest, it would stay at 10
    assert narrow.mean() == pytest.approx(exact.mean(), rel=0.02)  # all share the dither, and its few last bits
    assert abs(narrow / exact - 1).max() < 0.1


def with_ties(name, shape):
    """Every third initial weight lies halfway between two bf16 numbers."""
    bits = untidy_values(name, shape).float().view(torch.int32)
    bits.view(-1)[::3] = bits.view(-1)[::3] & -(2**16) | 2**15
    return bits.view(torch.float32)


def from_ties_in_small_chunks(mpu):
    jobs.untidy_values = with_ties
    buckets.chunk_size = narrow_update.chunk_size = lambda device: 384


def from_ties_with_transformer_engines_cast(mpu):
    jobs.untidy_values = with_ties
    buckets.ParamBuffer._cast_main = lambda params: params._model_shard.copy_(split_main_param(params.main)[0])


@pytest.mark.parametrize(
    ("flags", "dp"),
    [
        ("--optimizer sgd --lr 0.3", 1),
        (f"{PP2} {SHARDED} --main-grads-dtype bf16", 2),
        (f"{TP2} {SP} --make-vocab-size-divisible-by 8 --no-fused-adam {BF16_MOMENTS}", 1),
        ("--zero-stage 3 --optimizer-cpu-offload --optimizer-offload-fraction 0.6 --param-offload-fraction 0.3", 2),
        (f"{EXPERTS} {EP2} --moe-router-score-function sigmoid --moe-router-enable-expert-bias --zero-stage 2", 2),
        ("--zero-stage 3 --num-distributed-optimizer-instances 2 --micro-batch-size 1", 4),
    ],
    ids=["sgd", "tied", "tp", "offload", "experts", "hsdp"],
)
def test_remainders_change_no_bit_but_the_rounding_of_ties(small, flags, dp):
    job = small.plus(f"--bf16 {flags}", dp)
    actual = job.plus(REMAINDERS).record(before=from_ties_in_small_chunks)
    expected = job.record(before=from_ties_with_transformer_engines_cast)
    assert_same_bits(actual, expected)
    assert distance(actual["initial"], expected["initial"]) == 0


def test_remainders_keep_the_initial_weights(small):
    job = small.plus("--bf16 --train-iters 1")
    split = job.plus(f"{REMAINDERS} {TP2} --zero-stage 3", dp=2).record(untidy=False, before=from_ties_in_small_chunks)
    assert distance(split["initial"], job.record(untidy=False)["initial"]) == 0


@pytest.mark.parametrize("precision", ["", "--fp16 --initial-loss-scale 1024"])
def test_other_precisions_have_bf16_moments_and_report_the_remainders(small, precision):
    job = small.plus(f"{precision} --train-iters 1")
    narrow = job.plus(f"{REMAINDERS} {BF16_MOMENTS}")
    assert narrow.config.flags_without_effect == (f"{REMAINDERS} (needs --bf16)",)
    [actual], [expected] = narrow.record()["steps"], job.record()["steps"]
    assert distance(actual["weights"], expected["weights"]) == 0  # the update reads the moments before their rounding
    assert distance(actual["moments"], {name: x.bfloat16() for name, x in expected["moments"].items()}) == 0


def test_sgd_reports_the_moments_flags(small):
    config = parse_job(small.plus("--optimizer sgd --exp-avg-sq-dtype bf16").argv, 1)
    assert "--exp-avg-sq-dtype (needs --optimizer adam or muon)" in config.flags_without_effect


# Checkpoints.


@pytest.mark.parametrize("flags", [f"{PP2} {SHARDED}", "--zero-stage 3 --param-offload-fraction 0.5 --async-save"])
def test_a_resumed_run_has_the_same_bits(small, tmp_path, flags):
    job = small.plus(f"{EVERYTHING} {flags} --save {tmp_path} --load {tmp_path}", dp=2)
    whole = job.record()
    steps = job.plus("--exit-interval 1").record()["steps"] + job.record(untidy=False)["steps"]
    assert_same_bits({"steps": steps}, whole)


def stored(folder, state):
    checkpoint = open_checkpoint(folder)
    return {name: checkpoint.read(state, name, Box((0,) * len(size), size)) for name, size in checkpoint.shapes.items()}


def load_and_save(mpu, job):
    session = job.start(mpu)
    session.save()
    session.close()


def test_a_checkpoint_is_the_same_with_and_without_the_flags_in_any_layout(small, tmp_path):
    first = small.plus(f"{EVERYTHING} {TP2} {SHARDED} --save {tmp_path}/0 --exit-interval 2", dp=2)
    last_step = first.record()["steps"][-1]
    for stop, (flags, dp) in enumerate([(f"--fp64 {PP2}", 1), (f"{EVERYTHING} --zero-stage 3", 2), ("--bf16", 1)]):
        small.plus(f"{flags} --load {tmp_path}/{stop} --save {tmp_path}/{stop + 1}", dp).run(load_and_save)
    for stop in range(4):
        for state, kind in [("weight", "weights"), ("exp_avg", "moments")]:
            tensors = stored(tmp_path / f"{stop}/iter_0000002", state)
            assert {x.dtype for x in tensors.values()} == {torch.float64 if stop == 1 else torch.float32}
            assert distance(tensors, last_step[kind]) == 0


def test_a_resume_warns_of_other_moments_and_start_up_names_the_dither(small, tmp_path):
    job = small.plus(f"--bf16 --adam-beta2 0.999 --save {tmp_path} --load {tmp_path}")
    job.plus("--exit-interval 1").train()
    log = job.plus(f"{EVERYTHING} --log-params-norm").train()
    assert "warning: --exp-avg-dtype is fp32 in the checkpoint, but bf16 here" in log
    assert "unlike in Megatron: the bf16 exp_avg_sq is rounded with a dither" in log
    assert "bf16 exp_avg is" not in log
    assert f"warning: {REMAINDERS}" not in log
    norm = math.hypot(*(x.double().norm() for x in stored(tmp_path / "iter_0000003", "weight").values()))
    assert jobs.logged(log, "params norm")[3] == pytest.approx(norm, abs=1e-3)


def spoil_a_master_weight(bits, mpu):
    step = Optimizer.step

    def spoiling_step(optimizer, *args):
        step(optimizer, *args)
        for shard in optimizer.store.local_shards("weight"):
            if mpu.rank == 1 and shard.spec.name == "decoder.final_layernorm.weight":
                shard.values.view(torch.int32)[0] = bits or shard.values.view(torch.int32)[0] ^ 1

    Optimizer.step = spoiling_step


@pytest.mark.parametrize(("bits", "message"), [(None, r"\(remainder\) on ranks 0 and 1"), (0x7FFFFFFF, "")])
def test_the_replica_check_sees_a_remainder_and_a_gpus_nan(small, tmp_path, bits, message):
    job = small.plus(f"{EVERYTHING} --train-iters 1 --save {tmp_path}", dp=2)
    with pytest.raises(UserError, match=f"final_layernorm.weight {message}.*not saved"):
        job.train(before=functools.partial(spoil_a_master_weight, bits))


# The compiled update. The model stays uncompiled, which saves most of the time.


def compile_the_update(mpu, in_fp64=True):
    init = narrow_update.NarrowUpdate.__init__

    def compiling(update, kernels):
        compiles = not kernels.config.no_fused_adam and (in_fp64 or not kernels.config.fp64)
        own = Kernels(dataclasses.replace(kernels.config, no_compile=not compiles), kernels.device)
        own.ran = kernels.ran
        init(update, own)
        if compiles:
            update._in_chunks = None

    narrow_update.NarrowUpdate.__init__ = compiling


def test_the_compiled_update_is_the_reference_run(small):
    job = small.plus(f"--fp64 {BF16_MOMENTS} --adam-beta2 0.999 --decoupled-lr 0.03")
    assert_same_run(job.record(before=compile_the_update), reference(job))


def no_weight_decay(rule, settings, coefficients=AdamW.coefficients):
    return coefficients(rule, settings._replace(weight_decay=0))


def forgotten_remainders(update, bucket, *args, in_one_pass=narrow_update.NarrowUpdate._in_one_pass):
    in_one_pass(update, bucket, *args)
    bucket.params.remainders.zero_()


def verify_with_and_without_faults(mpu, job):
    compile_the_update(mpu, in_fp64=False)
    config, recipe, _ = prepare(job.config, Recipe(), may_change_layout=True)
    assert "compiled update" in compare(config, recipe, mpu)
    for fault in (
        mock.patch.object(AdamW, "coefficients", no_weight_decay),
        mock.patch.object(narrow_update.NarrowUpdate, "_in_one_pass", forgotten_remainders),
    ):
        with fault, pytest.raises(UserError, match="update error against fp64: the whole model"):
            compare(config, recipe, mpu)


def test_verify_passes_the_compiled_update_and_catches_its_faults(small):
    small.plus(f"{EVERYTHING} --num-layers 1").run(verify_with_and_without_faults)
