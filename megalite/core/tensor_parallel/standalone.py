"""The tensor-parallel layers in a user's own loop, with `loss.backward()` and `torch.optim`, and helpers for them."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from megalite.core.comm import Group
from megalite.core.mappings import all_gather, all_reduce
from megalite.core.mpu import MPU
from megalite.core.rng import init_shard
from megalite.core.sharding import ParamSpec, find_params, move_buffers, strip_padding
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.tensor_parallel.embedding import check_ids
from megalite.core.units import accumulation_dtype
from megalite.errors import UserError


class ParallelParameters:
    """The parameters of a model that `parallelize` has prepared, for what must see all ranks' shards at once."""

    def __init__(self, parameters: dict[ParamSpec, nn.Parameter], mpu: MPU) -> None:
        self._parameters = parameters
        self._mpu = mpu

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the global norm, and return it. Torch's function of this name would see only this rank's shards."""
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
        """Return every weight, or its gradient, unsharded and by name, on every rank."""
        tensors = {}
        for spec, parameter in self._parameters.items():
            local = parameter.grad if gradients else parameter.detach()
            if local is None:
                continue
            full = local.new_zeros(spec.shape)
            for shard in strip_padding(spec, spec.local_box(self._mpu), local):
                full[shard.box.within(spec.box)] = shard.values
            tensors[spec.name] = self._mpu.group(*spec.sharding).all_reduce(full).wait()
        return tensors


def parallelize(
    model: nn.Module, mpu: MPU, *, seed: int = 1234, dtype: torch.dtype | None = None
) -> ParallelParameters:
    """Give a model its weights, and make `backward` leave finished gradients: those of the mean of all ranks' losses.

    The parallel layers have no weights before this call, so it cannot be forgotten. Torch's own layers keep the first
    rank's weights.
    """
    [sites] = find_params([("", model)])
    parameters = {spec: getattr(module, attribute) for module, attribute, spec in sites}
    if any(spec.values is None and not parameter.is_meta for spec, parameter in parameters.items()):
        raise UserError("this model has been through megalite.parallelize already")
    for spec, parameter in parameters.items():
        requires_grad = not spec.frozen
        values = _initial_values(spec, mpu, seed, dtype or parameter.dtype)
        torch.utils.swap_tensors(parameter, nn.Parameter(values))  # in place, for an optimizer that has it already
        parameter.register_hook(_grad_reduction_hook(spec, mpu))
        parameter.requires_grad_(requires_grad)  # the hook stays, for when it is unfrozen
    move_buffers(model, mpu.device, dtype)
    prepared = set(parameters.values())
    for module in model.modules():
        module.register_forward_pre_hook(_new_parameter_check(prepared, recurse=module is model))
    return ParallelParameters(parameters, mpu)


def _initial_values(spec: ParamSpec, mpu: MPU, seed: int, dtype: torch.dtype) -> Tensor:
    box = spec.local_box(mpu)
    values = torch.zeros(box.shape, dtype=dtype, device=mpu.device)
    replicas = mpu.group(*spec.replica_axes)
    from_first_rank = spec.values is not None  # given values may differ between ranks
    if replicas.index == 0 or not from_first_rank:
        for shard in strip_padding(spec, box, values):
            init_shard(shard, seed)
    return replicas.all_reduce(values).wait() if from_first_rank else values


def _grad_reduction_hook(spec: ParamSpec, mpu: MPU) -> Callable[[Tensor], Tensor]:
    """The hook sees each backward's own gradient, before that is added to `.grad`, so accumulation works."""
    replicas = mpu.group(*spec.replica_axes)
    unpadded = spec.unpadded_index(mpu)

    def reduce(grad: Tensor) -> Tensor:
        if unpadded is not None:  # padding stays zero
            masked = torch.zeros_like(grad)
            masked[unpadded] = grad[unpadded]
            grad = masked
        return replicas.all_reduce((grad / mpu.intra_stage.size).contiguous()).wait()

    return reduce


def _new_parameter_check(prepared: set[nn.Parameter], *, recurse: bool) -> Callable[[nn.Module, object], None]:
    def check(module: nn.Module, _: object) -> None:
        for name, parameter in module.named_parameters(recurse=recurse):
            if parameter not in prepared and parameter.requires_grad and torch.is_grad_enabled():
                raise UserError(
                    f"{name} was added, replaced or copied after megalite.parallelize, so its gradient would not be "
                    "summed over the ranks. Build each model anew, and load weights without assign=True"
                )

    return check


