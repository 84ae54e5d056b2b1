"""Muon makes the reference's update in every layout. Each matrix is orthogonalized whole, once a step, on one rank."""

import collections
from unittest import mock

import pytest
import torch

from megalite.core.layout import Layout
from megalite.core.optimizer import matrix_plan
from megalite.core.optimizer.muon import Muon, coefficients, newton_schulz
from megalite.core.sharding import ParamSpec
from megalite.errors import UserError
from tests.support.command_lines import parse, problems
from tests.support.jobs import (
    CP2,
    EP2,
    EXPERTS,
    GRID,
    MUON,
    PP2,
    REMAINDERS,
    SP,
    TP2,
    TP3,
    assert_same_bits,
    assert_same_run,
    check,
    distance,
    reference,
)
from tests.support.observe import warm_step

SMALL = "--seq-length 8 --train-iters 2 --eval-iters 1"
OFFLOAD = "--optimizer-cpu-offload --optimizer-offload-fraction 0.6"
HSDP = "--num-distributed-optimizer-instances 2"


@pytest.mark.parametrize(
    ("layout", "dp"),
    [
        ("", 1),
        ("", 3),
        (TP3, 1),
        (GRID, 1),
        (f"{PP2} --zero-stage 1", 2),
        (f"{CP2} {TP2} {SP} --zero-stage 2", 1),
        (f"--zero-stage 3 {OFFLOAD} --param-offload-fraction 0.3", 3),
    ],
)
def test_muon_is_the_reference_run(gpt2, layout, dp):
    check(gpt2.plus(f"{MUON} {SMALL} --decoupled-lr 0.02"), layout, dp)


def in_small_rounds(mpu):
    matrix_plan.ROUND_NUMEL = 700


@pytest.mark.parametrize(
    ("layout", "dp"), [(f"{EP2} {TP2} --zero-stage 1", 2), (f"{EP2} --zero-stage 3 {HSDP} --micro-batch-size 2", 4)]
)
def test_each_expert_is_a_matrix_of_its_own(llama, layout, dp):
    shared = "--moe-shared-expert-intermediate-size 6 --moe-shared-expert-gate"
    job = llama.plus(f"{MUON} {EXPERTS} {shared} {SMALL} --global-batch-size 8 --fp64")
    assert_same_run(job.plus(layout, dp, loss_scaling=True).record(before=in_small_rounds), reference(job))


@pytest.mark.parametrize(
    "flags",
    [
        "--muon-no-split-qkv --muon-scale-mode unit_rms_norm --muon-num-ns-steps 7 --muon-momentum 0.6",
        "--muon-scale-mode shape_scaling --muon-coefficient-type deepseekv4 --muon-num-ns-steps 11",
    ],
)
def test_muons_flags_are_honoured(llama, flags):
    check(llama.plus(f"--optimizer muon {flags} {SMALL} --global-batch-size 4"), TP2)


def test_a_checkpoint_of_muon_goes_on_in_another_layout_and_not_with_adam(llama, tmp_path):
    job = llama.plus(f"{MUON} --fp64 --eval-iters 1")
    saving = job.plus(f"--save {tmp_path} --load {tmp_path}")
    before = saving.plus(f"{TP2} --zero-stage 3 {OFFLOAD} --exit-interval 2", dp=2).record()
    with pytest.raises(UserError, match="has no state for --optimizer adam; add --no-load-optim"):
        saving.plus("--optimizer adam").train()
    after = saving.plus(PP2).record(untidy=False)
    assert_same_run(after | {"steps": before["steps"] + after["steps"]}, reference(job))


@pytest.mark.parametrize(
    ("flags", "adjustment"),
    [("--muon-scale-mode shape_scaling", None), ("--muon-extra-scale-factor 0.2", "match_rms_adamw")],
)
def test_the_update_in_bf16_is_that_of_torchs_muon(llama, flags, adjustment):
    torchs = "--muon-coefficient-type simple --muon-nesterov --muon-momentum 0.95 --muon-no-split-qkv"
    run = llama.plus(f"--optimizer muon {torchs} {flags} --clip-grad 0 --eval-iters 1 {TP2}").record()
    weights = {name: x.float().flatten(0, -2) for name, x in run["initial"].items() if "linear_" in name}
    optimizer = torch.optim.Muon(list(weights.values()), lr=0.01, weight_decay=0.1, adjust_lr_fn=adjustment)
    for step in run["steps"]:
        for name, weight in weights.items():
            weight.grad = step["gradients"][name].float().view(weight.shape)
        optimizer.step()
    for name, weight in weights.items():
        ours = run["steps"][-1]["weights"][name]
        moved = (ours - run["initial"][name]).norm()
        assert (ours.flatten(0, -2) - weight).norm() < 2**-5 * moved, name  # four of bf16's last places


