"""Ways in which parallel training has gone wrong elsewhere, each with the smallest test that would show it."""

import functools
import math

import numpy as np
import pytest
import torch

from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.optimizer.optimizer import Optimizer
from megalite.core.units import Context
from megalite.errors import UserError
from megalite.model.rope import RotaryEmbedding
from megalite.model.setup import ModelSetup
from megalite.training.recipe import Recipe
from megalite.training.trainer import StepResult
from tests.support.jobs import (
    GRID,
    OVERLAP,
    PP2,
    SP,
    TP2,
    assemble,
    assert_same_run,
    logged,
    reference,
    set_weights,
    snapshot,
)
from tests.support.reference_gpt import untidy_values

END = 96
STAGES = [f"--zero-stage {stage}" for stage in range(4)]
OFFLOADED = [f"{stage} --optimizer-cpu-offload" for stage in STAGES[:3]] + ["--zero-stage 3 --param-offload-fraction 1"]
EACH_AXIS = [(TP2, 1), (f"{TP2} {SP}", 1), (GRID, 1), (PP2, 1), ("", 2), ("--zero-stage 3", 2)]


def repeated(samples, setup, sizes):
    data = np.array(samples * 36)
    return data, data, None


_recipes = {}  # equal samples get the same recipe, so that `reference` finds their job in its cache


def on_samples(job, samples):
    recipe = Recipe(dataset=functools.partial(repeated, samples))
    return job.plus(recipe=_recipes.setdefault(str(samples), recipe))


@pytest.mark.parametrize("layout", [f"{TP2} {SP}", GRID])
def test_copies_keep_equal_bits_with_their_main_weights_and_moments(gpt2, layout):
    job = gpt2.plus(f"--bf16 {layout} --global-batch-size 4 --check-weight-hash-across-dp-replicas-interval 1")
    assert all(step["norm"] > 0.3 for step in job.record()["steps"])  # clipped; `record` compares the copies
    assert len(logged(job.train(), "lm loss")) == 3


def drift(rank, name, state, mpu):
    original = Optimizer.step

    def step(optimizer, number, *args):
        original(optimizer, number, *args)
        if (mpu.rank, number) == (rank, 2):
            first = next(piece.values for piece in optimizer.store.local_shards(state) if piece.spec.name == name)
            corner = first[(0,) * first.dim()]
            corner.copy_(corner.nextafter(corner + 1))

    Optimizer.step = step


@pytest.mark.parametrize(
    ("layout", "dp", "rank", "name", "state", "ranks"),
    [
        ("", 2, 1, "decoder.layers.1.mlp.linear_fc1.weight", "weight", "0 and 1"),
        (f"{TP2} {SP}", 1, 1, "decoder.layers.2.pre_mlp_layernorm.bias", "exp_avg_sq", "0 and 1"),
        (f"{PP2} --zero-stage 3", 2, 3, "embedding.word_embeddings.weight", "weight", "1 and 3"),
        (
            "--zero-stage 2 --num-distributed-optimizer-instances 2",
            4,
            2,
            "embedding.word_embeddings.weight",
            "weight",
            "0 and 2",
        ),
    ],
)
@pytest.mark.parametrize("when", ["--save-interval 2", "--check-weight-hash-across-dp-replicas-interval 2"])
def test_a_drift_of_one_bit_stops_the_run_and_is_named(gpt2, tmp_path, when, layout, dp, rank, name, state, ranks):
    with pytest.raises(UserError, match=f"after iteration 2, the copies of {name}.* on ranks {ranks} differ"):
        gpt2.plus(f"--bf16 {layout} --global-batch-size 8 --save {tmp_path} {when}", dp).train(
            before=functools.partial(drift, rank, name, state)
        )
    assert [path for path in tmp_path.iterdir() if not path.name.startswith("megalite-job-")] == []