def split_labels(labels: Tensor, mpu: MPU) -> Tensor:
    """From a DP rank's labels or ids, return those of the samples that this rank computes on."""
    return _checked_shard("split_labels", labels, mpu.row, 0)


def split_input(x: Tensor, mpu: MPU) -> Tensor:
    """From a DP rank's [samples, ..., features], return this rank's shard as a residual stream."""
    activations = ActivationSharding(mpu)
    local_samples = _checked_shard("split_input", x, mpu.row, 0)
    return _checked_shard("split_input", local_samples, activations.group, activations.dim)


def gather_stream(x: Tensor, mpu: MPU) -> Tensor:
    """All-gather the residual stream: all tokens and features of the samples that this rank computes on."""
    return ActivationSharding(mpu).gather(x)


def _checked_shard(caller: str, x: Tensor, group: Group, dim: int) -> Tensor:
    if x.shape[dim] % group.size:
        raise UserError(f"{caller}: {group.size} ranks cannot share {x.shape[dim]} {'features' if dim else 'rows'}")
    return group.shard(x, dim)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    mpu: MPU,
    *,
    classes: int,
    reduction: Literal["mean", "sum"] = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """Return the loss over the samples of all DP ranks, on every rank. The classes of `logits` are sharded over TP."""
    if reduction not in ("mean", "sum"):
        raise UserError(f"cross_entropy: reduction is 'mean' or 'sum', not {reduction!r}")
    logits, class_ids, counted = _checked_logits("cross_entropy", logits, labels, mpu, classes, ignore_index)
    label_logit = torch.where(class_ids == labels.unsqueeze(-1), logits, 0).sum(-1)
    lses, label_logits = all_gather(torch.stack([logits.logsumexp(-1), label_logit])[None], mpu.tp).unbind(1)
    losses = lses.logsumexp(0) - label_logits.sum(0)
    total = all_reduce(torch.where(counted, losses, 0).sum(), mpu.data)
    return total if reduction == "sum" else total / all_reduce(counted.sum(), mpu.data).clamp(min=1)


@torch.no_grad()
def accuracy(logits: Tensor, labels: Tensor, mpu: MPU, *, classes: int, ignore_index: int = -100) -> Tensor:
    """Return the fraction of all DP ranks' samples whose largest logit is at their label."""
    logits, class_ids, counted = _checked_logits("accuracy", logits, labels, mpu, classes, ignore_index)
    best_logits, best_columns = logits.max(-1)
    best_rank = all_gather(best_logits[None], mpu.tp).argmax(0, keepdim=True)
    predictions = all_gather(class_ids[best_columns][None], mpu.tp).gather(0, best_rank)[0]
    correct = (predictions == labels) & counted
    hits, count = all_reduce(torch.stack([correct.sum(), counted.sum()]), mpu.data)
    return hits.to(logits.dtype) / count.clamp(min=1)


def _checked_logits(
    caller: str, logits: Tensor, labels: Tensor, mpu: MPU, classes: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits with their padding masked, the class of each column, and which labels count."""
    width = math.ceil(classes / mpu.tp.size)
    if logits.shape[-1] != width:
        raise UserError(
            f"{caller}: each rank should have {width} of the {classes} classes, not {logits.shape[-1]}; "
            "end the model with a ColumnParallelLinear"
        )
    if labels.shape != logits.shape[:-1]:
        raise UserError(
            f"{caller}: labels of shape {tuple(labels.shape)} do not fit this rank's logits of shape "
            f"{tuple(logits.shape)}; pass class numbers, sharded by megalite.split_labels(labels, mpu)"
        )
    counted = labels != ignore_index
    check_ids(torch.where(counted, labels, 0), classes)
    class_ids = torch.arange(mpu.tp.index * width, (mpu.tp.index + 1) * width, device=logits.device)
    logits = logits.to(accumulation_dtype(logits.dtype))
    # Finite, since a rank that has only padding would get NaN gradients from minus infinity.
    return logits.masked_fill(class_ids >= classes, torch.finfo(logits.dtype).min), class_ids, counted