def test_remainders_and_offload_change_no_bit_of_the_first_update(llama):
    job = llama.plus(f"{MUON} --bf16 --train-iters 1 --eval-iters 1 --zero-stage 1 --no-fused-adam", dp=2)
    plain = job.record()
    for flags in (REMAINDERS, OFFLOAD):
        assert_same_bits(job.plus(flags).record(), plain)


def test_bf16_gradients_only_round_the_update(llama):
    job = llama.plus(f"{MUON} --bf16 --train-iters 1 --eval-iters 1 --global-batch-size 2 --seq-length 11")
    plain, narrow = job.record(), job.plus("--grad-reduce-in-bf16").record()
    weights = plain["steps"][0]["weights"]
    assert 0 < distance(narrow["steps"][0]["weights"], weights) < 0.1 * distance(plain["initial"], weights)


def transformed_batches(mpu, job):
    session, step = warm_step(mpu, job)
    with mock.patch.object(Muon, "transform", autospec=True, side_effect=Muon.transform) as transform:
        step()
    session.close()
    return [tuple(call.args[1].shape) for call in transform.call_args_list]


def test_each_matrix_is_transformed_once_a_step_in_batches_spread_over_the_ranks(llama):
    by_rank = llama.plus(f"{MUON} {TP2} --num-layers 8 --zero-stage 1", dp=2).run(transformed_batches)
    two_layers = [(2, 20, 42), (2, 20, 48), (2, 24, 20), (2, 24, 20), (2, 48, 20), (2, 84, 20)]
    assert [sorted(batches) for batches in by_rank] == [two_layers] * 4


def test_a_large_models_work_is_balanced_and_no_round_holds_much():
    layout, rule = Layout(dp=8, tp=4, ep=8), Muon.of(parse("--optimizer muon").optimizer)
    specs = [ParamSpec(shape=shape, kind="matrix") for shape in [(5120, 2048), (2048, 4096), (128, 2048)] * 48]
    specs += [ParamSpec(shape=(128, 2, 768, 2048), kind="matrix", sharding={"ep": 0}) for _ in range(48)]
    matrices = [matrix for spec in specs for matrix in matrix_plan.matrices_of(spec, layout, rule)]
    loads, assigned = [], collections.Counter()
    for rank, rounds in matrix_plan.assign(matrices, rule, layout, range(32)).items():
        assert all(sum(m.kind.numel for batch in batches for m in batch) <= 2**26 for batches in rounds)
        own = [matrix for batches in rounds for batch in batches for matrix in batch]
        assert {matrix.expert // 16 for matrix in own if matrix.expert is not None} == {rank % 8}
        loads.append(sum(matrix_plan.cost_of(matrix.kind, rule) for matrix in own))
        assigned.update(own)
    assert assigned == collections.Counter(matrices)
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize("kind", ["quintic", "simple", "polar_express", "deepseekv4", "cans", "cubic5"])
def test_coefficients_bring_singular_values_near_one(kind):
    """Those of aol are made for a matrix that is scaled otherwise, and are left out."""
    values = torch.linspace(0.2, 1, 12, dtype=torch.float64)
    result = newton_schulz(torch.stack([values.diag(), 0 * values.diag()]), coefficients(kind, 5), 1)
    assert 0.65 < result[0].diag().min() <= result[0].diag().max() < 1.35
    assert not result[1].any()


def test_megatrons_other_flags_of_muon():
    assert parse("--optimizer dist_muon --muon-use-nesterov") == parse(
        "--optimizer muon --use-distributed-optimizer --muon-nesterov"
    )
    harmless = "--muon-tp-mode distributed --muon-use-syrk --muon-scalar-optimizer adam"
    assert len(parse(f"--optimizer muon {harmless}").flags_without_effect) == 3
    [problem] = problems("--optimizer muon --muon-scalar-optimizer lion")
    assert "have AdamW" in problem


def test_blockwise_is_replaced_with_a_notice(gpt2):
    log = gpt2.plus(f"{MUON} {TP2} --muon-tp-mode blockwise --train-iters 1 --eval-iters 0").train()
    assert "unlike in Megatron: Muon orthogonalizes whole matrices" in log
