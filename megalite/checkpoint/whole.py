"""Writes a checkpoint from whole tensors, one file's worth at a time."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megalite.checkpoint.claim import Claim
from megalite.checkpoint.folder import check_file_system
from megalite.checkpoint.manifest import RunMetadata
from megalite.checkpoint.shard import Part, write_shard
from megalite.checkpoint.tokenizer import write_tokenizer
from megalite.core.sharding import Box
from megalite.errors import UserError
from megalite.fs import sync


def plan_shards(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Cut the names into runs of at most `limit` bytes. A larger tensor is alone."""
    shards: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards


def save_whole_tensors(
    root: Path,
    run: RunMetadata,
    shards: Sequence[Sequence[str]],
    make: Callable[[str], Tensor],
    tokenizer_files: Mapping[str, bytes],
) -> None:
    """Weights only. `make` gives the tensor of a name."""
    check_file_system(root)
    claim, shapes = Claim.take(root), {}
    draft = claim.draft(run.progress.iteration)
    draft.mkdir()
    write_tokenizer(draft, tokenizer_files)

    def part(name: str) -> Part:
        values = make(name)
        shapes[name] = tuple(values.shape)
        return Part(name, Box((0,) * values.dim(), shapes[name]), [values])

    receipts = [
        write_shard(draft / f"shard_{number:05d}.safetensors", ["weight"], [*map(part, names)])
        for number, names in enumerate(shards)
    ]
    claim.publish(run, ["weight"], shapes, receipts)
    claim.release()


def write_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"cannot write {path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, which would lock teammates out
    sync(path)
