"""What the core asks of a model: a list of units that it can run one at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from megalite.core.kernels.gemm import Gemm
from megalite.core.sharding import ParamSite, ParamSpec, find_params

WgradFn = Callable[[Tensor], object]  # adds a weight's gradient into a buffer


class GradientSink(Protocol):
    """Decides where, when and by which kernel a weight's gradient is computed."""

    gemm: Gemm

    @property
    def delays_wgrad(self) -> bool:
        """Whether that is now left for a later pass. Until then, nothing that `accumulate` reads may change."""

    def accumulate_wgrad(self, weight: Tensor, accumulate: WgradFn) -> None: ...


@dataclass(frozen=True)
class Microbatch:
    """Consecutive samples of the run. Every rank with the same "dp" coordinate has the same one."""

    tensors: Mapping[str, Tensor]  # on the device
    first_sample: int


@dataclass(frozen=True, kw_only=True)
class Context:
    """What every unit sees of one microbatch. It is an argument because CUDA runs backward on another thread."""

    batch: Mapping[str, Tensor]
    inputs: Any  # from `Model.prepare`
    mean_count: Tensor  # fp64: the global batch's counted tokens, per microbatch and data rank
    loss_gradient: float = 1.0  # with which backward will start from each loss
    sink: GradientSink | None = None

    @property
    def training(self) -> bool:
        return self.sink is not None


class Tallied(NamedTuple):
    """What a unit with a `tally_size` returns in training, in place of its loss."""

    loss: Tensor | None
    tally: Tensor  # a result and not a counter, so that a recomputation does not count again


class Unit(nn.Module):
    """A step of a model: `forward(hidden, context)` returns the next hidden state, and a loss or None.

    The first unit gets None for the hidden state, and nothing else may pass from unit to unit. A unit may read only
    parameters that it holds. What is minimised is each loss's mean over the microbatches and the ranks of its stage.
    """

    name: str | None = None  # the prefix of its parameters' names; by default from its place in the model
    is_layer = False  # layers are what pipeline stages share out and what full recomputation reruns
    loss_name: str | None = None  # in logs; None if the unit returns no loss
    cuts_sequences = False  # whether it is right for the tokens that `split_sequence` gives a context rank
    tally_size = 0

    def figures(self, tally: Sequence[float], terms: int) -> dict[str, float]:
        """For the log, from the sum of a step's tallies, of which there were `terms`."""
        return {}

    def adjust(self, tally: Tensor) -> None:
        """After an update, change the parameters that are `adjusted`, given that sum."""


class Objective(Unit):
    """The last unit."""

    name: str | None = "objective"
    loss_name: str | None = "loss"
    spans_data_ranks = False  # whether a sample's loss depends on the samples of other data ranks

    def loss(self, hidden: Tensor, context: Context) -> Tensor:
        """This rank's loss for one microbatch, as a scalar."""
        raise NotImplementedError

    def forward(self, hidden: Tensor, context: Context) -> tuple[None, Tensor]:
        return None, self.loss(hidden, context)


class Model:
    """The units of all stages, but for the objective. Only those of this rank's stage are ever given storage.

    `hidden_shape` is that of a microbatch's whole hidden state; by default (micro-batch x seq-length, hidden-size).
    """

    def __init__(self, units: Sequence[Unit], hidden_shape: tuple[int, ...] | None = None) -> None:
        self.units, self.hidden_shape = units, hidden_shape

    def prepare(self, microbatch: Microbatch, training: bool) -> Any:
        """Derive what the units share, once for each microbatch and stage."""
        return None


def unit_names(units: Sequence[Unit]) -> list[str]:
    return [f"units.{index}" if unit.name is None else unit.name for index, unit in enumerate(units)]


def unit_params(units: Sequence[Unit]) -> dict[Unit, list[ParamSite]]:
    """Return each unit's parameters. `units` are those of the whole model, since names depend on their order."""
    sites = find_params(list(zip(unit_names(units), units, strict=True)))
    return dict(zip(units, sites, strict=True))


def unit_specs(sites_of: Mapping[Unit, Sequence[ParamSite]]) -> dict[Unit, list[ParamSpec]]:
    return {unit: list(dict.fromkeys(site.spec for site in sites)) for unit, sites in sites_of.items()}


def weight_gradient(weight: Tensor, accumulate: WgradFn, sink: GradientSink | None) -> Tensor | None:
    """Hand a weight's gradient to the sink, or without one compute it for autograd to return."""
    if sink is not None:
        sink.accumulate_wgrad(weight, accumulate)
        return None
    gradient = torch.zeros_like(weight, dtype=accumulation_dtype(weight.dtype))
    accumulate(gradient)
    return gradient.to(weight.dtype)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp32, unless that would narrow fp64."""
    return torch.promote_types(dtype, torch.float32)
