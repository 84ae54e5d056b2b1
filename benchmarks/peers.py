"""The peers' training steps. All have SDPA, autocast, torch.compile, clipping and fused AdamW."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

from benchmarks.peer_models import PeerModel, cross_entropy
from benchmarks.workloads import CLIP, LR, WEIGHT_DECAY, Step, Workload
from megalite.config.job import Config
from megalite.config.model import flops_per_token
from megalite.core.mpu import MPU


def alone(workload: Workload, config: Config, mpu: MPU) -> Step:
    """The whole model and its loss in one compiled graph."""
    model = PeerModel(workload, mpu.device)
    model.compile_whole()
    return _accumulating(model, workload, mpu)


def ddp(workload: Workload, config: Config, mpu: MPU) -> Step:
    model = PeerModel(workload, mpu.device)
    model.compile_blocks()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _accumulating(wrapped, workload, mpu, lambda last: nullcontext() if last else wrapped.no_sync())


def fsdp2(workload: Workload, config: Config, mpu: MPU) -> Step:
    """Weights travel in bf16 and gradients in fp32, for every microbatch, as in ZeRO-3."""
    model, mesh = PeerModel(workload, mpu.device), init_device_mesh(mpu.device.type, (workload.ranks,))
    model.compile_blocks()
    precision = MixedPrecisionPolicy(torch.bfloat16 if workload.bf16 else None, torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return _accumulating(model, workload, mpu)


def tensor_parallel(workload: Workload, config: Config, mpu: MPU) -> Step:
    model = PeerModel(workload, mpu.device)
    model.cut_tensors(init_device_mesh(mpu.device.type, (workload.ranks,)))
    model.compile_blocks()
    model.loss = cross_entropy  # which `loss_parallel` takes over
    return _accumulating(model, workload, mpu, lambda last: loss_parallel())


def pipelined(workload: Workload, config: Config, mpu: MPU) -> Step:
    """1F1B, since torch's zero-bubble schedules refuse compiled stages. The stages are balanced by FLOPs."""
    model, shape, first = PeerModel(workload, mpu.device), workload.shape, mpu.rank == 0
    head_in_layers = (
        6 * shape.hidden * shape.vocabulary * shape.layers / flops_per_token(config.model, 0, shape.sequence)
    )
    cut = min(round((shape.layers + head_in_layers) / 2), shape.layers - 1)
    tied = model.head.weight if model.tied else None
    model.keep_stage(range(cut) if first else range(cut, shape.layers), first=first)
    model.compile_blocks()
    schedule = Schedule1F1B(PipelineStage(model, mpu.rank, 2, mpu.device), workload.microbatches, model.loss)
    batches, parameters = _batches(workload, mpu), list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, LR, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> float:
        text, losses = next(batches).flatten(0, 1), list[Tensor]()
        if first:
            schedule.step(text[:, :-1].contiguous())
        else:
            schedule.step(target=text[:, 1:].contiguous(), losses=losses, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad)
        squares = _squared_norm([p for p in parameters if first or p is not tied])
        dist.all_reduce(squares)
        _update(optimizer, squares)
        return sum(loss.item() for loss in losses) / workload.microbatches

    return step


def _accumulating(
    model: nn.Module, workload: Workload, mpu: MPU, around: Callable[[bool], Any] = lambda last: nullcontext()
) -> Step:
    """`around` gives a context for each microbatch."""
    kinds = ([p for p in model.parameters() if isinstance(p, DTensor) == cut] for cut in (False, True))
    groups = [{"params": kind} for kind in kinds if kind]  # torch's fused kernels take one kind at a time
    optimizer, batches = torch.optim.AdamW(groups, LR, weight_decay=WEIGHT_DECAY, fused=True), _batches(workload, mpu)

    def step() -> float:
        total = torch.zeros((), device=mpu.device)
        for number, text in enumerate(next(batches), 1):
            with around(number == workload.microbatches):
                loss = model(text[:, :-1].contiguous(), text[:, 1:].contiguous()) / workload.microbatches
                loss.backward()
            total += _local(loss.detach())
        _update(optimizer, torch.stack([_squared_norm(group["params"]) for group in groups]).sum())
        return total.item()

    return step


def _batches(workload: Workload, mpu: MPU) -> Iterator[Tensor]:
    """This rank's [microbatches, samples, seq + 1] of each step, as megalite deals them."""
    samples = torch.from_numpy(workload.samples()).to(mpu.device)
    dealt = samples.unflatten(0, (workload.steps, workload.microbatches, workload.data_ranks, -1))
    return iter(dealt[:, :, mpu.rank % workload.data_ranks])


def _squared_norm(parameters: Sequence[Tensor]) -> Tensor:
    return _local(nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])).square()


def _update(optimizer: torch.optim.Optimizer, squared_norm: Tensor) -> None:
    for group in optimizer.param_groups:
        nn.utils.clip_grads_with_norm_(group["params"], CLIP, squared_norm.sqrt())
    optimizer.step()
    optimizer.zero_grad()


def _local(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x
