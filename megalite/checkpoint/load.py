"""Each rank reads the boxes that overlap its own elements."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.faults import exists, retrying, together, transient_cause
from megalite.checkpoint.manifest import MANIFEST
from megalite.checkpoint.megatron.reader import MegatronCheckpoint
from megalite.checkpoint.native import NativeCheckpoint
from megalite.core.comm import Group
from megalite.core.optimizer.store import ParameterStore
from megalite.core.sharding import Box
from megalite.errors import UserError


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is what `find_checkpoint` gave."""
    if exists(path / MANIFEST):
        return retrying(lambda: NativeCheckpoint(path), path)
    return retrying(lambda: _RetryingMegatronCheckpoint(path), path)


class _RetryingMegatronCheckpoint(MegatronCheckpoint):
    def read(self, state: str, name: str, box: Box) -> Tensor:
        read = super().read
        return retrying(lambda: read(state, name, box), self.path)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """An I/O error is not an unreadable optimizer state, which would be passed over in a load of the weights."""
        try:
            with super()._decoding():
                yield
        except UserError as error:
            if cause := transient_cause(error):
                raise cause from None
            raise


def load_checkpoint(
    source: Checkpoint, store: ParameterStore, states: Sequence[str], world: Group, *, partial: bool = False
) -> None:
    """Fill the master weights and the given moments, or fail on all ranks.

    With `partial`, a tensor that only one side has is passed over.
    """
    ours, theirs = store.specs.keys(), source.shapes.keys()
    for name in sorted(ours & theirs if partial else ours | theirs):
        stored, wanted = source.shapes.get(name, "absent"), store.specs[name].shape if name in ours else "absent"
        if stored != wanted:
            raise UserError(f"{name} is {stored} in {source.path}, but {wanted} in this model")

    def fill() -> None:
        for pieces in zip(*map(store.pieces, states), strict=True):  # a box's states lie together
            for state, piece in zip(states, pieces, strict=True):
                if piece.spec.name in theirs:
                    piece.values.copy_(source.read(state, piece.spec.name, piece.box))

    together(world, fill)
    store.publish_weights()
