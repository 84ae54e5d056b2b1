"""How a parameter is sharded. Its local shape, replicas, bucket and checkpoint boxes follow from its `ParamSpec`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.errors import UserError

# "matrix": a hidden weight. "embedding": a table with a row for each token id, such as the output head.
# "vector": a bias or a norm's weight, whatever its shape; ZeRO-2 and ZeRO-3 leave it whole.
# "statistic": changed only by `StatsModule.update_from_stats`, like the expert bias; replicated, in at least fp32.
ParamKind = Literal["matrix", "embedding", "vector", "statistic"]
HOW_TO_INITIALIZE = "choose its start with the layer's std=, or in its ParamSpec"


@dataclass(frozen=True)
class Box:
    """A rectangular block of a full tensor: its offsets and sizes."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.shape, strict=True))

    def intersect(self, other: "Box") -> "Box":
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self.stop, other.stop)
        return Box(start, tuple(max(0, end - begin) for begin, end in zip(start, stop, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the index of this box in a tensor that holds `outer`."""
        corners = zip(self.start, self.stop, outer.start, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in corners)


@dataclass(frozen=True, kw_only=True, eq=False)
class ParamSpec:
    """A parameter, as it is in every layout."""

    shape: tuple[int, ...]  # full and unpadded
    kind: ParamKind
    sharding: Mapping[str, int] = field(default_factory=dict)  # axis -> the dimension that it shards, padded if need be
    align: int = 1  # each shard along "tp" is padded to a multiple of this
    mean: float = 0.0  # initial values are drawn from normal(mean, std),
    std: float = 0.0
    values: Tensor | None = None  # or else are these, of the full shape
    weight_decay: bool | None = None  # by default, matrices and embeddings have it
    frozen: bool = False  # also set for a parameter whose `requires_grad` is off
    row_split: tuple[int, ...] = ()  # of fused QKV: the rows of each matrix in one query group, for a `MatrixRule`
    name: str = ""  # set from its first place in the model; it seeds the initial values and is the checkpoint's key

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or not isinstance(self.sharding, Mapping):
            raise UserError("ParamSpec: shape is a tuple, as in (12,), and sharding a dict, as in {'tp': 0}")
        if self.kind not in get_args(ParamKind):
            raise UserError(f"ParamSpec: kind is one of {', '.join(get_args(ParamKind))}, not {self.kind!r}")
        axes = ("ep", "etp") if "ep" in self.sharding else ("tp", "row")
        valid_dims = {dim for axis, dim in self.sharding.items() if axis in axes and 0 <= dim < len(self.shape)}
        if len(valid_dims) != len(self.sharding):
            raise UserError(
                f"ParamSpec: sharding must map {axes[0]!r} or {axes[1]!r} to different dimensions of {self.shape}, "
                f"counted from 0, not {dict(self.sharding)}"
            )
        if self.values is not None and (not isinstance(self.values, Tensor) or self.values.shape != self.shape):
            raise UserError(f"ParamSpec: values must be a tensor of the full shape {self.shape}")

    @property
    def box(self) -> Box:
        return Box((0,) * len(self.shape), self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether it is a hidden weight or an embedding table: what ZeRO-2 and ZeRO-3 shard."""
        return self.kind in ("matrix", "embedding")

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """The axes along which ranks hold the same elements, and over which their gradients are summed."""
        axes = ("dp_replicate", "edp", "etp") if "ep" in self.sharding else ("dp", "cp", "row", "tp")
        return tuple(axis for axis in axes if axis not in self.sharding)

    def shard_shape(self, layout: Layout) -> tuple[int, ...]:
        """Return the shape of each TP or EP shard, with its padding."""
        shape = list(self.shape)
        for axis, dim in self.sharding.items():
            align = self.align if axis == "tp" else 1
            shape[dim] = round_up(math.ceil(shape[dim] / layout.size([axis])), align)
        return tuple(shape)

    def local_box(self, mpu: MPU) -> Box:
        """Return this rank's TP or EP shard. With padding it can reach past the end of the tensor."""
        start = [0] * len(self.shape)
        shape = self.shard_shape(mpu.layout)
        for axis, dim in self.sharding.items():
            start[dim] = shape[dim] * mpu.coordinates[axis]
        return Box(tuple(start), shape)

    def unpadded_index(self, mpu: MPU) -> tuple[slice, ...] | None:
        """Return the part of this rank's shard that is not padding, or None if that is all of it."""
        local = self.local_box(mpu)
        unpadded = local.intersect(self.box)
        return None if unpadded == local else unpadded.within(local)


class _Placeholder(nn.Parameter):
    """A declared parameter, until it gets storage. A write through `.data` counts in `_version`, like any other."""

    data = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


class ShardedModule(nn.Module):
    """A module that declares its parameters by spec. They start on the meta device, with no storage."""

    def __init__(self, mpu: MPU) -> None:
        super().__init__()
        self.mpu = mpu
        self.specs: dict[str, ParamSpec] = {}  # by attribute, because tags on a tensor are lost when it is recreated

    def declare(self, attribute: str, spec: ParamSpec) -> nn.Parameter:
        """Return the parameter to assign to `attribute`. It has the shape of this rank's shard."""
        self.specs[attribute] = spec
        return _Placeholder(torch.empty(spec.local_box(self.mpu).shape, device="meta"))


class ParamSite(NamedTuple):
    """An attribute that holds a parameter. A tied parameter has several."""

    module: nn.Module
    attribute: str
    spec: ParamSpec


def find_params(roots: Sequence[tuple[str, nn.Module]]) -> list[list[ParamSite]]:
    """Return the parameters of each (name prefix, module), with named specs. Tied parameters share one spec."""
    specs: dict[Tensor, ParamSpec] = {}
    sites_by_root = []
    for prefix, root in roots:
        sites = []
        for path, module in root.named_modules(prefix=prefix):
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                name = f"{path}.{attribute}".lstrip(".")
                declared = module.specs.get(attribute) if isinstance(module, ShardedModule) else None
                if declared and parameter.is_meta and parameter._version:
                    raise UserError(f"{name} has no values yet to change; {HOW_TO_INITIALIZE}")
                if parameter not in specs:
                    spec = declared or _replicated_spec(name, parameter)
                    specs[parameter] = replace(spec, name=name, frozen=spec.frozen or not parameter.requires_grad)
                spec = specs[parameter]
                if declared and not _sharded_alike(declared, spec):
                    raise UserError(f"{name} cannot be tied to {spec.name}, which is shaped or sharded differently")
                sites.append(ParamSite(module, attribute, spec))
        sites_by_root.append(sites)
    for name, count in Counter(spec.name for spec in specs.values()).items():
        if count > 1:
            raise UserError(f"two parameters are called {name}; give their units different names")
    return sites_by_root


def _sharded_alike(a: ParamSpec, b: ParamSpec) -> bool:
    return a.shape == b.shape and a.sharding == b.sharding and a.align == b.align


def _replicated_spec(name: str, parameter: Tensor) -> ParamSpec:
    """Return the spec of a parameter that was not declared, such as one of torch's own layers."""
    if parameter.is_meta:
        raise UserError(
            f"{name} has no values; build torch's own layers on the CPU, "
            "and assign a declared parameter to the attribute that it was declared as"
        )
    kind: ParamKind = "matrix" if parameter.dim() > 1 else "vector"
    return ParamSpec(shape=tuple(parameter.shape), kind=kind, values=parameter.detach())


def count_parameters(specs: Iterable[ParamSpec]) -> int:
    """A statistic, such as an expert bias, is a buffer in Megatron and transformers, and is not counted."""
    return sum(spec.box.numel for spec in specs if spec.kind != "statistic")


def move_buffers(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Buffers are widened for fp64 and never narrowed: tables such as rotary frequencies need their digits."""
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            widen = dtype == torch.float64 and buffer.is_floating_point()
            setattr(owner, name, buffer.to(device, dtype if widen else None))


@dataclass(frozen=True)
class LocalShard:
    """A box of a full tensor, and a view of the memory that holds it on this rank."""

    spec: ParamSpec
    box: Box
    values: Tensor


def strip_padding(spec: ParamSpec, box: Box, values: Tensor) -> Iterator[LocalShard]:
    """Yield the part of a box that lies within the tensor, if there is one."""
    unpadded = box.intersect(spec.box)
    if unpadded.numel:
        yield LocalShard(spec, unpadded, values[unpadded.within(box)])


def boxes_of_range(block: Box, begin: int, end: int) -> Iterator[Box]:
    """Split the row-major elements [begin, end) of an n-dimensional block into at most 2n-1 boxes, in order."""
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


def round_up(size: int, multiple: int) -> int:
    return multiple * math.ceil(size / multiple)
