"""Block variants and muP have the reference model's gradients, alone and in the layouts that cut through them."""

import math

import pytest
import torch

import megalite
from megalite.planner.dry_run import dry_run
from megalite.training.recipe import Recipe
from megalite.verify.sides import compute_gradients
from tests.support.command_lines import parse, problems
from tests.support.jobs import (
    CP2,
    EP2,
    EXPERTS,
    GEMMA,
    GPT_OSS,
    GRID,
    MLA,
    MTP,
    MUON,
    MUP,
    OLMO,
    PP2,
    SP,
    TP2,
    TP3,
    assert_same_bits,
    check,
    logged,
    reference,
    set_weights,
)
from tests.support.reference_gpt import untidy_values

SMALL = "--global-batch-size 4 --seq-length 8 --train-iters 2 --eval-iters 1"
VARIANTS = {"gemma": GEMMA, "olmo": OLMO, "gpt-oss": GPT_OSS}
TWO_GROUPS = "--num-attention-heads 8 --num-query-groups 2 --ffn-hidden-size 44"
TP4 = "--tensor-model-parallel-size 4"


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("layout", ["", f"{TP2} {SP} {CP2}", GRID, f"{TP3} --recompute-granularity full"])
def test_a_variant_is_the_reference_run(llama, variant, layout):
    check(llama.without("--swiglu").plus(f"{VARIANTS[variant]} {SMALL}"), layout)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_with_biases_and_a_tied_head_is_the_reference_run(gpt2, variant):
    check(gpt2.plus(f"{VARIANTS[variant]} {SMALL}"), f"{TP2} {PP2} --pipeline-schedule zb-h1")


def test_gates_sinks_and_wide_norms_work_with_fewer_kv_heads_than_tp_ranks(llama):
    flags = f"{OLMO} --attention-output-gate --softmax-type learnable {TWO_GROUPS} {MUON} {SMALL}"
    check(llama.plus(flags), TP4)


def test_clamped_experts_and_a_fixed_sink_are_the_reference_run(gpt2):
    check(gpt2.plus(f"{GPT_OSS} {EXPERTS} --softmax-type off-by-one {SMALL}"), f"{EP2} {CP2}")


def test_groups_scored_by_their_best_two_without_normalization_are_the_reference_run(llama):
    routing = """--moe-router-score-function sigmoid --moe-router-num-groups 3 --moe-router-group-topk 2
        --moe-router-group-score-topk 2 --no-moe-router-topk-normalization"""
    check(llama.plus(f"{EXPERTS} {routing} {SMALL}"))


def test_yarn_with_its_default_constants_is_the_reference_run(llama):
    check(
        llama.plus(
            f"--position-embedding-type yarn --rotary-scaling-factor 8 --kv-channels 12 --rotary-base 9000 {SMALL}"
        )
    )


def test_the_soft_cap_bites_in_these_tests(llama):
    job = llama.without("--swiglu").plus(f"{GEMMA} {SMALL} --fp64")
    capped, free = (reference(each)["steps"][0]["loss"] for each in (job, job.without("--final-logit-softcapping 5")))
    assert free > 1.5 * capped


@pytest.mark.parametrize("optimizer", ["", "--optimizer sgd --decoupled-lr 0.02", f"{MUON} --mup-output-mult 0.3"])
def test_mup_is_the_reference_run(gpt2, optimizer):
    check(gpt2.plus(f"{MUP} {optimizer} {SMALL}"), "--zero-stage 2", dp=2)


def test_mup_starts_hidden_matrices_smaller_and_embeddings_as_usual(gpt2):
    job = gpt2.plus("--untie-embeddings-and-output-weights --fp64 --train-iters 1")
    usual, scaled = (each.record(untidy=False)["initial"] for each in (job, job.plus(MUP)))
    for name, weight in usual.items():
        factor = math.sqrt(8 / 20) if ".linear_" in name else 1
        torch.testing.assert_close(scaled[name], weight * factor, rtol=1e-6, atol=0)


def test_the_z_loss_is_logged_apart_from_the_lm_loss(gpt2):
    job = gpt2.plus("--train-iters 1")
    plain, with_z = job.train(), job.plus("--z-loss-weight 0.5").train()
    assert logged(with_z, "lm loss") == logged(plain, "lm loss")
    assert logged(with_z, "output z-loss")[1] == pytest.approx(math.log(97) ** 2, rel=0.01)
    assert logged(with_z, "grad norm") != logged(plain, "grad norm")


