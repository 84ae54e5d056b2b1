"""Runs one unit of each kind under the trainer's own stage, on meta tensors, and notes what each pass takes."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from megalite.config.job import Config
from megalite.config.parallel import ComputeConfig, ParallelConfig
from megalite.core.pipeline.schedules import ActionType, B, F, W
from megalite.core.pipeline.stage import Stage
from megalite.core.sharding import ParamSpec, find_params
from megalite.core.units import Context, Unit, unit_names
from megalite.core.zero.store import ParameterStore
from megalite.model.gpt import NextTokenLoss, build_gpt
from megalite.model.setup import ModelSetup
from megalite.planner.meter import Meter, Reading, bytes_of
from megalite.planner.stand_ins import META, MaskedAttention, MeteredKernels, MeteredMPU


@dataclass(frozen=True, eq=False)
class Cost:
    """Of a unit, for one microbatch. That of a unit which was not run has only its parameters."""

    unit: Unit
    specs: tuple[ParamSpec, ...]
    passes: Mapping[ActionType, Reading] = field(default_factory=lambda: dict.fromkeys(ActionType, Reading()))
    saved: int = 0  # from forward to backward, with its output and without its input
    deferred: int = 0  # from backward to the weights' pass

    @property
    def is_layer(self) -> bool:
        return self.unit.is_layer


@dataclass(frozen=True, eq=False)
class Profile:
    units: Sequence[Cost]  # the whole model's, in order
    message: int = 0  # bytes of a hidden state
    batch: int = 0  # of a microbatch
    shared: int = 0  # of what a stage derives from one, for all of its units

    @classmethod
    def of_parameters(cls, units: Sequence[Unit]) -> "Profile":
        return cls([Cost(unit, specs) for unit, specs in _specs(units).items()])


def probe_gpt(config: Config, mpu: MeteredMPU, kernels: MeteredKernels, vocab_size: int, *, defer: bool) -> Profile:
    model, meter, length = config.model, mpu.meter, config.data.seq_length
    layer_specs = model.layer_specs
    first_layer_of = {spec: layer_specs.index(spec) for spec in layer_specs}
    with meter:
        setup = ModelSetup(model, config.compute, mpu, vocab_size=vocab_size, seq_length=length)
        setup.kernels = kernels
        gpt = build_gpt(setup, first_layer_of.values())
        embedding, *distinct_blocks, norm = gpt.units
        blocks = dict(zip(first_layer_of, distinct_blocks, strict=True))
        head = NextTokenLoss(setup, gpt)
        specs = _specs(units := [*gpt.units, head])
        store = ParameterStore([units], mpu, kernels.dtype, ParallelConfig(), gemm=kernels.gemm)
        store.grad_reducer.zero_grad()

        batch, count = _batch(config), torch.ones((), dtype=torch.float64, device=META)
        context = Context(batch=batch, training=True, mean_count=count, sink=store.grad_reducer)
        costs, shared, hidden = {}, 0, None
        for unit in units:
            before = meter.live
            with nullcontext() if kernels.flash_attn else MaskedAttention(meter):
                passes, hidden, kept = _run(unit, store, context, meter, hidden, defer)
            if unit is embedding:
                message = bytes_of(hidden)
            cached = meter.live - before  # in the context, as an attention mask is
            costs[unit] = Cost(unit, specs[unit], passes, passes[F].change - cached, kept - meter.live)
            shared += cached
    in_order = [embedding, *(blocks[spec] for spec in layer_specs), norm, head]
    return Profile([costs[unit] for unit in in_order], message, bytes_of(list(batch.values())), shared)


def _run(
    unit: Unit, store: ParameterStore, context: Context, meter: Meter, like: torch.Tensor | None, defer: bool
) -> tuple[dict[ActionType, Reading], torch.Tensor | None, int]:
    """The three passes, a tensor like the output, and the bytes that are alive between the last two."""
    stage, passes = Stage([unit], store, ComputeConfig()), {}
    stage.begin(training=True)
    store.param_gatherer.begin([unit, unit])
    with meter.watching():
        x = None if like is None else torch.empty_like(like)
    with meter.reading() as passes[F]:
        out: Any = stage.forward(0, x, context)[0]
    like = None if out is None else torch.empty_like(out)
    with meter.watching():
        grad = None if out is None else torch.empty_like(out)
    del out
    with meter.reading() as passes[B]:
        stage.backward(0, [grad], delay_wgrad=defer, last_microbatch=False)
    del x, grad
    kept = meter.live
    with meter.reading() as passes[W]:
        if defer:
            stage.wgrad(0, last_microbatch=False)
    stage.begin(training=True)  # drops its probes
    return passes, like, kept


def _specs(units: Sequence[Unit]) -> dict[Unit, tuple[ParamSpec, ...]]:
    found = find_params(list(zip(unit_names(units), units, strict=True)))
    return {unit: tuple(dict.fromkeys(spec for _, _, spec in own)) for unit, own in zip(units, found, strict=True)}


def _batch(config: Config) -> dict[str, torch.Tensor]:
    shape, dtypes = (config.run.micro_batch_size, config.data.seq_length), {"loss_mask": torch.bool}
    dtypes |= dict.fromkeys(("tokens", "labels", "position_ids"), torch.int64)
    batch = {name: torch.empty(shape, dtype=dtype, device=META) for name, dtype in dtypes.items()}
    if config.data.reset_attention_mask or config.data.dataloader_inter_document_masking:
        batch["document_ids"] = torch.empty_like(batch["tokens"])
        batch["document_offsets"] = torch.empty(shape[0] + 1, dtype=torch.int32, device=META)
    return batch
