"""A model's units, shared out over a pipeline's stages."""

import itertools
from collections.abc import Sequence

from megalite.config.job import Config
from megalite.config.model import flops_per_token
from megalite.core.pipeline.schedules import split_units
from megalite.core.sharding import declarations
from megalite.core.units import Unit
from megalite.errors import UserError


def make_stages(config: Config, units: Sequence[Unit]) -> list[list[Unit]]:
    """The last unit is the objective."""
    if config.parallel.context_parallel_size > 1:
        for unit in (unit for unit in units if not unit.cuts_sequences):
            raise UserError(
                f"--context-parallel-size would give {type(unit).__name__} only some of a sequence's tokens; "
                "drop the flag, or use megalite.split_sequence in it and set cuts_sequences = True"
            )
    is_layer, pipeline = [unit.is_layer for unit in units], config.pipeline_shape
    [head] = declarations([("", units[-1])])
    layer_flops = flops_per_token(config.model, 0, config.data.seq_length) / config.model.num_layers
    head_in_layers = 6 * sum(spec.box.numel for _, _, spec in head) / layer_flops
    counts = config.pipeline.layer_counts(pipeline, sum(is_layer), head_in_layers)
    shares = split_units(is_layer, counts)
    if not all(shares) or sum(counts) != sum(is_layer):
        raise UserError(f"{len(shares)} pipeline stages need more units with is_layer = True than this model has")
    return [[units[index] for index in share] for share in shares]


def describe_stages(config: Config, stages: Sequence[Sequence[Unit]]) -> str:
    runs = itertools.groupby(sum(unit.is_layer for unit in stage) for stage in stages)
    counts = [(layers, len(list(run))) for layers, run in runs]
    words = (f"{times} x {layers}" if times > 1 else str(layers) for layers, times in counts)
    return f"pipeline: {config.pipeline_shape}; layers by stage: {', '.join(words)}"