def stream_dtypes(mpu, job):
    session = job.start(mpu, quiet=True)
    seen = {}
    for unit in session.trainer.store.units:
        unit.register_forward_hook(lambda unit, _, result: seen.update({unit.name: getattr(result[0], "dtype", None)}))
    compute_gradients(session)
    session.close()
    return seen


@pytest.mark.parametrize("flags", [PP2, f"{GRID} --norm-placement sandwich", f"{PP2} {OLMO} {MTP}", f"{TP2} {MLA}"])
def test_an_fp32_residual_stream_stays_in_fp32_between_16_bit_layers(gpt2, flags):
    seen = {}
    for of_rank in gpt2.plus(f"--bf16 --fp32-residual-connection {SMALL} {flags}").run(stream_dtypes):
        seen |= of_rank
    assert {seen["embedding"], *(seen[f"decoder.layers.{n}"] for n in range(3))} == {torch.float32}
    assert seen["decoder"] == torch.bfloat16


def small_addends(name, shape):
    """Blocks whose outputs vanish beside the embedding in bf16. The final norm removes the embedding's offset."""
    values = untidy_values(name, shape)
    return (
        (values / 64 + 1 if name.startswith("embedding.word") else values / 64 if "linear_" in name else values)
        .bfloat16()
        .double()
    )


def first_loss(mpu, job):
    session = job.start(mpu, quiet=True)
    set_weights(session.trainer.store, small_addends)
    loss = compute_gradients(session).losses["lm loss"]
    session.close()
    return loss


def test_an_fp32_residual_stream_keeps_what_bf16_rounds_away(gpt2):
    job = gpt2.plus("--untie-embeddings-and-output-weights --position-embedding-type none --hidden-dropout 0")
    exact, narrow, wide = (
        job.plus(flags).run(first_loss)[0] for flags in ("--fp64", "--bf16", "--bf16 --fp32-residual-connection")
    )
    assert abs(wide - exact) < abs(narrow - exact) / 5


def with_own_norm(setup):
    units = megalite.gpt(setup).units
    units[1].input_layernorm = megalite.Norm(setup.flags.hidden_size, setup.mpu)
    return megalite.Model(units)


def test_a_scripts_norm_takes_an_fp32_residual_stream(gpt2):
    job = gpt2.plus("--bf16 --fp32-residual-connection --train-iters 1 --eval-iters 1")
    assert_same_bits(job.plus(recipe=Recipe(model=with_own_norm)).record(), job.record())


def test_flags_of_the_head_get_a_warning_beside_another_objective(gpt2, capsys):
    config = gpt2.plus("--z-loss-weight 0.1 --final-logit-softcapping 3").config
    dry_run(config, Recipe(objective=lambda setup, model: megalite.Objective()))
    assert "next_token_loss applies --final-logit-softcapping --z-loss-weight, and" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--swiglu --quick-geglu", "--swiglu and --quick-geglu exclude each other"),
        ("--qk-layernorm --qk-layernorm-across-heads", "needs --normalization RMSNorm"),
        ("--position-embedding-type rope --no-rope-freq [1]", "--no-rope-freq [1]: expected a zero or a one"),
        ("--position-embedding-type yarn --rotary-scaling-factor 2 --use-rope-scaling", "YaRN excludes"),
        ("--position-embedding-type yarn --rotary-scaling-factor 2 --rotary-base 1", "a --rotary-base above 1"),
        ("--position-embedding-type yarn --rotary-scaling-factor 2 --yarn-beta-slow 40", "above --yarn-beta-fast"),
        ("--rope-scaling-low-freq-factor 4", "must be below --rope-scaling-high-freq-factor"),
        ("--rope-type yarn", "give --position-embedding-type yarn"),
        ("--num-experts 4 --moe-router-load-balancing-type global_aux_loss", "the nearest are aux_loss"),
    ],
)
def test_what_does_not_fit_is_refused_with_a_fix(flags, message):
    [problem] = problems(flags)
    assert message in problem


@pytest.mark.parametrize(
    "flags",
    [
        "--mscale 2",
        "--no-rope-freq 2",
        "--glu-linear-offset 1",
        "--mup-base-hidden-size 8",
        "--fp32-residual-connection",
        "--kv-lora-rank 8",
        "--muon-momentum 0.5",
        "--recompute-modules moe_act layernorm --recompute-activations",
    ],
)
def test_a_flag_without_its_feature_is_reported(flags):
    [line] = parse(flags).flags_without_effect
    assert line.startswith(flags.split()[0])
