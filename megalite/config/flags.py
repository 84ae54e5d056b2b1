"""How a flag is declared and parsed. The dataclass field `foo_bar` is the flag `--foo-bar`.

argparse stops at the first mistake, and a queued job should fail once with all of them. So our flags are parsed here,
one at a time. argparse only writes --help and parses the flags that a user's script adds.
"""

import argparse
import dataclasses
import difflib
import math
import os
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, TypeVar

from megalite.config.flag_files import FLAG, expand_flag_files
from megalite.errors import UserError

if TYPE_CHECKING:
    from megalite.config.job import Config

T = TypeVar("T")
ExtraFlags = Callable[[argparse.ArgumentParser], object]

# What a resume does with a value that differs from the checkpoint's. "listed" warns that the mathematics change, "free"
# accepts it, and "checked" leaves it to code that knows more (data files, for example, are compared by content).
OnResume = Literal["listed", "checked", "free"]

REQUIRED: Any = dataclasses.MISSING
METAVARS: dict[type, str] = {int: "N", float: "X", str: "TEXT"}

# The fields of release 0.1, whose scripts and checkpoints kept a script's flags and ours in one namespace. Never edit.
RELEASE_0_1_FIELDS = frozenset(resources.files(__package__).joinpath("release_0_1_fields.txt").read_text().split())


class Section:
    """A dataclass of related flags. Its docstring is their heading in --help."""

    RESUME: ClassVar[OnResume] = "listed"  # for the flags that do not pass `resume`

    def problems(self) -> Iterator[str]:
        """Yield a message for each broken rule. Rules that span sections are in rules.py."""
        yield from ()


@dataclass(frozen=True)
class Requirement:
    """A condition without which a flag has no effect. Start-up then reports "--flag (needs DESCRIPTION)"."""

    description: str
    is_met: Callable[["Config"], object]


def flag(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    aliases: Sequence[str] = (),
    needs: Requirement | Sequence[Requirement] = (),
    resume: OnResume | None = None,
) -> Any:
    """Declare a flag. The field's annotation gives its arity: `bool` is a switch, and a tuple takes several values.

    A switch that is on by default also gets `--no-foo-bar`, which turns it off.
    """
    if isinstance(needs, Requirement):
        needs = [needs]
    metadata: dict[str, Any] = {"help": help, "choices": choices, "aliases": aliases, "needs": needs, "resume": resume}
    bounds = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    return dataclasses.field(default=default, metadata=metadata | bounds)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def option_strings(field: Field) -> list[str]:
    negation = [_negation(field)] if field.default is True else []
    return [flag_name(field.name), *field.metadata["aliases"], *negation]


def _negation(field: Field) -> str:
    return flag_name(f"no_{field.name}")


def on_resume(section: type, field: Field) -> OnResume:
    return field.metadata["resume"] or getattr(section, "RESUME", "listed")


def section_title(section: type) -> str:
    return (section.__doc__ or "").splitlines()[0].rstrip(".")


def format_default(field: Field) -> str:
    """Return the default as --help shows it, or "" if there is none to show."""
    if field.default is REQUIRED or field.default is False or field.default in (None, ()):
        return ""
    if field.default is True:
        return "on"
    return " ".join(map(str, field.default)) if isinstance(field.default, tuple) else str(field.default)


def build(section: type[T], values: Mapping[str, Any]) -> T:
    """Make a section from those of `values` that it has fields for."""
    names = {field.name for field in dataclasses.fields(section)}  # type: ignore[arg-type]
    return section(**{name: freeze(value) for name, value in values.items() if name in names})