@pytest.mark.parametrize("stage", STAGES)
def test_a_tied_weight_is_one_parameter(gpt2, tmp_path, stage):
    job = gpt2.plus("--fp64 --global-batch-size 8")
    actual = job.plus(f"{PP2} {stage} --save {tmp_path} --exit-interval 3", dp=2).record()
    assert_same_run(actual, reference(job))
    reloaded = job.plus(f"--load {tmp_path}").record(untidy=False)["initial"]
    torch.testing.assert_close(reloaded, actual["steps"][-1]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(("layout", "dp"), EACH_AXIS)
def test_no_group_size_scales_an_sgd_step(llama, layout, dp):
    job = llama.plus("--fp64 --optimizer sgd --clip-grad 0 --weight-decay 0 --train-iters 1 --global-batch-size 4")
    run, expected = job.plus(layout, dp).record(), reference(job)["steps"][0]["gradients"]
    for name, gradient in expected.items():
        moved = run["initial"][name] - run["steps"][0]["weights"][name]
        assert moved.norm() / gradient.norm() == pytest.approx(0.01, rel=1e-9)


def loss_with_a_zero_head(mpu, job):
    session = job.start(mpu)
    set_weights(session.trainer.store, lambda name, shape: untidy_values(name, shape) * ("output_layer" not in name))
    loss = session.trainer.train_step(session.data.train.load).losses["lm loss"]
    session.close()
    return loss


@pytest.mark.parametrize("layout", ["", TP2, "--tensor-model-parallel-size 4", GRID])
def test_the_loss_sees_the_true_vocabulary_and_no_other_id(gpt2, layout):
    job = gpt2.plus("--fp64 --num-attention-heads 4 --ffn-hidden-size 40 --untie-embeddings-and-output-weights")
    job = job.plus("--global-batch-size 4")
    on_shard_edges = on_samples(job, [[0, 24, 25, 48, 49, 50, 74, 75, 95, 96], [96, 0, 49, 48, 25, 24, 75, 74, 50, 49]])
    assert on_shard_edges.plus(layout).run(loss_with_a_zero_head)[0] == pytest.approx(math.log(97), abs=1e-12)
    assert_same_run(on_shard_edges.plus(layout).record(), reference(on_shard_edges))
    for sample in ([97] + [1] * 9, [1] * 9 + [97]):  # as an input, and as a label
        with pytest.raises(UserError, match="the id 97, outside the vocabulary of 97"):
            on_samples(job, [sample]).plus(layout).train()


def step_with_constant_gradients(mpu, job, value):
    session = job.start(mpu)
    trainer, store = session.trainer, session.trainer.store
    set_weights(store, untidy_values)
    store.grad_reducer.zero_grad()
    for piece in store.local_shards("gradient"):
        piece.values.fill_(value)
    squares = mpu.world.all_reduce(trainer.optimizer.local_grad_squares()).wait().item()
    trainer.clip_and_update(
        StepResult(samples=12, losses={}, metrics={}, grad_norm=math.sqrt(squares), grad_zeros=None, non_finite=None)
    )
    weights = snapshot(store.local_shards("weight"))
    session.close()
    return squares, weights


UNEVEN = [
    (f"{TP2} {SP} {PP2}", 2),
    (f"{GRID} --zero-stage 3", 2),
    (f"{PP2} {OFFLOADED[2]} --num-distributed-optimizer-instances 2", 4),
]


@pytest.mark.parametrize(("layout", "dp"), UNEVEN)
def test_the_norm_counts_each_element_once_and_clipping_reaches_every_copy(gpt2, layout, dp):
    job = gpt2.plus(f"--fp64 --optimizer sgd --lr 1 --weight-decay 0 --global-batch-size 8 {layout}", dp)
    ranks = job.run(step_with_constant_gradients, 1)
    weights = assemble(pieces for _, pieces in ranks)
    count = sum(weight.numel() for weight in weights.values())
    assert all(squares == pytest.approx(count, rel=1e-14) for squares, _ in ranks)
    for name, weight in weights.items():
        expected = untidy_values(name, weight.shape) - 0.3 / (math.sqrt(count) + 1e-6)
        torch.testing.assert_close(weight, expected, rtol=0, atol=1e-15)


@pytest.mark.parametrize(("layout", "dp"), UNEVEN)
def test_with_no_gradient_only_the_matrices_decay(gpt2, layout, dp):
    job = gpt2.plus(f"--bf16 --swiglu --lr 1 --weight-decay 0.5 --global-batch-size 8 {layout}", dp)
    for name, weight in assemble(pieces for _, pieces in job.run(step_with_constant_gradients, 0)).items():
        decays = not name.endswith(".bias") and "layernorm" not in name
        assert torch.equal(weight, untidy_values(name, weight.shape) * (0.5 if decays else 1)), name


def test_rotary_angles_are_rounded_once_even_in_bf16():
    config = ModelConfig(num_layers=1, hidden_size=64, num_attention_heads=1, position_embedding_type="rope")
    mpu = MPU(Layout(), 0, torch.device("cpu"))
    setup = ModelSetup(config, ComputeConfig(bf16=True, no_compile=True), mpu, vocab_size=1, seq_length=1025)
    cos, sin = RotaryEmbedding(setup).cos_sin(Context(batch={"position_ids": torch.arange(1025)[None]}))
    angles = np.arange(1025)[:, None] * 10000.0 ** (-np.arange(32) / 32)
    assert np.abs(cos[:, 0].numpy() - np.cos(angles)).max() <= 2**-25 + 1e-12
    assert np.abs(sin[:, 0].numpy() - np.sin(angles)).max() <= 2**-25 + 1e-12


@pytest.mark.parametrize(
    ("layout", "dp"), [("--micro-batch-size 1", 1), ("--micro-batch-size 1", 3), (PP2, 3), (GRID, 1)]
)
def test_tokens_weigh_the_same_however_unevenly_they_are_spread(gpt2, layout, dp):
    counted_0_1_16 = [[END] * 17, [END] * 17, [END] * 17, [END] * 15 + [5, 6], list(range(17)), [END] * 17]
    job = on_samples(gpt2.plus("--fp64 --seq-length 16 --max-position-embeddings 16 --eval-iters 2"), counted_0_1_16)
    assert_same_run(job.plus(layout, dp).record(), reference(job))


@pytest.mark.parametrize("sharding", STAGES + OFFLOADED)
def test_each_microbatch_counts_once_in_one_step(llama, sharding):
    disjoint = [list(range(10 * number, 10 * number + 10)) for number in range(6)]
    job = on_samples(llama, disjoint).plus("--fp64 --lr 0 --hidden-dropout 0 --attention-dropout 0")
    job = job.plus("--micro-batch-size 1 --global-batch-size 6")
    run = job.plus(sharding, dp=2).record()
    assert_same_run(run, reference(job))
    first, second, _ = (step["gradients"] for step in run["steps"])
    rows = first["embedding.word_embeddings.weight"].any(dim=1).nonzero().flatten().tolist()
    assert rows == [token for sample in disjoint for token in sample[:-1]]
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("synchronous", "overlapped"),
    [
        ("--zero-stage 1", OVERLAP),
        ("--zero-stage 3 --param-prefetch-depth 0", f"{OFFLOADED[3]} {OVERLAP} --param-prefetch-depth 3"),
    ],
)
def test_overlap_changes_only_timing_even_with_a_validation_and_a_save_at_every_step(
    gpt2, tmp_path, synchronous, overlapped
):
    # Without the sanitizer a result arrives as early as it can, and with it as late.
    runs = {"plain": (synchronous, True), "early": (overlapped, False), "late": (overlapped, True)}
    results = []
    for name, (flags, strict) in runs.items():
        job = gpt2.plus(
            f"--bf16 {PP2} {flags} --eval-interval 1 --save-interval 1 --save {tmp_path}/{name}", 2, strict=strict
        )
        validations = [line for line in job.train().splitlines() if "validation loss" in line]
        results.append((validations, [path.read_bytes() for path in sorted(tmp_path.glob(f"{name}/*/*.safetensors"))]))
    assert (len(results[0][0]), len(results[0][1])) == (5, 12)
    assert results[0] == results[1] == results[2]


def final_states(mpu, job):
    session, states = job.start(mpu), []
    set_weights(session.trainer.store, untidy_values)
    session.trainer.objective.register_forward_pre_hook(lambda unit, inputs: states.append(inputs[0]))
    session.trainer.evaluate([session.data.valid.load(0)])
    session.close()
    return states and torch.cat(states).view(-1, 16, 20)


@pytest.mark.parametrize("backend", ["fused", "unfused"])
def test_no_token_sees_a_later_one_or_another_document(llama, backend):
    packed = [1, 2, 3, 4, 5, 6, END, END, 11, 12, 13, 14, 15, 16, 17, END, 0]  # documents of 7, 1 and 8 tokens
    other_first, other_late = [50, *packed[1:]], [*packed[:12], 50, *packed[13:]]
    job = on_samples(llama, [packed, other_first, other_late]).plus("--seq-length 16 --max-position-embeddings 16")
    base, *changed = job.plus(f"--fp64 {PP2} --micro-batch-size 1 --attention-backend {backend}").run(final_states)[1][
        :3
    ]
    affected = [(states != base).any(dim=1).nonzero().flatten().tolist() for states in changed]
    assert affected == [list(range(7)), [12, 13, 14, 15]]
