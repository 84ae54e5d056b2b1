"""Partitions a model's units into pipeline stages."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from megalite.config.job import Config
from megalite.config.model import flops_per_token
from megalite.core.sharding import find_params
from megalite.core.units import Unit
from megalite.errors import UserError


def make_stages(config: Config, units: Sequence[Unit]) -> list[list[Unit]]:
    """Return the units of each virtual stage. The last unit is the objective."""
    if config.parallel.context_parallel_size > 1:
        _check_context_parallel(units)
    [head] = find_params([("", units[-1])])
    head_flops = 6 * sum(spec.box.numel for _, _, spec in head)
    model = config.model
    layer_flops = flops_per_token(replace(model, mtp_num_layers=0), 0, config.data.seq_length) / model.num_layers
    head_in_layers = head_flops / layer_flops
    head_in_layers += model.mtp_num_layers * (head_in_layers + 1)

    is_layer = [unit.is_layer for unit in units]
    layer_counts = config.pipeline.layer_counts(config.pipeline_shape, sum(is_layer), head_in_layers)
    stages = split_units(is_layer, layer_counts)
    if len(stages) > 1 and config.pipeline.mtp_before_last_stage:
        stages[-2:] = [range(stages[-2].start, len(units) - 1), range(len(units) - 1, len(units))]
    if not all(stages) or sum(layer_counts) != sum(is_layer):
        raise UserError(f"{len(stages)} pipeline stages need more units with is_layer = True than this model has")
    return [[units[index] for index in stage] for stage in stages]


def _check_context_parallel(units: Sequence[Unit]) -> None:
    with_nested = [module for unit in units for module in unit.modules() if isinstance(module, Unit)]
    sublayers = [getattr(unit, name) for unit in with_nested for name in unit.sublayer_names]
    for module in (*units, *sublayers):
        if not getattr(module, "cuts_sequences", False):
            raise UserError(
                f"--context-parallel-size would give {type(module).__name__} only some of a sequence's tokens; "
                "drop the flag, or use megalite.split_sequence in it and set cuts_sequences = True"
            )


def split_units(is_layer: Sequence[bool], layer_counts: Sequence[int]) -> list[range]:
    """Return each stage's unit indices. Units before and after the layers join the first and the last stage."""
    layers = [index for index, layer in enumerate(is_layer) if layer]
    after_last_layer = max(layers, default=-1) + 1
    starts = [0]
    for taken in itertools.accumulate(layer_counts[:-1]):
        starts.append(layers[taken] if taken < len(layers) else after_last_layer)
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(is_layer)])]


def describe_stages(config: Config, stages: Sequence[Sequence[Unit]]) -> str:
    runs = []
    for layers, alike in itertools.groupby(sum(unit.is_layer for unit in stage) for stage in stages):
        times = len(list(alike))
        runs.append(f"{times} x {layers}" if times > 1 else str(layers))
    return f"pipeline: {config.pipeline_shape}; layers by stage: {', '.join(runs)}"