def freeze(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def listed(problems: Sequence[str]) -> str:
    """Join problems into one message."""
    return problems[0] if len(problems) == 1 else "\n  - ".join([f"{len(problems)} problems:", *problems])


def refuse(problems: Sequence[str]) -> None:
    """Raise one error that lists every problem, if there is any."""
    if problems:
        raise UserError(listed(problems))


@dataclass(frozen=True)
class Argument:
    """One flag of a command line, with the words up to the next. Words before the first flag have the name ""."""

    name: str
    values: tuple[str, ...]
    words: tuple[str, ...]  # as written: ("--lr=0.1",) or ("--lr", "0.1")

    def __str__(self) -> str:
        return " ".join([self.name, *self.values])


def split_arguments(argv: Sequence[str]) -> list[Argument]:
    argv = [_strip_carriage_returns(word) for word in argv]
    starts = [index for index, word in enumerate(argv) if FLAG.match(word)]
    ends = [*starts, len(argv)]
    leading = tuple(argv[: ends[0]])
    arguments = [Argument("", leading, leading)] if leading else []
    for start, end in zip(starts, ends[1:], strict=True):
        name, *attached = argv[start].split("=", 1)
        arguments.append(Argument(name, (*attached, *argv[start + 1 : end]), tuple(argv[start:end])))
    return arguments


def _strip_carriage_returns(word: str) -> str:
    """A script with CRLF line ends leaves one on each line's last word, and in each variable that it sets."""
    if word == "\r":  # a backslash before it does not continue the line, so the flags that follow never arrive
        raise UserError("the command line has a carriage return for a word; save the script with LF line ends")
    if "\r" in word and os.path.exists(word):  # an earlier run of that script may have saved there
        return word
    return re.sub(r"\r(?!\n)", "", word)


@dataclass(frozen=True)
class Syntax:
    """The values that follow a flag. `count` and `kind` are argparse's `nargs` and `type`."""

    count: Literal[0, 1, "+", "*"] = 0
    kind: type = str
    choices: Sequence[str] | None = None

    @property
    def metavar(self) -> str:
        return "{" + ",".join(self.choices) + "}" if self.choices else METAVARS[self.kind]

    def parse(self, argument: Argument) -> Any:
        """Return the flag's value. A mistake raises `ValueError`, with a message for the user."""
        name = argument.name
        if isinstance(self.count, int) and len(argument.values) > self.count:
            takes = "one value" if self.count else "no value"
            raise ValueError(f"{argument.values[self.count]!r} belongs to no flag: {name} takes {takes}")
        if self.count == 0:
            return True
        if not argument.values and self.count != "*":
            raise ValueError(f"{name} needs a value")
        values = []
        for word in argument.values:
            _check_choice(name, word, self.choices)
            try:
                values.append(self.kind(word))
            except ValueError:
                raise ValueError(f"{name}: invalid {self.kind.__name__} value {word!r}") from None
        return values[0] if self.count == 1 else values


def syntax_of(field: Field) -> Syntax:
    kind: Any = field.type
    if isinstance(kind, types.UnionType):  # X | None
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is tuple:
        kind = typing.get_args(kind)[0]
        may_be_empty = kind is str and field.default == ()
        return Syntax("*" if may_be_empty else "+", kind, field.metadata["choices"])
    return Syntax() if kind is bool else Syntax(1, kind, field.metadata["choices"])


def check_value(field: Field, value: Any) -> None:
    """Raise `ValueError` if the value is outside the field's choices or bounds."""
    name = flag_name(field.name)
    limits = field.metadata
    if isinstance(value, list | tuple):
        for element in value:
            check_value(field, element)
    elif isinstance(value, str):
        _check_choice(name, value, limits["choices"])
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    elif isinstance(value, int | float):
        if limits["at_least"] is not None and value < limits["at_least"]:
            raise ValueError(f"{name} must be at least {limits['at_least']}, not {value}")
        if limits["above"] is not None and value <= limits["above"]:
            raise ValueError(f"{name} must be above {limits['above']}, not {value}")
        if limits["at_most"] is not None and value > limits["at_most"]:
            raise ValueError(f"{name} must be at most {limits['at_most']}, not {value}")
        if limits["below"] is not None and value >= limits["below"]:
            raise ValueError(f"{name} must be below {limits['below']}, not {value}")


@dataclass
class ParsedFlags:
    """All that could be parsed of a command line, and what is wrong with the rest. Keys are field names."""

    given: dict[str, Any] = dataclasses.field(default_factory=dict)
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)  # what is wrong with each bad value
    problems: list[str] = dataclasses.field(default_factory=list)  # unknown flags, stray words and the like
    script_values: dict[str, Any] = dataclasses.field(default_factory=dict)  # of a script's own flags, by dest
    script_words: list[str] = dataclasses.field(default_factory=list)  # those flags as they were given


