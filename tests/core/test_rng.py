import itertools
import math
from statistics import NormalDist

import numpy as np
import pytest
import torch

from megalite.core.rng import DropoutMasks, hash64, init_shard, mix32, token_keys
from megalite.core.sharding import Box, LocalShard, ParamSpec
from tests.support import reference_gpt

CPU = torch.device("cpu")


def test_the_hashes_give_their_published_values():
    splitmix64_from_seed_0 = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [value % 2**64 for value in hash64(0, torch.arange(1, 4)).tolist()] == splitmix64_from_seed_0
    murmur3_of_nothing_with_seeds_1_and_minus_1 = [0x514E28B7, 0x81F16F39]
    mixed = mix32(torch.tensor([1, -1], dtype=torch.int32))
    assert [value % 2**32 for value in mixed.tolist()] == murmur3_of_nothing_with_seeds_1_and_minus_1


def test_an_initial_value_depends_only_on_its_index_even_past_32_bits():
    spec = ParamSpec(name="table", kind="matrix", shape=(2**21, 2**13), std=0.5)
    shard = LocalShard(spec, Box((2**21 - 2, 5), (2, 3)), torch.empty(2, 3, dtype=torch.float64))
    init_shard(shard, seed=3)
    indices = [row * 2**13 + column for row in (2**21 - 2, 2**21 - 1) for column in (5, 6, 7)]
    uniforms = [((int(bits) >> 12) + 0.5) / 2**52 for bits in reference_gpt.hash64("3/table", indices)]
    assert shard.values.flatten().tolist() == [float(np.float32(NormalDist(0, 0.5).inv_cdf(u))) for u in uniforms]


def test_initial_weights_have_megatrons_distributions(gpt2):
    job = gpt2.plus("--hidden-size 96 --kv-channels 16 --ffn-hidden-size 96 --max-position-embeddings 99")
    weights = job.plus("--train-iters 1 --init-method-std 0.05").record(untidy=False)["initial"]
    for name, weight in weights.items():
        if weight.dim() == 1:
            assert (weight == name.endswith("layernorm.weight")).all()
        else:
            std = 0.05 / math.sqrt(2 * 3) if "linear_proj" in name or "linear_fc2" in name else 0.05
            assert weight.std().item() == pytest.approx(std, rel=0.03)
            assert abs(weight.mean()) < 4 * std / math.sqrt(weight.numel())
    corners = [weight[0, 0].item() for weight in weights.values() if weight.dim() == 2]
    assert len(set(corners)) == len(corners)


def test_dropout_masks_have_the_right_rate_and_no_correlation():
    def mask(site="a", seed=0, first_token=0):
        return DropoutMasks(site, 0.3, range(1024), CPU).mask(token_keys(seed, first_token, 1024, CPU)).kept().double()

    base = mask()
    masks = [base, mask(site="b"), mask(seed=1), mask(first_token=2**32), base.roll(1, 0), base.roll(1, 1), base.T]
    assert all(abs(each.mean() - 0.7) < 4 * math.sqrt(0.21) / 1024 for each in masks)
    for first, second in itertools.combinations(masks, 2):
        assert abs(((first - 0.7) * (second - 0.7)).mean() / 0.21) < 5 / 1024
    for dim in (0, 1):  # no token or feature is dropped more often than chance allows
        assert base.mean(dim).std().item() == pytest.approx(math.sqrt(0.21 / 1024), rel=0.1)
