"""Features combine: fp64 gradients against the independent model, under the communication sanitizer."""

import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import features
from tests.support.features import BY_NAME
from tests.support.jobs import EXPERTS, GEMMA, GPT_OSS, MLA, MTP, MUON, MUP, OLMO, assert_same_run, reference

MATRIX = features.matrix()
UNTIE = "--untie-embeddings-and-output-weights"
# Three steps must not magnify rounding to the tolerance. With Adam's usual epsilon, or with Gemma's gains of 2 on sharp
# attention, the reference can differ from itself by 2e-9 and 1e-8 when its weights move by one ulp.
BASE = "--fp64 --eval-iters 1 --adam-eps 1e-5"
SOFT_GEMMA = f"{GEMMA} --attention-multiplier 0.2"
MODEL_FLAGS = {"muon": MUON, "gemma": SOFT_GEMMA, "olmo": OLMO, "gpt-oss": GPT_OSS, "mla": MLA, "mtp": MTP, "mup": MUP}


def test_pairs_and_triples_that_have_failed_in_other_frameworks_are_required():
    required = features.required_combinations()
    assert {("2d", "zero3"), ("pp", "zero3", "tied"), ("2d", "pp", "instances"), ("sp", "kept", "tied")} <= {*required}


def test_the_matrix_holds_every_required_combination():
    jobs = list(map(set, MATRIX))
    assert [names for names in features.required_combinations() if not any(job >= {*names} for job in jobs)] == []


def test_the_docs_show_the_tested_features():
    assert features.table() in (Path(__file__).parents[2] / "docs/parallelism.md").read_text()


def case(names):
    marks = [pytest.mark.slow] if features.ranks_of(names) > 4 else []
    return pytest.param(names, marks=marks, id="+".join(names))


@pytest.mark.parametrize("names", list(map(case, MATRIX)))
def test_a_combination_has_the_reference_gradients(gpt2, llama, tmp_path, names):
    model = (llama if "llama" in names else gpt2).without(UNTIE).plus(BASE)
    dp = math.prod(BY_NAME[name].ranks for name in names if name in features.DATA)
    model_flags = " ".join(BY_NAME[name].flags for name in names if name in ("untied", "sgd", "bf16-moments"))
    model_flags += "".join(f" {MODEL_FLAGS[name]}" for name in names if name in MODEL_FLAGS)
    if {"gemma", "gpt-oss"} & {*names}:
        model = model.without("--swiglu")
    if {"cp", "experts", "ep", "mla"} & {*names}:
        model_flags += " --seq-length 8"
    if {"experts", "ep"} & {*names}:
        model_flags += f" {EXPERTS}"
    model = model.plus(f"{model_flags} --global-batch-size {max(4 * dp, 8)}")
    job = model.plus(" ".join(BY_NAME[name].flags for name in names), dp, loss_scaling="loss-scale" in names)
    if "reshard" in names:
        folder = f"--save {tmp_path} --load {tmp_path} --exit-interval"
        parts = [each.plus(f"{folder} {n}").record(untidy=n == 1) for n, each in enumerate([job, model, job], 1)]
        actual = parts[-1] | {"steps": [step for part in parts for step in part["steps"]]}
    else:
        actual = job.record()
    assert_same_run(actual, reference(model))


@st.composite
def jobs(draw):
    """Flags of a model, flags of a layout for it, and the DP size."""

    def among(*options):
        return draw(st.sampled_from(options))

    def number(low, high):
        return draw(st.integers(low, high))

    rows, columns, mode = among((1, 1, "1d"), (1, 2, "1d"), (1, 3, "1d"), (1, 4, "1d"), (2, 2, "2d"), (2, 3, "2d"))
    pp = number(1, min(4, 12 // (rows * columns)))
    dp = number(1, min(5, 12 // (rows * columns * pp)))
    micro_batch, length, groups = rows * number(1, 3), number(2, 12), columns * number(1, 2)
    model = f"""--num-layers {number(max(1, pp - 2), 5)} --hidden-size {math.lcm(rows, columns) * number(3, 7)}
        --group-query-attention --num-query-groups {groups} --num-attention-heads {groups * number(1, 3)}
        --kv-channels {2 * number(2, 3)} --ffn-hidden-size {columns * number(1, 30)} --seed {number(0, 2**32 - 1)}
        --seq-length {length} --max-position-embeddings {length + number(0, 3)} --padded-vocab-size {number(97, 140)}
        --global-batch-size {micro_batch * dp * number(1, 4)} --micro-batch-size {micro_batch}
        --position-embedding-type {among("rope", "learned_absolute")} --normalization {among("LayerNorm", "RMSNorm")}
        {among("", "--swiglu", "--squared-relu")} {among("", UNTIE)} {among("", "--disable-bias-linear")}
        {among("", "--reset-attention-mask --reset-position-ids")} {among("", "--attention-dropout 0")}"""
    stage = number(0, 3)
    layout = f"""--tensor-model-parallel-size {rows * columns} --tensor-parallel-mode {mode}
        --pipeline-model-parallel-size {pp} --make-vocab-size-divisible-by {among(1, 7, 64)} --zero-stage {stage}
        --num-distributed-optimizer-instances {among(*(n for n in range(1, dp + 1) if dp % n == 0))}
        {among("", "--sequence-parallel") if micro_batch * length % columns == 0 else ""}
        {among("", "--no-overlap-grad-reduce")} {among("", "--no-overlap-param-gather") if stage else ""}
        --optimizer-cpu-offload --optimizer-offload-fraction {among(0, 0.3, 1)} --shard-param-fraction {among(1, 0.4)}
        --param-offload-fraction {among(0, 0.6, 1) if stage == 3 else 0} --param-prefetch-depth {number(0, 3)}
        {among("", "--recompute-granularity full")} --recompute-num-layers {number(1, 3)}
        --recompute-method {among("uniform", "block")}"""
    return model, layout, dp


@pytest.mark.slow
def test_drawn_layouts_and_sizes_have_the_reference_gradients(gpt2):
    @settings(
        max_examples=40,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(jobs())
    def check(drawn):
        model, layout, dp = drawn
        job = gpt2.plus(f"--fp64 {model}")
        assert_same_run(job.plus(layout, dp).record(), job.reference())

    check()
