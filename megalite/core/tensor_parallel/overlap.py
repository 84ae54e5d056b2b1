"""Sequence parallelism's collectives in pieces, so that each piece travels while the next is multiplied.

A piece has some of every rank's tokens, so it is an ordinary collective, and its product is a strided batch.
"""

import math

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.kernels.gemm import operand

MOST_PIECES = 4


def gather_and_multiply(shard: Tensor, matrix: Tensor, group: Group) -> tuple[Tensor, list[Tensor]]:
    """gather(shard) @ matrix, and the gathered pieces, each [ranks, rows, features]."""
    rows, matrices = shard.flatten(0, -2), operand(matrix).expand(group.size, -1, -1)
    count = math.gcd(len(rows), MOST_PIECES)
    product = matrices.new_empty(group.size, count, len(rows) // count, matrix.shape[1])
    pieces = rows[None].chunk(count, dim=1)
    pending = [group.all_gather(pieces[0])]
    for index, result in enumerate(product.unbind(1)):
        # One ahead, not all at once: in a single hardware queue, the first matmul would wait behind them all.
        if index + 1 < count:
            pending.append(group.all_gather(pieces[index + 1]))
        torch.bmm(operand(pending[index].wait()), matrices, out=result)
    return product.view(-1, *shard.shape[1:-1], matrix.shape[1]).to(shard.dtype), [piece.wait() for piece in pending]


def multiply_and_scatter(x: Tensor, matrix: Tensor, group: Group) -> Tensor:
    """reduce_scatter(x @ matrix)"""
    rows, matrices = operand(x).flatten(0, -2), operand(matrix).expand(group.size, -1, -1)
    count = math.gcd(len(rows) // group.size, MOST_PIECES)
    result = x.new_empty(count, 1, len(rows) // (group.size * count), matrix.shape[1])
    pieces = zip(rows.unflatten(0, (group.size, count, -1)).unbind(1), result, strict=True)
    for pending in [
        group.reduce_scatter(torch.bmm(piece, matrices).to(x.dtype), out=out.data) for piece, out in pieces
    ]:
        pending.wait()
    return result.view(-1, *x.shape[1:-1], matrix.shape[1])
