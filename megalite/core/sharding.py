"""How a logical tensor is cut over ranks. Everything else about a parameter's placement follows from its spec."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megalite.core.mpu import MPU
from megalite.errors import UserError


@dataclass(frozen=True)
class Box:
    """A block of a logical tensor."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop, other._stop)
        return Box(start, tuple(max(0, b - a) for a, b in zip(start, stop, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        corners = zip(self.start, self._stop, outer.start, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in corners)

    @property
    def _stop(self) -> Iterator[int]:
        return (start + size for start, size in zip(self.start, self.shape, strict=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class ParamSpec:
    """A logical tensor."""

    shape: tuple[int, ...]  # whole and unpadded
    splits: Mapping[str, int] = field(default_factory=dict)  # axis -> the dimension that it cuts, padded if need be
    align: int = 1  # each part along "tp" is padded to a multiple of this
    mean: float = 0.0  # initial values are normal(mean, std),
    std: float = 0.0
    values: Tensor | None = None  # or else these
    decay: bool = False
    decoupled: bool = False  # whether --decoupled-lr applies
    adjusted: bool = False  # by its unit, in place of a gradient; it is then whole on each rank, in at least fp32
    name: str = ""  # from the place of its first declaration in the model

    @property
    def box(self) -> Box:
        return Box((0,) * len(self.shape), self.shape)

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """The axes along which ranks hold the same elements, and over which gradients are summed."""
        axes = ("dp_replicate", "edp", "etp") if "ep" in self.splits else ("dp", "cp", "row", "tp")
        return tuple(axis for axis in axes if axis not in self.splits)

    def local_box(self, mpu: MPU) -> Box:
        """This rank's part. With padding it can reach past the end of the tensor."""
        start, shape = [0] * len(self.shape), list(self.shape)
        for axis, dim in self.splits.items():
            align = self.align if axis == "tp" else 1
            shape[dim] = align * math.ceil(shape[dim] / (align * mpu.layout.size([axis])))
            start[dim] = shape[dim] * mpu.coordinates[axis]
        return Box(tuple(start), tuple(shape))


class ShardedModule(nn.Module):
    """A module that declares its parameters by spec. They start on the meta device, with no storage."""

    def __init__(self, mpu: MPU) -> None:
        super().__init__()
        self.mpu = mpu
        self.specs: dict[str, ParamSpec] = {}  # by attribute, because tags on a tensor are lost when it is recreated

    def declare(self, attribute: str, spec: ParamSpec) -> nn.Parameter:
        """Return the parameter to assign to `attribute`."""
        self.specs[attribute] = spec
        return nn.Parameter(torch.empty(spec.local_box(self.mpu).shape, device="meta"))


class Declaration(NamedTuple):
    module: nn.Module
    attribute: str
    spec: ParamSpec


def declarations(roots: Sequence[tuple[str, nn.Module]]) -> list[list[Declaration]]:
    """For each named root, its parameters with named specs. A parameter in several places is tied, and has one spec.

    A parameter that was not declared, as those of torch's own layers, is whole on every rank.
    """
    specs: dict[Tensor, ParamSpec] = {}
    found: list[list[Declaration]] = [[] for _ in roots]
    for (prefix, root), declared in zip(roots, found, strict=True):
        for path, module in root.named_modules(prefix=prefix):
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                name = f"{path}.{attribute}".lstrip(".")
                own = module.specs.get(attribute) if isinstance(module, ShardedModule) else None
                if own and parameter.is_meta and parameter._version:
                    raise UserError(f"{name} has no values yet to change; choose its start with the layer's std=")
                if parameter not in specs:
                    specs[parameter] = replace(own or _whole(name, parameter), name=name)
                spec = specs[parameter]
                if own and (own.shape, own.splits, own.align) != (spec.shape, spec.splits, spec.align):
                    raise UserError(f"{name} cannot be tied to {spec.name}, which is shaped or cut differently")
                declared.append(Declaration(module, attribute, spec))
    if twice := [name for name, count in Counter(spec.name for spec in specs.values()).items() if count > 1]:
        raise UserError(f"two parameters are called {twice[0]}; give their units different names")
    return found


def move_buffers(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Buffers are widened for fp64 and never narrowed: tables such as rotary frequencies need their digits."""
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            widen = dtype == torch.float64 and buffer.is_floating_point()
            setattr(owner, name, buffer.to(device, dtype if widen else None))


def _whole(name: str, parameter: Tensor) -> ParamSpec:
    if parameter.is_meta:
        raise UserError(f"{name} has no values; build torch's own layers on the CPU")
    return ParamSpec(shape=tuple(parameter.shape), values=parameter.detach(), decay=parameter.dim() > 1)


def boxes_of_range(block: Box, begin: int, end: int) -> Iterator[Box]:
    """Cut the row-major elements [begin, end) of an n-dimensional block into at most 2n-1 boxes, in order."""
    if not block.shape and begin < end:  # a scalar
        yield block
        return
    strides = [math.prod(block.shape[dim + 1 :]) for dim in range(len(block.shape))]
    while begin < end:
        # The largest box that starts here: whole steps of the outermost dimension that is aligned and fits.
        dim = next(dim for dim, stride in enumerate(strides) if begin % stride == 0 and begin + stride <= end)
        index = [begin // stride % size for stride, size in zip(strides, block.shape, strict=True)]
        steps = min((end - begin) // strides[dim], block.shape[dim] - index[dim])
        start = tuple(origin + offset for origin, offset in zip(block.start, index, strict=True))
        yield Box(start, (*[1] * dim, steps, *block.shape[dim + 1 :]))
        begin += steps * strides[dim]


@dataclass(frozen=True)
class LocalShard:
    """A box of a logical tensor, and a view of the memory that holds it."""

    spec: ParamSpec
    box: Box
    values: Tensor


def strip_padding(spec: ParamSpec, box: Box, values: Tensor) -> Iterator[LocalShard]:
    """The piece of a box that is not padding, if there is one."""
    real = box.intersect(spec.box)
    if real.numel:
        yield LocalShard(spec, real, values[real.within(box)])
