"""A real step as one rank of thousands, over torch's fake process group and fake tensors."""

import pytest

from benchmarks.scale import VOCAB_SIZE, config_of, run_rank
from megalite.core.layout import Layout
from tests.support.ranks import run_ranks


def as_rank(_, config, rank):
    return run_rank(config, rank, microbatches=2)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["first", "middle", "last"])
@pytest.mark.parametrize("name", ["175B", "1T"])
def test_a_rank_of_thousands_takes_a_step_with_few_groups_and_little_memory(name, place):
    config = config_of(name)
    rank = {"first": 0, "middle": config.world_size // 2 + 11, "last": config.world_size - 1}[place]
    [footprint] = run_ranks(Layout(), as_rank, config, rank, strict=False)
    assert footprint.updates == 1
    # The world, TP, DP, a stage and the pipeline's four links; its two ends have one more, for the tied weight.
    assert footprint.groups == 8 + (place != "middle")
    assert footprint.host_bytes < 200 * 2**20

    hidden, shape = config.model.hidden_size, config.pipeline_shape
    matrices = 12 * hidden**2 * config.model.num_layers // shape.ranks + VOCAB_SIZE * hidden * (place != "middle")
    positions = config.data.seq_length * hidden * (place == "first")
    assert footprint.parameters == pytest.approx(matrices / 8 + positions, rel=1e-3)
    # Two passes for each microbatch and stage, each with a receive and a send, except at the model's two ends.
    assert footprint.actions == config.microbatches * (6 * shape.chunks - 2 * (place != "middle"))
