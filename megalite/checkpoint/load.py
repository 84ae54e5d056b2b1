"""Each rank reads the boxes that overlap its own elements."""

from collections.abc import Sequence
from pathlib import Path

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.faults import exists
from megalite.checkpoint.manifest import MANIFEST
from megalite.checkpoint.megatron.reader import MegatronCheckpoint
from megalite.checkpoint.native import NativeCheckpoint
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.zero.store import ParameterStore
from megalite.errors import UserError
from megalite.fs import retrying


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is what `find_checkpoint` gave."""
    reader = NativeCheckpoint if exists(path / MANIFEST) else MegatronCheckpoint
    return retrying(lambda: reader(path), path)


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
        for pieces in zip(*map(store.local_shards, states), strict=True):  # a box's states lie together
            for state, piece in zip(states, pieces, strict=True):
                if piece.spec.name in theirs:
                    piece.values.copy_(source.read(state, piece.spec.name, piece.box))

    all_ranks_or_raise(world, fill)
    store.copy_main_to_model()
