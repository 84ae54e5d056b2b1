"""Parsing a minimal training command with a few more flags."""

import shlex

import pytest

from megalite.config.parsing import parse_job
from megalite.errors import UserError

MINIMAL = """--num-layers 2 --hidden-size 4096 --num-attention-heads 32 --seq-length 9 --max-position-embeddings 9
    --micro-batch-size 1 --train-iters 5 --lr .1 --mock-data --tokenizer-type NullTokenizer --vocab-size 7"""


def parse(flags, world_size=1, *, base=MINIMAL, **options):
    return parse_job(shlex.split(f"{base} {flags}"), world_size, **options)


def problems(flags, world_size=1, **options):
    """Return the problems that the error lists."""
    with pytest.raises(UserError) as error:
        parse(flags, world_size, **options)
    lines = str(error.value).split("\n  - ")
    return lines[1:] or lines
