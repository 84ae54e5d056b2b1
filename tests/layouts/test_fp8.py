"""FP8 in whole jobs. tests/core/test_fp8.py has its GEMMs alone."""

import functools

import pytest
import torch

import megalite
from megalite.core.kernels import fp8
from megalite.errors import UserError
from megalite.planner.dry_run import dry_run
from megalite.training.recipe import Recipe, gpt
from megalite.verify import compare
from megalite.verify.shrink import prepare
from tests.support.jobs import CP2, EP2, EXPERTS, GRID, PP2, SP, TP2, Job, assert_same_run, logged
from tests.support.reference_fp8 import FixedScaleFp8GPT, ReferenceFp8GPT

SHORT = "--global-batch-size 4 --train-iters 2 --seq-length 8"
FP8 = f"{SHORT} --fp8-format hybrid"


class Fp64Job(Job):
    """FP8 operands, with all else in fp64. The command line refuses that, since no kernel has it."""

    @functools.cached_property
    def config(self):
        return Job(self.flags, self.dp).config.with_flags(fp64=True)


def multiply_in_fp64(mpu):
    def scaled_mm(a, b, scale_a, scale_b, *options):
        return (a.double() * scale_a) @ (b.double() * scale_b)

    torch._scaled_mm = scaled_mm


def fix_the_scales(mpu):
    def scale_of(x, dtype):
        return torch.full((), FixedScaleFp8GPT.fixed_scales[dtype])

    multiply_in_fp64(mpu)
    fp8.Casts = functools.partial(fp8.Casts, scale_of=scale_of)


@pytest.mark.parametrize("flags", ["--fp8-format e4m3", "--fp8-format hybrid --emulate-fp8"])
def test_one_process_has_the_gradients_of_the_fp8_reference(gpt2, flags):
    """The steps are large enough to change the weights' scales."""
    job = Fp64Job(f"{gpt2.flags} {SHORT} {flags} --micro-batch-size 1 --optimizer sgd --lr 30")
    assert_same_run(job.record(before=multiply_in_fp64), job.reference(model=ReferenceFp8GPT))


@pytest.mark.parametrize(
    ("model", "flags", "dp"),
    [
        ("gpt2", f"{TP2} {PP2} --pipeline-schedule zb-v --num-layers 4 --first-last-layers-bf16", 1),
        ("llama", f"{TP2} {SP} --tp-comm-overlap --zero-stage 3 --recompute-activations --recompute-modules mlp", 2),
        ("gpt2", f"{TP2} {SP} {CP2}", 1),
        ("gpt2", f"{GRID} --recompute-granularity full", 1),
        ("llama", f"{EXPERTS} {EP2} --moe-shared-expert-intermediate-size 10 --zero-stage 1 --no-fp8-wgrad", 2),
    ],
    ids=["tp, zero-bubble", "tp overlap, zero3", "sp, cp", "2d", "experts"],
)
def test_with_fixed_scales_a_layout_has_the_gradients_of_the_fp8_reference(request, model, flags, dp):
    job = Fp64Job(f"{request.getfixturevalue(model).flags} {FP8} {flags}", dp)
    assert_same_run(job.record(before=fix_the_scales), job.reference(model=FixedScaleFp8GPT))


def test_frozen_layers_pass_the_gradient_on_in_fp8(llama):
    class Reference(FixedScaleFp8GPT):
        def is_frozen(self, name):
            return "linear_proj" in name or ".1." in name

    flags = f"--freeze-params '*linear_proj*' '*.1.*' {TP2} {SP} --tp-comm-overlap --zero-stage 3"
    job = Fp64Job(f"{llama.flags} {FP8} {flags}", 2)
    assert_same_run(job.record(before=fix_the_scales), job.reference(model=Reference))


def test_a_megatron_job_starts_and_a_resume_may_turn_fp8_off(gpt2, tmp_path):
    job = gpt2.plus(f"--bf16 {SHORT} {EXPERTS} --save {tmp_path} --load {tmp_path}")
    megatron_flags = "--fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather"
    log = job.plus(f"{megatron_flags} --exit-interval 1").train()
    assert "no effect here: --fp8-amax-history-len --fp8-amax-compute-algo --fp8-param-gather" in log
    for words in ("delayed runs as tensorwise", "only to FP8 rounding", "routed experts, routers", "FP8 by scaled_mm"):
        assert words in log

    log = job.train()
    assert "--fp8-format is hybrid in the checkpoint, but not given here" in log
    assert "_gemm" not in log  # FP8 is no change to the model
    assert list(logged(log, "lm loss")) == [2]


def without_blocks(setup):
    units = gpt(setup).units
    return megalite.Model([units[0], units[-1]])


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [("--num-layers 2 --first-last-layers-bf16", Recipe()), ("", Recipe(model=without_blocks))],
)
def test_a_job_with_no_layer_in_fp8_is_refused(gpt2, flags, recipe):
    with pytest.raises(UserError, match="--fp8-format would change nothing"):
        dry_run(gpt2.plus(f"--bf16 {FP8} {flags}").config, recipe)


def test_the_dry_run_passes_for_any_gpu_type_and_says_what_fp8_needs(gpt2, capsys):
    dry_run(gpt2.plus(f"--bf16 {FP8} --dry-run").config, Recipe())
    output = capsys.readouterr().out
    assert "FP8 needs an H100" in output
    assert output.endswith("the dry run passed\n")


def verified(mpu, job, grad_dtype_for_all):
    if grad_dtype_for_all:
        cast = fp8.Fp8Gemm._cast_for_two_gemms
        fp8.Fp8Gemm._cast_for_two_gemms = lambda gemm, x, dtype: cast(gemm, x, torch.float8_e5m2)
    config, recipe, _ = prepare(job.config, Recipe(), may_change_layout=True)
    return compare(config, recipe, mpu)


def test_verify_passes_fp8_and_notices_one_bit_less(gpt2):
    job = gpt2.plus(f"--bf16 {SHORT} --fp8-format e4m3 --num-layers 1 --verify-steps 1")
    assert "FP8 scaled_mm" in job.plus(TP2).run(verified, False)[0]
    with pytest.raises(UserError, match="FP8 gradient error over a plain emulation's"):
        job.run(verified, True)


def test_verify_keeps_layers_in_fp8_when_it_shrinks_a_model(gpt2):
    large = "--num-layers 40 --hidden-size 4096 --first-last-layers-bf16 --num-layers-at-start-in-bf16 4"
    config, _, _ = prepare(gpt2.plus(f"--bf16 {FP8} {large}").config, Recipe(), may_change_layout=True)
    assert (config.model.num_layers, config.compute.fp8_layers(4)) == (4, range(1, 3))
