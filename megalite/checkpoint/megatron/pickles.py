"""Unpickling that runs no code: a name that is not on the allow-list becomes a placeholder, and is never imported."""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from megalite.errors import UserError

_ALLOWED: dict[str, Any] = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple}
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "uint8": "fp8"}

# These would be placeholders too. But no honest checkpoint names them, so its other contents are not to be trusted.
_HOSTILE_MODULES = ("os", "posix", "nt", "subprocess", "sys", "runpy", "importlib", "shutil", "socket")
_HOSTILE_BUILTINS = ("eval", "exec", "compile", "open", "__import__")

# What goes wrong when bytes or structures are not what the format promises.
MALFORMED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, TypeError, ValueError),
    *(pickle.UnpicklingError, struct.error, zipfile.BadZipFile),
)


class Placeholder:
    """Stands for any class or function. It keeps the arguments and the attributes that it is given."""

    arguments: tuple[Any, ...] = ()
    fields: Mapping[str, Any] = {}

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.fields = state

    def _ignore(self, *_: Any) -> None:
        pass

    __call__ = __setitem__ = append = extend = add = _ignore


def plain_value(value: Any) -> Any:
    """What a placeholder stands for, in words: a dtype as Megatron's flags spell it, and else its class."""
    if isinstance(value, Placeholder):
        return type(value).__name__
    if isinstance(value, type):  # a dtype is pickled by name, as a class is
        return _DTYPES.get(value.__name__, value.__name__)
    return value


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path, allowed: Mapping[str, Any] = {}) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self._allowed = path, _ALLOWED | dict(allowed)

    def find_class(self, module: str, name: str) -> Any:
        if module in _HOSTILE_MODULES or (module in ("builtins", "__builtin__") and name in _HOSTILE_BUILTINS):
            raise UserError(f"{self._path} tries to run {module}.{name}, as no checkpoint does; nothing was run")
        if (full_name := f"{module}.{name}") not in self._allowed:
            self._allowed[full_name] = type(name, (Placeholder,), {})
        return self._allowed[full_name]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame a file or folder for what goes wrong."""
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing") from error
    except MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise UserError(f"{path} is damaged: {cause[:200]}") from error
