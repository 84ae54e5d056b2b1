"""Command-line flags declared as dataclass fields: the field `foo_bar` is the flag `--foo-bar`."""

import argparse
import dataclasses
import math
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from megalite.config.command_line import Syntax, describe_bad_choice, describe_unknown, split_phrases
from megalite.errors import UserError

Topic = TypeVar("Topic")

REQUIRED: Any = dataclasses.MISSING

# What becomes of a value that differs from the checkpoint's on resume. It is "listed" as changing the mathematics,
# unless it is "free" to change or is "checked" by code that knows more, as the data's files are by their content.
OnResume = Literal["listed", "checked", "free"]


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
    replaceable: bool = False,
    resume: OnResume | None = None,
) -> Any:
    """Declare a field. Its annotation gives the arity: `bool` is a switch, a tuple takes several values.

    A script's own flag of the same name replaces one that is `replaceable`. Every training flag that release 0.1 lacked
    must be, or it would break such a script.

    `resume` is by default the `RESUME` of the field's class, or else "listed".
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    metadata = {"help": help, "choices": choices, "aliases": aliases, "bounds": bounds, "replaceable": replaceable}
    return dataclasses.field(default=default, metadata=metadata | {"resume": resume})


def on_resume(topic: type, field: dataclasses.Field) -> OnResume:
    return field.metadata["resume"] or getattr(topic, "RESUME", "listed")


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def listed(problems: Sequence[str]) -> str:
    return problems[0] if len(problems) == 1 else "\n  - ".join([f"{len(problems)} problems:", *problems])


def refuse(problems: Sequence[str]) -> None:
    """Raise one error that lists every problem, if there is any."""
    if problems:
        raise UserError(listed(problems))


@dataclasses.dataclass
class Reading:
    """What a command line says, by field name, and what is wrong with it."""

    given: dict[str, Any] = dataclasses.field(default_factory=dict)
    scripts_own: dict[str, Any] = dataclasses.field(default_factory=dict)  # under the name of a replaceable field
    unusable: dict[str, str] = dataclasses.field(default_factory=dict)  # what is wrong with the field's value
    problems: list[str] = dataclasses.field(default_factory=list)  # of words that are no field's


class FlagParser(argparse.ArgumentParser):
    """Parses the flags of some dataclasses. Prefixes are not expanded, and mistakes raise `UserError`.

    argparse writes the help, and reads only the arguments that `add_arguments` adds.
    """

    def __init__(
        self,
        prog: str,
        description: str,
        topics: Sequence[type],
        add_arguments: Callable[[argparse.ArgumentParser], object] | None = None,
    ) -> None:
        super().__init__(prog=prog, description=description, usage="%(prog)s FLAGS", allow_abbrev=False)
        self.fields: dict[str, dataclasses.Field] = {}  # by each of their flags
        replaceable = []
        for topic in topics:
            group = self.add_argument_group(topic_title(topic))
            for field in dataclasses.fields(topic):
                if field.metadata["replaceable"]:
                    replaceable.append((group, field))
                else:
                    self._declare(group, field)

        before = len(self._actions)
        if add_arguments:
            add_arguments(self)
        self.extra_names = [action.dest for action in self._actions[before:]]
        self._replaceable = {field.name for _, field in replaceable}
        for group, field in replaceable:
            if flag_name(field.name) not in self.names:  # or the script has taken it, and the field keeps its default
                self._declare(group, field)

    def _declare(self, group: argparse._ArgumentGroup, field: dataclasses.Field) -> None:
        names = [flag_name(field.name), *field.metadata["aliases"]]
        group.add_argument(*names, **_help_options(field))
        self.fields |= dict.fromkeys(names, field)

    @property
    def names(self) -> Collection[str]:
        return self._option_string_actions

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Return the values of the flags that were given, by field name."""
        reading = self.scan(argv)
        missing = self.missing({*reading.given, *reading.unusable})
        refuse([*reading.problems, *reading.unusable.values(), *describe_missing(missing)])
        return reading.given

    def scan(self, argv: Sequence[str], also_known: Iterable[str] = ()) -> Reading:
        """Read all that can be read. A typo may be taken for one of `also_known`."""
        reading, rest, known = Reading(), [], [*self.names, *also_known]
        last = {}
        for phrase in split_phrases(argv):
            if phrase.name in self.fields:
                last[self.fields[phrase.name]] = phrase
            elif phrase.name.startswith("--") and phrase.name not in self.names:
                reading.problems.append(describe_unknown(phrase.name, known))
            else:
                rest.append(phrase)
        try:
            namespace, stray = self.parse_known_args([word for phrase in rest for word in phrase.words])
            for name, value in vars(namespace).items():
                target = reading.scripts_own if name in self._replaceable else reading.given
                target[name] = value
            flags = [describe_unknown(phrase.name, known) for phrase in split_phrases(stray) if phrase.name]
            reading.problems += flags or [f"{word!r} belongs to no flag" for word in stray[:1]]
        except UserError as error:
            reading.problems.append(str(error))
        for field, phrase in last.items():
            try:
                reading.given[field.name] = checked(field, syntax_of(field).read(phrase))
            except ValueError as error:
                reading.unusable[field.name] = str(error)
        return reading

    def missing(self, present: Collection[str]) -> list[str]:
        required = dict.fromkeys(field.name for field in self.fields.values() if field.default is REQUIRED)
        return [name for name in required if name not in present]


