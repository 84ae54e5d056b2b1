import itertools
import math

import pytest
import torch
from torch import nn

from megalite.core.layout import Layout
from megalite.core.sharding import Box, boxes_of_range, find_params
from megalite.errors import UserError


def test_ranks_are_in_megatrons_order():
    layout = Layout(pp=2, dp=3, tp=2)
    for pp, dp, tp in itertools.product(range(2), range(3), range(2)):
        place = layout.coordinates(tp + 2 * (dp + 3 * pp))
        assert (place["pp"], place["dp_shard"], place["tp"]) == (pp, dp, tp)
    assert [layout.peers(rank, ["dp"]) for rank in (2, 5, 6)] == [(0, 2, 4), (1, 3, 5), (6, 8, 10)]


def test_an_optimizer_instance_is_a_run_of_neighbouring_ranks():
    assert Layout(dp=4, tp=2, dp_replicate=2).peers(5, ["dp_shard", "tp"]) == (4, 5, 6, 7)


def test_experts_divide_the_ranks_of_a_stage_in_megatrons_order():
    layout = Layout(pp=2, dp=3, cp=2, tp=2, ep=3, etp=2)
    assert [layout.peers(19, [axis]) for axis in ("etp", "ep", "edp")] == [(18, 19), (19, 21, 23), (13, 19)]


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 4), (3, 1, 2), (1, 4)])
def test_boxes_tile_every_flat_range_in_order(shape):
    block, size = Box((5,) * len(shape), shape), math.prod(shape)
    numbers = torch.arange(size).view(shape)
    for begin, end in itertools.combinations(range(size + 1), 2):
        boxes = list(boxes_of_range(block, begin, end))
        assert len(boxes) <= 2 * len(shape) - 1
        assert torch.cat([numbers[box.within(block)].flatten() for box in boxes]).tolist() == list(range(begin, end))


def test_parameters_are_tied_by_identity_and_never_by_name():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    with pytest.raises(UserError, match=r"two parameters are called same\.weight"):
        find_params([("same", first), ("same", second)])
    second.weight = first.weight
    names = [[spec.name for _, _, spec in found] for found in find_params([("a", first), ("b", second)])]
    assert names == [["a.weight", "a.bias"], ["a.weight", "b.bias"]]
