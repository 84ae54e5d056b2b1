"""Flags that select some of the layers."""

import ast
import functools
from collections.abc import Callable

# Each takes a list such as [0]*2+[1]*10, or a period. This says which layers a period selects.
LAYER_PATTERNS: dict[str, Callable[[int, int], bool]] = {
    "window_attn_skip_freq": lambda layer, period: (layer + 1) % period != 0,
    "no_rope_freq": lambda layer, period: (layer + 1) % period == 0,
    "moe_layer_freq": lambda layer, period: layer % period == 0,
}
_LONGEST_PATTERN = 10_000


@functools.cache
def parse_layer_pattern(text: str, layers: int) -> int | list[bool]:
    """Return the period, or a value for each layer. A mistake raises `ValueError`."""
    try:
        value = _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, RecursionError):
        raise ValueError("expected a number, or a list of zeros and ones such as [0]*2+[1]*10") from None
    if isinstance(value, int):
        if value < 1:
            raise ValueError("the period must be at least 1")
        return value
    if len(value) != layers or not all(entry in (0, 1) for entry in value):
        raise ValueError(f"expected a zero or a one for each of the {layers} layers, not {len(value)} entries")
    return [bool(entry) for entry in value]


def _evaluate(node: ast.expr) -> int | list:
    match node:
        case ast.Constant(int(number)) if number <= _LONGEST_PATTERN:
            return number
        case ast.List(entries):
            return [_evaluate(entry) for entry in entries]
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            a = _evaluate(left)
            b = _evaluate(right)
            value = a + b if isinstance(operator, ast.Add) else a * b  # type: ignore[operator]
            if (value if isinstance(value, int) else len(value)) <= _LONGEST_PATTERN:
                return value
    raise TypeError
