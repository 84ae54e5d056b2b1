"""What a job trains: the functions that make its model, objective, data and update rules. This imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megalite.core.optimizer.param_groups import ScriptRuleOf
    from megalite.core.optimizer.update_rules import UpdateRule
    from megalite.core.sharding import ParamSpec
    from megalite.core.units import Model, Objective
    from megalite.data.sampler import Dataset
    from megalite.model.setup import Setup

    ModelFunction = Callable[[Setup], Model]
    ObjectiveFunction = Callable[[Setup, Model], Objective]
    DatasetFunction = Callable[[Setup, tuple[int, int, int]], Sequence[Dataset | None]]
    UpdateRuleFunction = Callable[[Setup, ParamSpec], UpdateRule | None]


def gpt(setup: Setup) -> Model:
    """Build the GPT that the flags describe, up to its final norm."""
    from megalite.checkpoint.modifications import mark_as_stock
    from megalite.model.gpt import build_gpt

    setup.seed = setup.assigned_flags().get("seed", setup.seed)  # of the dropout masks, as in release 0.1
    return mark_as_stock(build_gpt(setup))


def next_token_loss(setup: Setup, model: Model) -> Objective:
    """Build the output head and its cross-entropy, tied to the embedding of `gpt` unless the flags untie it."""
    from megalite.checkpoint.modifications import mark_as_stock
    from megalite.model.gpt import NextTokenLoss

    untied = setup.assigned_flags().get("untie_embeddings_and_output_weights")  # release 0.1 followed this assignment
    return mark_as_stock(NextTokenLoss(setup, model, untied=untied))


@dataclass(frozen=True)
class Recipe:
    model: ModelFunction = gpt
    objective: ObjectiveFunction = next_token_loss
    dataset: DatasetFunction | None = None  # None reads the data flags
    update_rule: UpdateRuleFunction | None = None  # None follows --optimizer

    def script_rules(self, setup: Setup) -> ScriptRuleOf | None:
        """The script is asked once for each parameter, however often the result is called."""
        return cache(partial(self.update_rule, setup)) if self.update_rule else None
