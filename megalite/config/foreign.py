"""Flags that megalite recognises and has no field for. foreign.toml says what becomes of each."""

import dataclasses
import functools
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

from megalite.config.command_line import PLACEHOLDERS, Phrase, Syntax, split_phrases


@dataclass(frozen=True)
class Foreign:
    name: str
    syntax: Syntax
    passing: tuple[str, ...] = ()  # the values with which a refused flag is of no effect

    def passes(self, phrase: Phrase) -> bool:
        return bool(self.passing) and all(any(_same(word, own) for own in self.passing) for word in phrase.values)


@dataclass(frozen=True)
class Group:
    title: str
    reason: str
    instead: str | None  # None if the flags are of no effect, and not refused
    flags: tuple[Foreign, ...]
    options: tuple[Foreign, ...]  # these do nothing without the first of `flags`
    unless: tuple[Foreign, ...] = ()  # honoured flags beside which `flags` do have an effect, and are refused
    otherwise: str = ""  # what is said then
    stored: Literal["refuse", "warn", "ignore"] = "refuse"  # what becomes of a Megatron checkpoint with `flags`


@dataclass(frozen=True)
class Table:
    groups: tuple[Group, ...]
    spellings: dict[str, str]
    forks: dict[str, str]  # what to do in place of a fork's flag
    values: dict[str, str]  # the same for "FLAG VALUE", where the flag is honoured
    stored_flags: dict[str, str]  # the flag of each stored argument that is not named after it
    stored_harmless: frozenset[str]

    @functools.cached_property
    def rows(self) -> dict[str, tuple[Foreign, Group]]:
        return {flag.name: (flag, group) for group in self.groups for flag in (*group.flags, *group.options)}


@functools.cache
def table() -> Table:
    data = tomllib.loads(resources.files(__package__).joinpath("foreign.toml").read_text(encoding="utf-8"))
    groups = tuple(_group(entry) for entry in (*data["no_effect"], *data["refused"]))
    forks = {name: advice for names, advice in data["forks"].items() for name in names.split()}
    values = {
        f"{key.split()[0]} {value}": advice for key, advice in data["values"].items() for value in key.split()[1:]
    }
    harmless = frozenset(name for names in data["stored"]["harmless"].values() for name in names.split())
    return Table(groups, data["spellings"], forks, values, data["stored"]["flags"], harmless)


@dataclass
class Sorted:
    """A command line, sorted by the table."""

    own: list[str] = dataclasses.field(default_factory=list)  # the words for our parser
    without_effect: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    bad_values: dict[str, str] = dataclasses.field(default_factory=dict)  # by honoured flag


def sort_flags(argv: Sequence[str], own: Collection[str]) -> Sorted:
    """Take the table's flags out of a command line. The names in `own` win over the table."""
    result, known = Sorted(), table()
    phrases = list(_respelled(split_phrases(argv), own, result.problems))
    refused = defaultdict(list)  # by what is said of them
    last = {phrase.name: phrase for phrase in phrases}  # of a repeated flag, the last counts
    for name, phrase in last.items():
        if name in own:
            if advice := known.values.get(str(phrase)):
                result.bad_values[name] = f"{phrase} is not supported; {advice}"
        elif name in known.forks:
            refused[f"only forks of Megatron have that; {known.forks[name]}"].append(name)
        elif name in known.rows:
            flag, group = known.rows[name]
            try:
                flag.syntax.read(phrase)
            except ValueError as error:
                result.problems.append(str(error))
                continue
            if flag in group.options:
                result.without_effect.append(f"{name} (needs {group.flags[0].name})")
            elif conflicts := _conflicts(group, last):
                refused[group.otherwise].append(f"{name} with {' '.join(conflicts)}")
            elif group.instead is None or flag.passes(phrase):
                result.without_effect.append(str(phrase) if flag.passing else name)
            else:
                refused[f"{group.reason}; {group.instead}"].append(str(phrase) if flag.passing else name)
    for why, names in refused.items():
        result.problems.append(f"{', '.join(names)} {'are' if names[1:] else 'is'} not supported: {why}")
    foreign = (known.rows.keys() | known.forks.keys()) - set(own)
    result.own = [word for phrase in phrases if phrase.name not in foreign for word in phrase.words]
    return result


def _conflicts(group: Group, given: Mapping[str, Phrase]) -> list[str]:
    return [str(given[flag.name]) for flag in group.unless if flag.name in given and not flag.passes(given[flag.name])]


def _respelled(phrases: Sequence[Phrase], own: Collection[str], problems: list[str]) -> Iterator[Phrase]:
    """Write other spellings our way. Two spellings of one flag must agree."""
    last = {phrase.name: phrase for phrase in phrases}
    for phrase in phrases:
        if phrase.name in own or phrase.name not in table().spellings:
            yield phrase
            continue
        words = table().spellings[phrase.name].split()
        for ours in split_phrases([*words, *phrase.values]):
            other = last.get(ours.name, ours)
            if phrase is last[phrase.name] and not all(map(_same, ours.values, other.values)):
                problems.append(f"{phrase} means {ours}, which contradicts {other}; drop one")
            yield ours


def _same(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return first == second


def _group(entry: dict[str, Any]) -> Group:
    return Group(
        title=entry["title"],
        reason=entry["reason"],
        instead=entry.get("instead"),
        flags=_flags(entry["flags"]),
        options=_flags(entry.get("options", "")),
        unless=_flags(entry.get("unless", "")),
        otherwise=entry.get("otherwise", ""),
        stored=entry.get("stored", "refuse"),
    )


def _flags(text: str) -> tuple[Foreign, ...]:
    return tuple(_foreign(*match) for match in re.findall(r"(--\S+)(?: ([^-\s]\S*?)([+*]?)(?!\S))?", text))


def _foreign(name: str, value: str, repeat: Any) -> Foreign:
    if not value:
        return Foreign(name, Syntax())
    syntax, listed = Syntax(repeat or 1), tuple(value[1:-1].split(","))
    if value.startswith("["):
        return Foreign(name, syntax, passing=listed)
    if value.startswith("{"):
        return Foreign(name, dataclasses.replace(syntax, choices=listed))
    kinds = {placeholder: kind for kind, placeholder in PLACEHOLDERS.items()}
    return Foreign(name, dataclasses.replace(syntax, kind=kinds[value]))