def describe_missing(names: Sequence[str]) -> list[str]:
    return [f"missing {', '.join(map(flag_name, names))}"] if names else []


def build(topic: type[Topic], values: Mapping[str, Any]) -> Topic:
    """Make a dataclass from those of `values` that it has fields for."""
    names = {field.name for field in dataclasses.fields(topic)}  # type: ignore[arg-type]
    return topic(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items() if name in names})


def topic_title(topic: type) -> str:
    return (topic.__doc__ or "").splitlines()[0].rstrip(".")


def syntax_of(field: dataclasses.Field) -> Syntax:
    kind: Any = field.type
    if isinstance(kind, types.UnionType):  # X | None
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is tuple:
        kind = typing.get_args(kind)[0]
        return Syntax("*" if kind is str and field.default == () else "+", kind, field.metadata["choices"])
    return Syntax() if kind is bool else Syntax(1, kind, field.metadata["choices"])


def shown_default(field: dataclasses.Field) -> str | None:
    if field.default is REQUIRED or field.default is False or field.default in (None, ()):
        return None
    return " ".join(map(str, field.default)) if isinstance(field.default, tuple) else str(field.default)


def checked(field: dataclasses.Field, value: Any) -> Any:
    """Return the value if the field allows it, or else raise `ValueError`."""
    if isinstance(value, list | tuple):
        for element in value:
            checked(field, element)
        return value
    name, choices = flag_name(field.name), field.metadata["choices"]
    if isinstance(value, str) and choices and value not in choices:
        raise ValueError(describe_bad_choice(name, value, choices))
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    for relation, bound in field.metadata["bounds"].items():
        if bound is not None and isinstance(value, int | float):
            holds = {"at least": value >= bound, "above": value > bound, "at most": value <= bound}
            if not holds.get(relation, value < bound):
                raise ValueError(f"{name} must be {relation} {bound}, not {value}")
    return value


def _help_options(field: dataclasses.Field) -> dict[str, Any]:
    description, syntax = field.metadata["help"], syntax_of(field)
    if field.default is REQUIRED:
        description += " (required)"
    elif default := shown_default(field):
        description += f" (default: {default})"
    options = {"dest": field.name, "default": argparse.SUPPRESS, "help": description.replace("%", "%%")}
    if syntax.count == 0:
        return options | {"action": "store_true"}
    metavar = str(dataclasses.replace(syntax, count=1))
    return options | {"nargs": None if syntax.count == 1 else syntax.count, "metavar": metavar}
