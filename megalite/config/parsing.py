"""From a command line to a checked job."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from megalite.config.flags import (
    FlagParser,
    Reading,
    build,
    checked,
    describe_missing,
    flag_name,
    listed,
    refuse,
    syntax_of,
)
from megalite.config.foreign import sort_flags, table
from megalite.config.job import TOPICS, Config
from megalite.config.rules import idle_flags, layout_problems
from megalite.errors import UserError

ExtraFlags = Callable[[argparse.ArgumentParser], object]
StoredFlags = Callable[[Mapping[str, Any]], Mapping[str, Any]]

# Of no effect, except where other flags make GELU exact.
TANH_GELU_FLAGS = ("--openai-gelu", "--use-te-activation-func")


def parse_job(
    argv: Sequence[str],
    world_size: int | None = None,
    *,
    extra_flags: ExtraFlags | None = None,
    stored_flags: StoredFlags | None = None,
    own_data: bool = False,
) -> Config:
    """Parse and check a command line. Every problem is reported in one `UserError`.

    `world_size` is by default the launcher's. With `own_data`, the data and tokenizer flags may be left out.
    `stored_flags` gets the values that were given, by field name, and returns values that override them.
    """
    description = "Train a GPT, alone or under torchrun."
    parser = FlagParser("megalite pretrain", description, list(TOPICS.values()), extra_flags)
    line = sort_flags(argv, parser.names)
    reading = parser.scan(line.own, also_known=[*table().rows, *table().spellings])
    reading.unusable |= {parser.fields[name].name: problem for name, problem in line.bad_values.items()}
    try:
        stored = _read_stored(stored_flags, reading, parser) if stored_flags else {}
    except UserError as error:  # nothing can be said of what is missing, or of the rules
        raise UserError(listed([*line.problems, *reading.problems, *reading.unusable.values(), str(error)])) from None
    values = reading.given | stored
    if "--tf32" not in parser.fields:
        values["tf32"] = None
    missing = parser.missing({*values, *reading.unusable})
    job = _Job(world_size or int(os.environ.get("WORLD_SIZE", 0)), own_data, line.without_effect)
    unknown = [parser.fields[flag_name(name)] for name in (*reading.unusable, *missing)]
    problems = [*line.problems, *reading.problems, *reading.unusable.values(), *describe_missing(missing)]
    refuse([*problems, *job.certain_problems(values, unknown)])

    config = job.config(values)
    needs = idle_flags(config, reading.given.keys() - stored.keys())
    idle = [f"{flag_name(name)} (needs {need})" for name, need in needs.items()]
    extra = tuple((name, reading.scripts_own.get(name, values.get(name))) for name in parser.extra_names)
    config = dataclasses.replace(config, given=tuple(reading.given))
    return dataclasses.replace(config, extra=extra, flags_without_effect=(*line.without_effect, *idle))


def _read_stored(stored_flags: StoredFlags, reading: Reading, parser: FlagParser) -> dict[str, Any]:
    stored = dict(stored_flags(reading.given))
    for name, value in stored.items():
        if field := parser.fields.get(flag_name(name)):
            try:
                checked(field, value)
            except ValueError as error:
                reading.unusable.setdefault(name, f"the checkpoint's {error}")
    return stored


@dataclasses.dataclass(frozen=True)
class _Job:
    """What the rules depend on, besides the values of the fields."""

    ranks_started: int  # 0 without a launcher
    own_data: bool
    without_effect: Collection[str]

    def config(self, values: Mapping[str, Any]) -> Config:
        topics = {name: build(topic, values) for name, topic in TOPICS.items()}
        pretends = topics["verify"].verify_layout or topics["run"].dry_run
        return Config(**topics, world_size=self.ranks_started or (pretends and topics["verify"].world_size) or 1)

    def certain_problems(self, values: Mapping[str, Any], unknown: Sequence[dataclasses.Field]) -> list[str]:
        """The broken rules. If some values are unknown, those that are broken alike with several stand-ins."""
        trials = [
            list(self._problems(self.config({**values, **{field.name: _stand_in(field, trial) for field in unknown}})))
            for trial in range(3 if unknown else 1)
        ]
        names = {flag_name(field.name) for field in unknown}
        common = [problem for problem in trials[0] if all(problem in others for others in trials)]
        return [problem for problem in common if problem.split()[0].rstrip(":") not in names]

    def _problems(self, config: Config) -> Iterator[str]:
        for name in TOPICS:
            if not (self.own_data and name in ("data", "tokenizer")):
                yield from getattr(config, name).problems()
        if config.verify.world_size not in (None, config.world_size):
            yield f"--world-size is {config.verify.world_size}, but {config.world_size} ranks were started"
        for name in TANH_GELU_FLAGS:
            if name in self.without_effect and config.model.activation == "gelu":
                yield (
                    f"{name} asks for the tanh GELU, but --no-bias-gelu-fusion and --disable-bias-linear "
                    "make GELU exact; drop it or them"
                )
        yield from layout_problems(config)


def _stand_in(field: dataclasses.Field, trial: int) -> Any:
    syntax = syntax_of(field)
    value = syntax.choices[trial % len(syntax.choices)] if syntax.choices else syntax.kind(trial + 1)
    return True if syntax.count == 0 else value if syntax.count == 1 else (value,)
