"""How the residual stream is cut over "tp", and a weight over "row"."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.mappings import all_gather, all_reduce, reduce_scatter
from megalite.core.mpu import MPU
from megalite.core.units import WgradFn
from megalite.errors import UserError


class StreamCut:
    def __init__(self, mpu: MPU) -> None:
        self._mpu = mpu
        self.by_features = mpu.layout.activation_sharding == "hidden"
        self.group = mpu.group() if mpu.layout.activation_sharding == "replicated" else mpu.tp
        self.dim = -1 if self.by_features else 0

    def own_tokens(self, per_token: Tensor) -> Tensor:
        return per_token if self.by_features else self.group.shard(per_token)

    def own_features(self, features: int) -> range:
        parts, index = (self.group.size, self.group.index) if self.by_features else (1, 0)
        return range(index * features // parts, (index + 1) * features // parts)

    def feature_splits(self, dim: int) -> dict[str, int]:
        """For the spec of a parameter whose dimension `dim` runs over the stream's features."""
        return {"tp": dim} if self.by_features else {}

    def local_shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        shape = [whole[0] // self._mpu.row.size, *whole[1:]]
        shape[self.dim] //= self.group.size
        return tuple(shape)

    def check_features(self, layer: str, features: int) -> None:
        rows, columns = self._mpu.row.size, self._mpu.tp.size
        if self.by_features and (features % rows or features % columns):
            raise UserError(f"{layer}: a {rows} x {columns} grid does not divide {features} features")

    def gather(self, x: Tensor) -> Tensor:
        return all_gather(x, self.group, self.dim)

    def to_tokens(self, x: Tensor) -> Tensor:
        """Whole tokens, of which each "tp" rank has others, however the stream is cut."""
        if self._mpu.layout.activation_sharding == "sequence" or self._mpu.tp.size == 1:
            return x
        return self._mpu.tp.shard(self.gather(x)).clone()  # a view would keep the whole alive

    def from_tokens(self, x: Tensor, *, per_token: bool = False) -> Tensor:
        """The inverse. With `per_token`, of values that hold for all of a token's features."""
        if self._mpu.layout.activation_sharding == "sequence":
            return x
        x = all_gather(x, self._mpu.tp)
        return x if per_token else self.group.shard(x, -1)

    def combine(self, partial: Tensor, features: int) -> Tensor:
        """Sum the "tp" ranks' whole-width contributions into the stream. `partial` may be overwritten."""
        if self.group.size == 1:
            return all_reduce(partial, self._mpu.tp, in_place=True)
        if self.by_features and (change := features + -features % self.group.size - partial.shape[-1]):
            partial = F.pad(partial, (0, change))  # from the weight's padding over "row" to the output's over "tp"
        return reduce_scatter(partial, self.group, self.dim)


class WeightCut(NamedTuple):
    """A weight is gathered over "row" for each use, and never kept."""

    group: Group
    dim: int

    def gather(self, weight: Tensor) -> Tensor:
        if weight.is_meta and weight.device != self.group.device:  # the planner runs on the meta device
            raise UserError("this layer has no weights yet; call megalite.parallelize(model, mpu) first")
        return self.group.all_gather(weight.detach(), self.dim).wait()

    def scattering(self, accumulate: WgradFn) -> WgradFn:
        """From a function that adds to the gathered weight's gradient, one that adds to this rank's part."""
        if self.group.size == 1:
            return accumulate

        def accumulate_part(total: Tensor) -> None:
            shape = list(total.shape)
            shape[self.dim] *= self.group.size
            accumulate(whole := total.new_zeros(shape))
            total += self.group.reduce_scatter(whole, self.dim).wait()

        return accumulate_part