class FlagParser(argparse.ArgumentParser):
    """Parses the flags of some sections, and those that `extra_flags` adds. Mistakes raise `UserError`.

    A script's flag overrides ours of the same name or dest, so that a new flag of ours never breaks a script.
    """

    def __init__(
        self, prog: str, description: str, sections: Sequence[type], extra_flags: ExtraFlags | None = None
    ) -> None:
        usage = "%(prog)s FLAGS (@FILE reads flags from a file)"
        super().__init__(
            prog=prog, description=description, usage=usage, allow_abbrev=False, conflict_handler="resolve"
        )
        for section in sections:
            group = self.add_argument_group(section_title(section))
            for field in dataclasses.fields(section):
                group.add_argument(*option_strings(field), **_help_options(field))
        our_actions = set(self._actions)
        if extra_flags:
            extra_flags(self)  # last, since it may parse the command line or change a default of ours
        script_actions = [action for action in self._actions if action not in our_actions]
        self.script_names = {name for action in script_actions for name in action.option_strings}
        self.script_dests = dict.fromkeys(action.dest for action in script_actions)
        self.fields: dict[str, Field] = {}  # ours, by each option string that the script has left to us
        self.overridden: dict[str, str] = {}  # the option string that the script overrides, by field name
        for section in sections:
            for field in dataclasses.fields(section):
                self._register_field(field)

    def _register_field(self, field: Field) -> None:
        taken = [name for name in option_strings(field) if name in self.script_names]
        names = [name for name in option_strings(field) if name not in self.script_names]
        if taken:
            self.overridden[field.name] = taken[0]
        elif field.name in self.script_dests:
            if field.name in RELEASE_0_1_FIELDS:  # as in that release, the script's flag is another name for ours
                del self.script_dests[field.name]
            else:
                self.overridden[field.name] = names[0]
        if names:
            self.fields |= dict.fromkeys(names, field)
        elif field.default is REQUIRED:
            raise UserError(f"the script's {taken[0]} overrides megalite's, which is required; rename the script's")

    @property
    def names(self) -> Collection[str]:
        """Every option string: ours, the script's and --help."""
        return self._option_string_actions

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Return the values of the flags that were given, by field name, or raise every problem at once."""
        parsed = self.scan(self.expand(argv))
        missing = self.missing({*parsed.given, *parsed.unusable})
        refuse([*parsed.problems, *parsed.unusable.values(), *describe_missing(missing)])
        return parsed.given

    def expand(self, argv: Sequence[str], others: Mapping[str, Syntax] = types.MappingProxyType({})) -> list[str]:
        """Read the flag files. Where a flag, ours or among `others`, awaits a value, a word with an @ is that value."""

        def is_value(name: str, earlier_values: int, word: str) -> bool:
            if name in self.script_names:
                nargs = self._option_string_actions[name].nargs
                most = {None: 1, "?": 1}.get(nargs, nargs)  # type: ignore[arg-type]
                return not isinstance(most, int) or earlier_values < most
            count = syntax_of(self.fields[name]).count if name in self.fields else others.get(name, Syntax()).count
            if isinstance(count, int):
                return earlier_values < count
            return not earlier_values or not os.path.exists(word[1:].removesuffix("\r"))

        return expand_flag_files(argv, is_value)

    def scan(self, argv: Sequence[str], also_known: Iterable[str] = ()) -> ParsedFlags:
        """Parse as much as possible and collect the problems. `also_known` are further suggestions for a typo."""
        parsed = ParsedFlags()
        known = [*self.names, *also_known]
        ours: dict[Field, Argument] = {}  # of a repeated flag, the last counts
        for argument in split_arguments(argv):
            if argument.name in self.fields:
                ours[self.fields[argument.name]] = argument
            elif argument.name.startswith("--") and argument.name not in self.names:
                parsed.problems.append(_describe_unknown(argument.name, known))
            else:
                parsed.script_words += argument.words
        self._scan_script_flags(known, parsed)
        for field, argument in ours.items():
            try:
                value = syntax_of(field).parse(argument)
                check_value(field, value)
                parsed.given[field.name] = False if argument.name == _negation(field) else value
            except ValueError as error:
                parsed.unusable[field.name] = str(error)
        return parsed

    def _scan_script_flags(self, known: list[str], parsed: ParsedFlags) -> None:
        try:
            namespace, stray = self.parse_known_args(parsed.script_words)
        except UserError as error:
            parsed.problems.append(str(error))
            return
        values = vars(namespace)
        parsed.script_values = {dest: values.pop(dest, None) for dest in self.script_dests}
        parsed.given |= values  # what the script sets of ours, as with `set_defaults`
        unknown = [argument.name for argument in split_arguments(stray) if argument.name]
        parsed.problems += [_describe_unknown(name, known) for name in unknown]
        if stray and not unknown:
            parsed.problems.append(f"{stray[0]!r} belongs to no flag")

    def missing(self, present: Collection[str]) -> list[str]:
        """Return the names of the required fields that are not in `present`."""
        required = dict.fromkeys(field.name for field in self.fields.values() if field.default is REQUIRED)
        return [name for name in required if name not in present]


def _help_options(field: Field) -> dict[str, Any]:
    """Return the arguments of `add_argument` that make the flag appear in --help."""
    text = field.metadata["help"]
    if field.default is REQUIRED:
        text += " (required)"
    elif format_default(field):
        text += f" (default: {format_default(field)})"
    options = {"dest": field.name, "default": argparse.SUPPRESS, "help": text.replace("%", "%%")}
    syntax = syntax_of(field)
    if syntax.count == 0:
        return options | {"action": "store_true"}
    return options | {"nargs": None if syntax.count == 1 else syntax.count, "metavar": syntax.metavar}


def describe_missing(field_names: Sequence[str]) -> list[str]:
    return [f"missing {', '.join(map(flag_name, field_names))}"] if field_names else []


def _check_choice(name: str, value: str, choices: Sequence[str] | None) -> None:
    if choices and value not in choices:
        suggestion = _closest(value, choices)
        advice = f"did you mean {suggestion}?" if suggestion else f"choose from {', '.join(choices)}"
        raise ValueError(f"{name} {value} is not supported; {advice}")


def _describe_unknown(name: str, known: Iterable[str]) -> str:
    known = sorted(known, key=len)
    completions = [option for option in known if option.startswith(name)]
    suggestion = completions[0] if completions and len(name) > 4 else _closest(name, known)
    if suggestion:
        return f"{name} is not supported; did you mean {suggestion}?"
    return f"{name} is not supported: there is no such flag"


def _closest(word: str, candidates: Iterable[str]) -> str | None:
    def normalize(text: str) -> str:
        return "--" + text.lower().replace("_", "-").lstrip("-")  # the shared dashes let a short word have one typo

    originals = {normalize(candidate): candidate for candidate in candidates}
    matches = difflib.get_close_matches(normalize(word), originals, n=1, cutoff=0.8)
    return originals[matches[0]] if matches else None
