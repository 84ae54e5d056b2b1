"""Applies `MatrixRule.transform` to whole matrices, although TP, EP and ZeRO have cut them into pieces.

Each matrix goes to one rank of its pipeline stage. A round is an all-to-all of the pieces that each rank owns, the
transforms, and the reverse all-to-all. Optimizer state never moves, so it stays sharded and offloaded like Adam's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.core.mpu import MPU
from megalite.core.optimizer.matrix_plan import Matrix, MatrixKind, Round, assign, holder_lookup, matrices_of
from megalite.core.optimizer.update_rules import MatrixRule
from megalite.core.zero.buckets import Bucket
from megalite.errors import UserError


class _Piece(NamedTuple):
    """What one rank owns of a matrix: a flat range of its TP shard."""

    bucket_start: int
    shard_start: int
    numel: int


class _PlannedRound(NamedTuple):
    sent: list[Tensor]  # views of the gradient buffers, by destination
    send_counts: list[int]
    received: list[slice]  # where each piece goes in the flat buffer of all batches, by source
    receive_counts: list[int]
    batches: list[tuple[MatrixKind, tuple[int, ...]]]  # each with its shape there: [matrices, *ranks by axis, *shard]


class MatrixExchange:
    """All ranks of a pipeline stage make the same calls. The values lie in the buckets' gradient shards."""

    def __init__(self, rule: MatrixRule, buckets: Sequence[Bucket], mpu: MPU) -> None:
        self._rule = rule
        self._buckets = buckets
        self._layout = mpu.layout
        self._group = mpu.intra_stage
        self._rank = mpu.rank
        self._dtype = rule.matrix_dtype(torch.promote_types(buckets[0].params.main.dtype, torch.float32))
        self._holders = holder_lookup(mpu.layout, self._group.ranks)
        owned = [bucket for bucket in buckets if bucket.tied_group.index == 0]
        self._location = {entry.spec: (bucket, entry) for bucket in owned for entry in bucket.entries}
        matrices = [matrix for spec in self._location for matrix in matrices_of(spec, mpu.layout, rule)]
        rounds_of = assign(matrices, rule, mpu.layout, self._group.ranks)
        self._rounds = [
            self._plan({rank: rounds[number] if number < len(rounds) else [] for rank, rounds in rounds_of.items()})
            for number in range(max(map(len, rounds_of.values())))
        ]

    def __call__(self) -> None:
        """Replace the values by their transforms."""
        for planned in self._rounds:
            self._run(planned)
        # So far, each rank has the results for what it owns. It needs them for all that it updates.
        handles = []
        for bucket in self._buckets:
            shard = bucket.grads.shard
            handles.append(bucket.shard_replicas.all_gather(bucket.shard_replicas.shard(shard), out=shard))
        for handle in handles:
            handle.wait()
        for bucket in sorted(self._buckets, key=lambda bucket: bucket.name):  # one order on all stages
            if bucket.tied_group.index > 0:  # the first stage's result is broadcast, so that the copies stay equal
                bucket.grads.shard.zero_()
            bucket.tied_group.all_reduce(bucket.grads.shard).wait()

    def _run(self, planned: _PlannedRound) -> None:
        """At most two copies of a round's matrices are alive at once, besides the rule's temporaries."""
        results = self._gather_and_transform(planned)
        returned = self._group.all_to_all(results, planned.receive_counts, planned.send_counts).wait()
        _unpack(returned, planned.sent)

    def _gather_and_transform(self, planned: _PlannedRound) -> Tensor:
        """Return the results, packed in the order in which the pieces came."""
        group = self._group
        received = group.all_to_all(self._packed(planned.sent), planned.send_counts, planned.receive_counts).wait()
        flat = torch.empty_like(received)
        pieces = [flat[place] for place in planned.received]
        _unpack(received, pieces)
        del received

        sizes = [math.prod(shape) for _, shape in planned.batches]
        for (kind, shape), shards in zip(planned.batches, flat.split(sizes) if sizes else (), strict=True):
            self._transform(shards.view(shape), kind)
        return self._packed(pieces)

    def _packed(self, pieces: Sequence[Tensor]) -> Tensor:
        sizes = [len(piece) for piece in pieces]
        packed = torch.empty(sum(sizes), dtype=self._dtype, device=self._group.device)
        if pieces:
            torch._foreach_copy_(packed.split(sizes), list(pieces))
        return packed

    def _transform(self, shards: Tensor, kind: MatrixKind) -> None:
        """Transform a batch in place. `shards` is [matrices, *ranks by axis, *shard shape]."""
        # Put the ranks of each axis just before the dimension that it shards, and merge the two.
        axes = len(kind.sharding)
        targets = [1 + dim + index for index, (_, dim) in enumerate(kind.sharding)]
        interleaved = shards.movedim(list(range(1, 1 + axes)), targets)
        padded_shape = list(kind.shard_shape)
        for axis, dim in kind.sharding:
            padded_shape[dim] *= self._layout.size([axis])
        padded = interleaved.reshape(len(shards), *padded_shape).contiguous()
        whole = padded[(slice(None), *map(slice, kind.shape))]

        parts: Sequence[Tensor] = [whole]
        if kind.row_split:
            parts = whole.unflatten(1, (-1, sum(kind.row_split))).split(kind.row_split, dim=2)
        for part in parts:
            matrices = part.flatten(1, -2).contiguous()
            result = self._rule.transform(matrices)
            if not isinstance(result, Tensor) or result.shape != matrices.shape:
                raise UserError(f"{type(self._rule).__name__}.transform must return a tensor of its input's shape")
            part.copy_(result.unflatten(1, part.shape[1:-1]))
        if padded.data_ptr() != shards.data_ptr():
            interleaved.copy_(padded.view(interleaved.shape))

    def _plan(self, round_of: dict[int, Round]) -> _PlannedRound:
        """Both ends list the pieces between two ranks in the order of the receiver's matrices."""
        sent = []
        send_counts = []
        for batches in round_of.values():
            views = list(self._owned_views([matrix for batch in batches for matrix in batch]))
            sent += views
            send_counts.append(sum(map(len, views)))

        places: dict[int, list[slice]] = {rank: [] for rank in round_of}
        shapes = []
        start = 0
        for batch in round_of[self._rank]:
            kind = batch[0].kind
            grid = [self._layout.size([axis]) for axis, _ in kind.sharding]
            shapes.append((kind, (len(batch), *grid, *kind.shard_shape)))
            for matrix in batch:
                for rank, place in self._places(matrix, start):
                    places[rank].append(place)
                start += math.prod(grid) * math.prod(kind.shard_shape)
        received = [place for of_rank in places.values() for place in of_rank]
        receive_counts = [sum(place.stop - place.start for place in of_rank) for of_rank in places.values()]
        return _PlannedRound(sent, send_counts, received, receive_counts, shapes)

    def _owned_views(self, matrices: Sequence[Matrix]) -> Iterator[Tensor]:
        for matrix in matrices:
            piece = self._piece(matrix, self._rank) if self._rank in self._holders(matrix) else None
            if piece:
                bucket, _ = self._location[matrix.spec]
                yield bucket.grads.shard.narrow(0, piece.bucket_start - bucket.shard_range.start, piece.numel)

    def _places(self, matrix: Matrix, start: int) -> Iterator[tuple[int, slice]]:
        """Yield each rank that owns a piece of a matrix, and its place if the matrix's shards begin at `start`."""
        kind = matrix.kind
        for rank in self._holders(matrix):
            piece = self._piece(matrix, rank)
            if piece:
                shard = 0
                for axis, _ in kind.sharding:
                    shard = shard * self._layout.size([axis]) + self._layout.index(rank, [axis])
                first = start + shard * math.prod(kind.shard_shape) + piece.shard_start
                yield rank, slice(first, first + piece.numel)

    def _piece(self, matrix: Matrix, holder: int) -> _Piece | None:
        bucket, entry = self._location[matrix.spec]
        numel = math.prod(matrix.kind.shard_shape)
        start = entry.offset
        if matrix.expert is not None:
            start += matrix.expert % entry.box.shape[0] * numel
        owned = bucket.owned_range_of(holder)
        first = max(start, owned.start)
        stop = min(start + numel, owned.stop)
        return _Piece(first, first - start, stop - first) if first < stop else None


def _unpack(packed: Tensor, pieces: Sequence[Tensor]) -> None:
    if pieces:
        torch._foreach_copy_(list(pieces), packed.split([len(piece) for piece in pieces]))
