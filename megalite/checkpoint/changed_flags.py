"""The flags of a resumed job that differ from its checkpoint's and change the mathematics."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megalite.checkpoint.manifest import RunMetadata
from megalite.config.execution import ParallelConfig
from megalite.config.flags import REQUIRED, build, flag_name, on_resume
from megalite.config.job import TOPICS, Config, as_json
from megalite.config.rules import idle_flags


def changed_flags(config: Config, run: RunMetadata) -> Iterator[str]:
    """Every flag that is not declared as free or as checked elsewhere, and every flag of the script's own."""
    now = config.stored_flags()
    idle = idle_flags(config, now)
    for topic in TOPICS.values():
        for field in dataclasses.fields(topic):
            if on_resume(topic, field) != "listed" or field.name in idle:
                continue
            # An import records only its model, and a flag without a default has no value to assume.
            if field.name not in run.flags and (run.origin == "huggingface" or field.default is REQUIRED):
                continue
            before = as_json(run.flags.get(field.name, field.default))  # a release that lacked a flag had its default
            if (before or None) != (now[field.name] or None):
                yield _describe(field.name, before, now[field.name])

    if "load_balancing_loss" in config.model.router_losses and config.model.num_experts:  # it is a microbatch's
        before = run.flags.get("micro_batch_size", config.run.micro_batch_size)
        if before != config.run.micro_batch_size:
            yield _describe("micro_batch_size", before, config.run.micro_batch_size) + ", which aux_loss balances over"

    if run.origin == "megalite":
        script_flags = config.stored_script_flags()
        for name in run.script_flags | script_flags:
            before, value = run.script_flags.get(name), script_flags.get(name)
            in_both = name in run.script_flags and name in script_flags
            if before != value and (in_both or before or value):
                yield "the script's " + _describe(name, before, value)


def changed_joined_samples(config: Config, run: RunMetadata) -> str | None:
    """For an objective that spans the DP group, whose loss depends on micro-batch x DP."""
    if run.origin != "megalite":
        return None
    data_ranks = run.flags["world_size"] // build(ParallelConfig, run.flags).model_ranks
    before = run.flags["micro_batch_size"] * data_ranks
    now = config.run.micro_batch_size * config.data_parallel_size
    if before == now:
        return None
    return f"the objective joined {before} samples in the checkpoint, but {now} here (micro-batch x DP)"


def _describe(name: str, before: Any, now: Any) -> str:
    return f"{flag_name(name)} is {_show(before)} in the checkpoint, but {_show(now)} here"


def _show(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "not given"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
