"""The parallel layers in a user's own loop, with `loss.backward()` and `torch.optim`."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from megalite.core.comm import Group
from megalite.core.mappings import all_gather, all_reduce
from megalite.core.mpu import MPU
from megalite.core.rng import initialize
from megalite.core.sharding import ParamSpec, find_params, move_buffers, strip_padding
from megalite.core.tensor_parallel.activations import StreamCut
from megalite.core.tensor_parallel.embedding import check_ids
from megalite.core.units import accumulation_dtype
from megalite.errors import UserError


class ParallelParameters:
    """The parameters of a model that `parallelize` has prepared, for what must see all ranks' parts at once."""

    def __init__(self, parameters: dict[ParamSpec, nn.Parameter], mpu: MPU) -> None:
        self._parameters, self._mpu = parameters, mpu

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Torch's function of this name would see only this rank's parts. Return the norm before clipping."""
        mpu = self._mpu
        grads = {spec: parameter.grad for spec, parameter in self._parameters.items() if parameter.grad is not None}
        squares = torch.zeros((), dtype=torch.float64, device=mpu.device)
        for spec, grad in grads.items():
            squares += grad.double().square().sum() / mpu.group(*spec.replica_axes).size
        norm = mpu.intra_stage.all_reduce(squares).wait().sqrt()
        for grad in grads.values():
            grad.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def whole(self, *, gradients: bool = False) -> dict[str, Tensor]:
        """Every weight, or its gradient, whole and by name, on every rank."""
        mpu, tensors = self._mpu, {}
        for spec, parameter in self._parameters.items():
            if (local := parameter.grad if gradients else parameter.detach()) is not None:
                whole = local.new_zeros(spec.shape)
                for piece in strip_padding(spec, spec.local_box(mpu), local):
                    whole[piece.box.within(spec.box)] = piece.values
                tensors[spec.name] = mpu.group(*spec.sharding).all_reduce(whole).wait()
        return tensors


def parallelize(
    model: nn.Module, mpu: MPU, *, seed: int = 1234, dtype: torch.dtype | None = None
) -> ParallelParameters:
    """Give a model its weights, and make `backward` leave finished gradients: those of the mean of all ranks' losses.

    The parallel layers have no weights before this call, so it cannot be forgotten. Torch's own layers keep the first
    rank's weights.
    """
    [declared] = find_params([("", model)])
    parameters = {spec: getattr(module, attribute) for module, attribute, spec in declared}
    if any(spec.values is None and not parameter.is_meta for spec, parameter in parameters.items()):
        raise UserError("this model has been through megalite.parallelize already")
    for spec, parameter in parameters.items():
        trained, values = parameter.requires_grad, _initial_values(spec, mpu, seed, dtype or parameter.dtype)
        torch.utils.swap_tensors(parameter, nn.Parameter(values))  # in place, for an optimizer that has it already
        parameter.register_hook(_finisher(mpu.group(*spec.replica_axes), mpu.intra_stage.size))
        parameter.requires_grad_(trained)  # the hook stays, for when it is unfrozen
    move_buffers(model, mpu.device, dtype)
    prepared = set(parameters.values())
    for module in model.modules():
        module.register_forward_pre_hook(_guard(prepared, recurse=module is model))
    return ParallelParameters(parameters, mpu)


def _guard(prepared: set[nn.Parameter], *, recurse: bool) -> Callable[[nn.Module, object], None]:
    def check(module: nn.Module, _: object) -> None:
        for name, parameter in module.named_parameters(recurse=recurse):
            if parameter not in prepared and parameter.requires_grad and torch.is_grad_enabled():
                raise UserError(
                    f"{name} was added, replaced or copied after megalite.parallelize, so its gradient would not be "
                    "summed over the ranks. Build each model anew, and load weights without assign=True"
                )

    return check


def _initial_values(spec: ParamSpec, mpu: MPU, seed: int, dtype: torch.dtype) -> Tensor:
    box = spec.local_box(mpu)
    values = torch.zeros(box.shape, dtype=dtype, device=mpu.device)
    if spec.values is None or mpu.intra_stage.index == 0:
        for piece in strip_padding(spec, box, values):
            initialize(piece, seed)
    return values if spec.values is None else mpu.intra_stage.all_reduce(values).wait()


def _finisher(replicas: Group, ranks: int) -> Callable[[Tensor], Tensor]:
    """It sees each backward's own gradient, before that is added to `.grad`, so accumulation works."""
    return lambda grad: replicas.all_reduce((grad / ranks).contiguous()).wait()


