"""Parses the command line of a training job into a validated `Config`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from megalite import launcher_env
from megalite.config.flags import (
    REQUIRED,
    ExtraFlags,
    FlagParser,
    ParsedFlags,
    build,
    check_value,
    describe_missing,
    flag_name,
    listed,
    refuse,
    syntax_of,
)
from megalite.config.job import FIELDS, SECTIONS, Config
from megalite.config.megatron_flags import filter_megatron_flags, flag_table
from megalite.config.parallel import KEPT_MODULES
from megalite.config.rules import job_problems, unmet_requirements
from megalite.errors import UserError

StoredFlags = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def parse_job(
    argv: Sequence[str],
    world_size: int | None = None,
    *,
    extra_flags: ExtraFlags | None = None,
    stored_flags: StoredFlags | None = None,
    own_data: bool = False,
) -> Config:
    """Parse and validate a command line. Every problem is reported in one `UserError`.

    `world_size` is by default the launcher's. With `own_data`, the data and tokenizer flags may be left out.
    `stored_flags` maps the given values, by field name, to a checkpoint's values that override or complete them.
    """
    description = "Train a GPT, alone or under torchrun."
    parser = FlagParser("megalite pretrain", description, list(SECTIONS.values()), extra_flags)
    parsed, ignored = scan_job_flags(parser, expand_job_flags(parser, argv))
    stored = _read_stored_flags(stored_flags, parsed) if stored_flags else {}
    values = {**parsed.given, **stored}
    if "--tf32" in parser.script_names:
        values["tf32"] = None  # leave torch's setting to the script
    missing = parser.missing({*values, *parsed.unusable})
    world_size = world_size or launcher_env.world_size(default=0)

    # The rules need a value for every flag. Where one is bad or missing, try several, and report a rule only if none of
    # them makes a difference to it.
    candidates = _fill_in(values, unknown=[*parsed.unusable, *missing])
    configs = [_build_config(candidate, world_size, frozenset(ignored)) for candidate in candidates]
    first, *others = [list(job_problems(config, own_data=own_data)) for config in configs]
    broken_rules = [problem for problem in first if all(problem in other for other in others)]
    refuse([*parsed.problems, *parsed.unusable.values(), *describe_missing(missing), *broken_rules])

    (config,) = configs
    without_effect = list(ignored.values())
    for name, requirement in unmet_requirements(config, parsed.given.keys() - stored.keys()).items():
        without_effect.append(f"{flag_name(name)} (needs {requirement})")
    kept_modules = [name for name in config.compute.recomputed_modules if name in KEPT_MODULES]
    if kept_modules:
        without_effect.append(
            f"--recompute-modules {' '.join(kept_modules)} (mlp, moe or full recomputation saves memory)"
        )
    for name, option in parser.overridden.items():
        if name not in parsed.given:
            without_effect.append(f"megalite's {option} (the script's own flag overrides it)")
    return dataclasses.replace(
        config,
        given=tuple(parsed.given),
        script_flags=tuple(parsed.script_values.items()),
        script_arguments=tuple(parsed.script_words),
        flags_without_effect=tuple(without_effect),
    )


def config_from_values(values: Mapping[str, Any]) -> Config:
    """Validate a job that a command has put together from field values, for the launcher's ranks."""
    config = _build_config(values, launcher_env.world_size(default=0), frozenset())
    refuse(list(job_problems(config, own_data=False)))
    return config


def expand_job_flags(parser: FlagParser, argv: Sequence[str]) -> list[str]:
    """Like `parser.expand`, for a command line that may have Megatron's other flags too."""
    return parser.expand(argv, {name: flag.syntax for name, (flag, _) in flag_table().rows.items()})


def scan_job_flags(parser: FlagParser, argv: Sequence[str]) -> tuple[ParsedFlags, dict[str, str]]:
    """Like `parser.scan`, but accept Megatron's other flags too. Also return `FilteredFlags.ignored`."""
    filtered = filter_megatron_flags(argv, parser.fields, parser.script_names)
    parsed = parser.scan(filtered.own, also_known=[*flag_table().rows, *flag_table().spellings])
    parsed.problems = filtered.problems + parsed.problems
    for name, problem in filtered.bad_values.items():
        parsed.unusable[parser.fields[name].name] = problem
    return parsed, filtered.ignored


def _read_stored_flags(stored_flags: StoredFlags, parsed: ParsedFlags) -> Mapping[str, Any]:
    """Return the checkpoint's values, and record the bad ones in `parsed`."""
    try:
        stored = stored_flags(parsed.given)
    except UserError as error:  # without the checkpoint, nothing can be said of missing flags or of the rules
        raise UserError(listed([*parsed.problems, *parsed.unusable.values(), str(error)])) from None
    for name, value in stored.items():
        try:
            if name in FIELDS:
                check_value(FIELDS[name], value)
        except ValueError as error:
            parsed.unusable.setdefault(name, f"the checkpoint's {error}")
    return stored


def _fill_in(values: dict[str, Any], unknown: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield `values` once if all are known, or else with three different guesses for the unknown ones."""
    for attempt in range(3 if unknown else 1):
        yield values | {name: _guess(FIELDS[name], attempt) for name in unknown}


def _guess(field: dataclasses.Field, attempt: int) -> Any:
    syntax = syntax_of(field)
    if attempt == 0 and field.default is not REQUIRED:  # the other guesses may all break the same rule
        return field.default
    if syntax.count == 0:
        return True
    value = syntax.choices[attempt % len(syntax.choices)] if syntax.choices else syntax.kind(attempt + 1)
    return value if syntax.count == 1 else (value,)


def _build_config(values: Mapping[str, Any], launched_ranks: int, megatron_flags: frozenset[str]) -> Config:
    sections = {name: build(section, values) for name, section in SECTIONS.items()}
    world_size = launched_ranks
    if not launched_ranks and (sections["verify"].verify_layout or sections["run"].dry_run):
        world_size = sections["verify"].world_size
    return Config(**sections, world_size=world_size or 1, megatron_flags=megatron_flags)
