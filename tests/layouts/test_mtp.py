"""Multi-token prediction is the reference run, whose losses are means over the global batch's tokens."""

import numpy as np
import pytest
import torch

from megalite.core.units import Model, Objective
from megalite.errors import UserError
from megalite.model.mtp import shifted
from megalite.training.recipe import Recipe, gpt
from tests.support.command_lines import problems
from tests.support.jobs import CP2, EP2, EXPERTS, GRID, MTP, PP2, PP3, SP, TP2, assert_same_run, check, logged

SMALL = "--global-batch-size 8 --seq-length 8 --train-iters 2 --eval-iters 1"
LAYOUT = "--pipeline-model-parallel-layout"
UNTIE = "--untie-embeddings-and-output-weights"
LAYOUTS = {
    "one rank": ("", 1),
    "tp, sp, cp": (f"{TP2} {SP} {CP2}", 1),
    "2d": (GRID, 1),
    "last stage, zero 3": (f"{PP2} {LAYOUT} Ett|tmmL --zero-stage 3 --recompute-granularity full", 2),
    "first stage": (f"{PP2} {LAYOUT} Etttmm|L --pipeline-schedule zb-h1", 1),
    "a stage of its own": (f"{PP3} {LAYOUT} Ettt|mm|L --recompute-granularity full --recompute-num-layers 2", 1),
    "interleaved": (f"{PP3} {LAYOUT} E|t|t|t|mm|L", 1),
    "zb-v, zero 2": (f"{PP2} {LAYOUT} Et|t|tmm|L --pipeline-schedule zb-v --zero-stage 2", 2),
}


@pytest.mark.parametrize("head", ["", UNTIE], ids=["tied", "untied"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_multi_token_prediction_is_the_reference_run(llama, head, layout):
    """The records of all ranks are joined only if every copy of the embedding has the same bits."""
    check(llama.without(UNTIE).plus(f"{MTP} {head} --z-loss-weight 0.1 {SMALL}"), *LAYOUTS[layout])


@pytest.mark.parametrize("repeated", ["", "--mtp-use-repeated-layer"])
def test_the_blocks_have_the_last_layers_experts(gpt2, repeated):
    biased = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    check(gpt2.plus(f"{MTP} {EXPERTS} {biased} {repeated} {SMALL}"), f"{EP2} {PP2} --zero-stage 3", dp=2)


def rows_that_end_early(setup, sizes):
    """The second CP rank has tokens 2 to 5 of 8, and none of those counts."""
    rows = np.random.default_rng(0).integers(0, 96, (16, 9))
    rows[:, 2:8] = 96
    return rows, rows, None


def test_a_context_rank_with_no_counted_token_changes_nothing(gpt2):
    job = gpt2.plus(f"{MTP} --mtp-num-layers 1 {SMALL} --fp64", recipe=Recipe(dataset=rows_that_end_early))
    assert_same_run(job.plus(CP2).record(), job.reference())


def test_the_losses_are_logged_by_depth_and_validation_has_only_the_lm_loss(gpt2):
    log = gpt2.plus(f"{MTP} {SMALL}").train()
    assert all(logged(log, f"mtp_{depth} loss")[1] == pytest.approx(np.log(97), rel=0.02) for depth in (1, 2))
    assert all("mtp" not in line for line in log.splitlines() if "validation" in line)


@pytest.mark.parametrize(("packed", "expected"), [(False, [3, 4, 5, 6, 7, 0, 0]), (True, [3, 0, 0, 6, 7, 0, 0])])
def test_only_packed_documents_are_shifted_alone(packed, expected):
    batch = {"tokens": torch.arange(1, 8)[None], "document_ids": torch.tensor([[1, 1, 1, 2, 2, 2, 2]])}
    setup = type("Setup", (), {"packs_documents": packed})
    assert shifted(batch, "tokens", 2, setup).tolist() == [expected]


def another_objective(setup, model):
    return Objective()


def without_mtp_layers(setup):
    return Model(gpt(setup).units[:-2])


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Recipe(model=without_mtp_layers), "one more for each of --mtp-num-layers 2, but the model returned 1"),
        (Recipe(objective=another_objective), "--mtp-num-layers needs megalite.next_token_loss"),
    ],
)
def test_a_script_cannot_lose_the_further_losses_unseen(gpt2, recipe, message):
    with pytest.raises(UserError, match=message):
        gpt2.plus(MTP, recipe=recipe).train()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mtp-num-layers 1", "needs --position-embedding-type rope"),
        (f"{MTP} {PP2} {LAYOUT} Et|tmL", "has 1 m, but --mtp-num-layers is 2"),
        (f"{MTP} {PP2} {LAYOUT} Etm|tmL", "any m on one of the last two stages"),
        (f"{MTP} --mtp-num-layers 99", "leaves no token"),
        (f"{MTP} --mtp-detach-heads", "each depth's loss trains the whole model"),
    ],
)
def test_what_does_not_fit_is_refused(flags, message):
    [problem] = problems(flags, world_size=2)
    assert message in problem


def test_only_a_new_run_may_add_or_drop_the_layers(llama, tmp_path):
    job = llama.plus(SMALL)
    job.plus(f"--mtp-num-layers 1 --save {tmp_path} --exit-interval 1").train()
    for depths in (0, 2):
        other = job.plus(f"--mtp-num-layers {depths} --load {tmp_path}")
        with pytest.raises(UserError, match=f"--mtp-num-layers is 1 in the checkpoint, but {depths} here; add --fine"):
            other.train()
        assert f"so not loaded: mtp.layers.{depths // 2}." in other.plus("--finetune").train()