# Inputs, labels and losses for a model made of the parallel layers. They work in every tensor-parallel mode.


def split_labels(labels: Tensor, mpu: MPU) -> Tensor:
    """From a data-parallel rank's labels or ids, those of the samples that this rank computes on."""
    return _own_part("split_labels", labels, mpu.row, 0)


def split_input(x: Tensor, mpu: MPU) -> Tensor:
    """From a data-parallel rank's [samples, ..., features], this rank's part of it as a residual stream."""
    stream = StreamCut(mpu)
    return _own_part("split_input", _own_part("split_input", x, mpu.row, 0), stream.group, stream.dim)


def gather_stream(x: Tensor, mpu: MPU) -> Tensor:
    """All tokens and features of the samples that this rank computes on."""
    return StreamCut(mpu).gather(x)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    mpu: MPU,
    *,
    classes: int,
    reduction: Literal["mean", "sum"] = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """Over the samples of all data ranks, and the same on every rank. The classes of `logits` are cut over "tp"."""
    if reduction not in ("mean", "sum"):
        raise UserError(f"cross_entropy: reduction is 'mean' or 'sum', not {reduction!r}")
    logits, ids, counted = _checked("cross_entropy", logits, labels, mpu, classes, ignore_index)
    at_label = torch.where(ids == labels.unsqueeze(-1), logits, 0).sum(-1)
    log_sums, at_labels = all_gather(torch.stack([logits.logsumexp(-1), at_label])[None], mpu.tp).unbind(1)
    total = all_reduce(torch.where(counted, log_sums.logsumexp(0) - at_labels.sum(0), 0).sum(), mpu.data)
    return total if reduction == "sum" else total / all_reduce(counted.sum(), mpu.data).clamp(min=1)


@torch.no_grad()
def accuracy(logits: Tensor, labels: Tensor, mpu: MPU, *, classes: int, ignore_index: int = -100) -> Tensor:
    """The share of all data ranks' samples whose largest logit is at their label."""
    logits, ids, counted = _checked("accuracy", logits, labels, mpu, classes, ignore_index)
    best, columns = logits.max(-1)
    winner = all_gather(best[None], mpu.tp).argmax(0, keepdim=True)
    right = all_gather(ids[columns][None], mpu.tp).gather(0, winner)[0] == labels
    hits, count = all_reduce(torch.stack([(right & counted).sum(), counted.sum()]), mpu.data)
    return hits.to(logits.dtype) / count.clamp(min=1)


def _checked(
    caller: str, logits: Tensor, labels: Tensor, mpu: MPU, classes: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits with their padding masked, the class of each column, and which labels count."""
    width = math.ceil(classes / mpu.tp.size)
    if logits.shape[-1] != width:
        raise UserError(
            f"{caller}: each rank should have {width} of the {classes} classes, not {logits.shape[-1]}; "
            "end the model with a ColumnParallelLinear"
        )
    if labels.shape != logits.shape[:-1]:
        raise UserError(
            f"{caller}: labels of shape {tuple(labels.shape)} do not fit this rank's logits of shape "
            f"{tuple(logits.shape)}; pass class numbers, cut by megalite.split_labels(labels, mpu)"
        )
    counted = labels != ignore_index
    check_ids(torch.where(counted, labels, 0), classes)
    ids = torch.arange(mpu.tp.index * width, (mpu.tp.index + 1) * width, device=logits.device)
    logits = logits.to(accumulation_dtype(logits.dtype))
    # Finite, since a rank that has only padding would get NaN gradients from minus infinity.
    return logits.masked_fill(ids >= classes, torch.finfo(logits.dtype).min), ids, counted


def _own_part(caller: str, x: Tensor, group: Group, dim: int) -> Tensor:
    if x.shape[dim] % group.size:
        raise UserError(f"{caller}: {group.size} ranks cannot share {x.shape[dim]} {'features' if dim else 'rows'}")
    return group.shard(x, dim)
