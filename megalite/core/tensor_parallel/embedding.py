"""Embedding tables."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megalite.core.mpu import MPU
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel.activations import StreamCut, WeightCut
from megalite.core.units import GradientSink, weight_gradient


class _Lookup(torch.autograd.Function):
    """Rows of a table, zero where `elsewhere`. Backward touches only those rows of the gradient."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, rows: Tensor, elsewhere: Tensor | None, cut: WeightCut, sink: GradientSink | None
    ) -> Tensor:
        ctx.rest = table, rows, elsewhere, cut, sink
        found = F.embedding(rows, cut.gather(table))
        return found if elsewhere is None else found.masked_fill_(elsewhere, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, rows, elsewhere, cut, sink = ctx.rest
        if elsewhere is not None:
            grad = grad.masked_fill(elsewhere, 0)

        def accumulate(total: Tensor) -> None:
            total.index_add_(0, rows.flatten(), grad.flatten(0, -2).to(total.dtype))

        return weight_gradient(table, cut.scattering(accumulate), sink), None, None, None, None


def check_ids(ids: Tensor, count: int) -> None:
    """Fail on the device, with no wait: an id that no shard owns would otherwise pass for a zero row."""
    torch._assert_async(((ids >= 0) & (ids < count)).all(), f"an id is outside [0, {count})")


class VocabularyTable(ShardedModule):
    """A row for each id, cut by rows over "tp". Pad rows are zero, get no gradient and are never stored."""

    def __init__(self, vocab_size: int, features: int, mpu: MPU, *, std: float = 0.02, align: int = 1) -> None:
        super().__init__(mpu)
        self.vocab_size, self.features = vocab_size, features
        self._stream, self._cut = StreamCut(mpu), WeightCut(mpu.row, -1)
        self._stream.check_features(type(self).__name__, features)
        spec = ParamSpec(
            shape=(vocab_size, features), sharding={"tp": 0, "row": 1}, align=align, std=std, kind="embedding"
        )
        self.weight = self.declare("weight", spec)
        shard = spec.local_box(mpu)
        self._first_id, self._own_ids = shard.start[0], shard.intersect(spec.box).shape[0]


class VocabParallelEmbedding(VocabularyTable):
    """From ids to the residual stream."""

    def forward(self, ids: Tensor, sink: GradientSink | None = None) -> Tensor:
        check_ids(ids, self.vocab_size)
        if self.mpu.tp.size == 1:
            return _Lookup.apply(self.weight, ids, None, self._cut, sink)
        rows = ids - self._first_id
        own_rows = rows.clamp(0, len(self.weight) - 1)
        partial = _Lookup.apply(self.weight, own_rows, (rows != own_rows).unsqueeze(-1), self._cut, sink)
        return self._stream.combine(partial, self.features)


class PositionEmbedding(ShardedModule):
    """The same for a small table, of which every rank holds all rows."""

    def __init__(self, rows: int, features: int, mpu: MPU, *, std: float) -> None:
        super().__init__(mpu)
        self._stream = StreamCut(mpu)
        spec = ParamSpec(shape=(rows, features), sharding=self._stream.feature_splits(1), std=std, kind="matrix")
        self.weight = self.declare("weight", spec)

    def forward(self, ids: Tensor, sink: GradientSink | None = None) -> Tensor:
        return _Lookup.apply(self.weight, self._stream.own_tokens(ids), None, WeightCut(self.mpu.group(), 0), sink)
