"""`megalite pretrain`, and the same for a script with a model, an objective, data or an optimizer of its own."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from megalite import launcher_env
from megalite.cluster.env import LOCAL_RANK_FLAGS, adopt_launcher
from megalite.cluster.signals import RequestMonitor
from megalite.config.flags import ExtraFlags
from megalite.config.parsing import parse_job
from megalite.errors import reported_errors
from megalite.training.recipe import Recipe, gpt, next_token_loss

if TYPE_CHECKING:
    from megalite.training.callbacks import Callback
    from megalite.training.recipe import DatasetFunction, ModelFunction, ObjectiveFunction, UpdateRuleFunction


def pretrain(
    *,
    model: ModelFunction = gpt,
    objective: ObjectiveFunction = next_token_loss,
    dataset: DatasetFunction | None = None,
    update_rule: UpdateRuleFunction | None = None,
    callbacks: Sequence[Callback] = (),
    extra_flags: ExtraFlags | None = None,
    argv: Sequence[str] | None = None,
) -> None:
    """Run the job that `argv`, by default the command line, describes. With --verify-layout, check it instead."""
    with reported_errors():
        flags = sys.argv[1:] if argv is None else argv
        follows_local_rank_flag = adopt_launcher(flags)
        config = parse_job(flags, extra_flags=extra_flags, own_data=dataset is not None, stored_flags=stored_flags)
        if follows_local_rank_flag:
            without_effect = tuple(name for name in config.flags_without_effect if name not in LOCAL_RANK_FLAGS)
            config = dataclasses.replace(config, flags_without_effect=without_effect)
        recipe = Recipe(model, objective, dataset, update_rule)
        if callbacks:
            from megalite.training.callbacks import check_callbacks

            check_callbacks(callbacks)

        # Imports are late, so that --help and a wrong flag do not wait for torch, and an early signal is caught.
        if config.run.dry_run:
            from megalite.planner.dry_run import dry_run

            dry_run(config, recipe)
        elif config.verify.verify_layout:
            from megalite.verify import verify

            verify(config, recipe)
        else:
            requests = RequestMonitor(config, first=launcher_env.rank() == 0)
            with requests.surviving_log_errors(), requests.catching_exit_signal():
                from megalite.cluster.launch import launch
                from megalite.training.loop import train

                with launch(config) as mpu:
                    train(config, mpu, recipe, requests, callbacks)


def stored_flags(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if not given.get("use_checkpoint_args"):
        return {}
    from megalite.checkpoint.resume import flags_from_checkpoint

    return flags_from_checkpoint(given)


def main(argv: Sequence[str]) -> None:
    pretrain(argv=argv)
