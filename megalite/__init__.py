"""Megatron-style GPT pretraining in which every parallel layout is the same run.

The names in `__all__` are the public API, which docs/api.md describes. All other modules and names may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from megalite.cluster.launch import initialize
    from megalite.commands.pretrain import pretrain
    from megalite.core.context_parallel import split_sequence
    from megalite.core.mappings import all_gather, all_reduce, reduce_scatter
    from megalite.core.mpu import MPU
    from megalite.core.optimizer.update_rules import MatrixRule, UpdateRule
    from megalite.core.sharding import ParamSpec, ShardedModule
    from megalite.core.tensor_parallel.embedding import VocabParallelEmbedding
    from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
    from megalite.core.tensor_parallel.norm import Norm
    from megalite.core.tensor_parallel.standalone import (
        ParallelParameters,
        accuracy,
        cross_entropy,
        gather_stream,
        parallelize,
        split_input,
        split_labels,
    )
    from megalite.core.units import Context, Model, Objective, Unit
    from megalite.errors import UserError
    from megalite.model.attention import DotProductAttention
    from megalite.model.inputs import Dropout
    from megalite.model.rope import RotaryEmbedding
    from megalite.model.setup import Setup
    from megalite.training.callbacks import Callback, Event
    from megalite.training.recipe import gpt, next_token_loss

# Each is imported when it is first used, so that commands that need no torch do not wait for it.
_EXPORTS = {
    "cluster.launch": "initialize",
    "commands.pretrain": "pretrain",
    "core.context_parallel": "split_sequence",
    "core.mappings": "all_gather all_reduce reduce_scatter",
    "core.mpu": "MPU",
    "core.optimizer.update_rules": "MatrixRule UpdateRule",
    "core.sharding": "ParamSpec ShardedModule",
    "core.tensor_parallel.embedding": "VocabParallelEmbedding",
    "core.tensor_parallel.linear": "ColumnParallelLinear RowParallelLinear",
    "core.tensor_parallel.norm": "Norm",
    "core.tensor_parallel.standalone": (
        "ParallelParameters accuracy cross_entropy gather_stream parallelize split_input split_labels"
    ),
    "core.units": "Context Model Objective Unit",
    "errors": "UserError",
    "model.attention": "DotProductAttention",
    "model.inputs": "Dropout",
    "model.rope": "RotaryEmbedding",
    "model.setup": "Setup",
    "training.callbacks": "Callback Event",
    "training.recipe": "gpt next_token_loss",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'megalite' has no attribute {name!r}")
    return getattr(importlib.import_module(f"megalite.{_MODULE_OF[name]}"), name)
