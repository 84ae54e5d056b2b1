"""Writes the flag reference: `python -m megalite.config.reference > docs/flags.md`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from megalite.config.flags import REQUIRED, format_default, option_strings, section_title, syntax_of
from megalite.config.job import SECTIONS
from megalite.config.megatron_flags import MegatronFlag, flag_table

INTRODUCTION = """\
# Flags

Every flag of Megatron-LM 0.16 and of its main branch in August 2026 is recognised, and so are many that it has removed.
Each is [honoured](#honoured), [of no effect](#of-no-effect) or [refused](#refused). A flag that changes the
mathematics, the order of the data or what is saved is honoured or refused. Megatron's default value is never refused,
except that of `--fim-rate`.

All problems of a command line come in one message. Prefixes are not expanded. Of a repeated flag the last counts.
`@FILE` reads [flags from a file](runs.md#flag-files).
A flag that a script adds with [`extra_flags`](api.md) overrides any of these of the same name.

TP, PP, CP, EP and DP are tensor, pipeline, context, expert and data parallelism.

This page is written by `python -m megalite.config.reference > docs/flags.md`, from the dataclasses in
`megalite/config/` and from `megalite/config/megatron_flags.toml`."""


def reference() -> str:
    return "\n\n".join([INTRODUCTION, *_honoured(), *_no_effect(), *_refused()]) + "\n"


def _honoured() -> Iterator[str]:
    yield "## Honoured"
    yield "A default that depends on other flags is given in brackets in the last column."
    for section in SECTIONS.values():
        yield f"### {section_title(section)}"
        yield _table(("Flag", "Default", "Meaning"), map(_field_row, dataclasses.fields(section)))
    yield "### Other spellings"
    spellings = flag_table().spellings | flag_table().value_spellings
    yield _table(("Flag", "Read as"), ((f"`{name}`", f"`{ours}`") for name, ours in spellings.items()))


def _field_row(field: dataclasses.Field) -> tuple[str, str, str]:
    syntax = syntax_of(field)
    values = {0: "", 1: f" {syntax.metavar}", "+": f" {syntax.metavar} ...", "*": f" [{syntax.metavar} ...]"}
    usage = ", ".join(f"`{name}{values[syntax.count]}`" for name in option_strings(field))
    default = "required" if field.default is REQUIRED else format_default(field)
    return usage, default, field.metadata["help"]


def _no_effect() -> Iterator[str]:
    yield "## Of no effect"
    yield "A job lists those that it was given, once, at start-up."
    for group in flag_table().groups:
        if group.instead is None:
            yield from (f"### {group.title}", _sentence(group.reason), _names(group.flags))
            if group.unless:
                yield f"It is refused beside these, except with a value in brackets: {_names(group.unless)}"


def _refused() -> Iterator[str]:
    yield "## Refused"
    yield "With a value in brackets, a flag is of no effect. So are a section's options, without its first flag."
    for group in flag_table().groups:
        if group.instead is not None:
            yield from (f"### {group.title}", _sentence(f"{group.reason}; {group.instead}"), _names(group.flags))
            if group.options:
                yield f"Options: {_names(group.options)}"
    yield "### Values of honoured flags"
    yield _advice(flag_table().values)
    yield "### Flags of forks"
    yield "These come from Megatron-DeepSpeed, BigScience, BigCode and others."
    yield _advice(flag_table().forks)


def _names(flags: Iterable[MegatronFlag]) -> str:
    names = []
    for flag in flags:
        harmless = ", ".join(flag.harmless_values)
        names.append(f"`{flag.name}` ({harmless})" if harmless else f"`{flag.name}`")
    return ", ".join(names)


def _advice(advice: Mapping[str, str]) -> str:
    names = defaultdict(list)
    for name, text in advice.items():
        names[text].append(f"`{name}`")
    return _table(("Flag", "What to do"), ((", ".join(flags), text) for text, flags in names.items()))


def _sentence(text: str) -> str:
    return (text if text.startswith("megalite") else text[0].upper() + text[1:]) + "."


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|").replace("<", r"\<") for cell in row) for row in rows)
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines)])


if __name__ == "__main__":
    print(reference(), end="")
