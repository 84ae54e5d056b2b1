import pytest
import torch

from megalite.core import mappings
from megalite.core.layout import Layout
from tests.support.ranks import run_ranks

UNSPLIT = {
    "all_reduce": lambda xs: [sum(xs)] * 3,
    "all_gather": lambda xs, dim: [torch.cat(xs, dim)] * 3,
    "reduce_scatter": lambda xs, dim: sum(xs).chunk(3, dim),
}


def values(seed, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def apply(mpu, name, dim):
    x = values(mpu.rank, (6, 9)).requires_grad_()
    y = getattr(mappings, name)(x, mpu.tp, *dim)
    y.backward(values(10 + mpu.rank, y.shape))
    return y.detach(), x.grad


@pytest.mark.parametrize(
    ("name", "dim"), [("all_reduce", []), *((name, [dim]) for name in list(UNSPLIT)[1:] for dim in (0, -1))]
)
def test_backward_is_the_adjoint_when_each_rank_has_its_own_gradient(name, dim):
    xs = [values(rank, (6, 9)).requires_grad_() for rank in range(3)]
    ys = UNSPLIT[name](xs, *dim)
    sum((y * values(10 + rank, y.shape)).sum() for rank, y in enumerate(ys)).backward()
    for (y, grad), expected, x in zip(run_ranks(Layout(tp=3), apply, name, dim), ys, xs, strict=True):
        torch.testing.assert_close((y, grad), (expected, x.grad), rtol=0, atol=1e-14)
