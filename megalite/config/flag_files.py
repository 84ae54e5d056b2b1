"""Flag files: the word `@FILE` on a command line stands for the words in that file."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from megalite.errors import UserError

# Whether the word `@...` is a value of the flag before it, given that flag's name, its values so far and the word.
IsValue = Callable[[str, int, str], bool]

FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
_SHELL_SYNTAX = re.compile(
    r"""(?P<dropped> (?<!\S)\#.* | \\[ \t]*(?:\n|\Z|(?<=\s)\#.*) )  # a comment, or a backslash that continues the line
      | (?P<literal> '[^']*' | \\. )
      | (?P<expanded> "(?:\\.|[^"\\])*" | \$[\w{(]+ )""",
    re.VERBOSE,
)


def expand_flag_files(argv: Sequence[str], is_value: IsValue, parents: Sequence[Path] = ()) -> list[str]:
    """Replace each `@FILE` by its words, in place, so that later flags win. A file may name further files."""
    words = []
    name = ""
    values = 0
    for word in argv:
        if FLAG.match(word):
            name = word.split("=")[0]
            values = int("=" in word)
        elif word.startswith("@") and not is_value(name, values, word):
            path = Path(os.path.expanduser(word[1:].removesuffix("\r")))
            if path.resolve() in parents:
                raise UserError(f"the flag file {path} includes itself")
            words += expand_flag_files(read_flag_file(path), is_value, [*parents, path.resolve()])
            name = ""
            continue
        else:
            values += 1
        words.append(word)
    return words


def read_flag_file(path: Path) -> list[str]:
    """Split a file into words as a shell would. Variables are refused, since they would be taken literally."""

    def without_comment(match: re.Match[str]) -> str:
        variable = re.search(r"(?<!\\)\$[\w{(]+", match["expanded"] or "")
        if variable:
            raise ValueError(f"{variable[0]} is not expanded; give that flag on the command line")
        return "" if match["dropped"] else match[0]

    try:
        words = shlex.split(_SHELL_SYNTAX.sub(without_comment, path.read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise UserError(f"the flag file {path}: {getattr(error, 'strerror', error)}") from None
    if words and not (FLAG.match(words[0]) or words[0].startswith("@")):
        raise UserError(f"the flag file {path} must begin with a flag, not with {words[0][:40]!r}")
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words]
