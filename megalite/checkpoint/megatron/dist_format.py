"""The `torch_dist` format: whole tensors, with layers stacked, in chunks that are ranges of .distcp files."""

import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

from megalite.checkpoint.megatron import flat, names, review, saved
from megalite.checkpoint.megatron.args import stored_args
from megalite.checkpoint.megatron.dist_buffers import BUCKET, DistBuffers
from megalite.checkpoint.megatron.lazy import Lazy, deferred, select, tiled, unflattened
from megalite.checkpoint.megatron.pickles import Unpickler, reading
from megalite.errors import UserError

_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")


class _Index:
    """What .metadata says."""

    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / ".metadata"
        with reading(path), path.open("rb") as file:
            metadata = Unpickler(file, path).load().fields
            self._entries = {key: entry.fields for key, entry in metadata["state_dict_metadata"].items()}
            self._places = {
                (index.fields["fqn"], index.fields.get("offset")): place.fields
                for index, place in metadata["storage_data"].items()
            }
        self.shapes = {key: entry["size"] for key, entry in self._entries.items() if "size" in entry}
        self.objects = [key for key in self._entries if key not in self.shapes]
        self.tensor = functools.lru_cache(maxsize=64)(self._tensor)

    def load(self, key: str, offset: tuple[int, ...] | None = None) -> Any:
        place = self._places[key, offset]
        if Path(name := place["relative_path"]).name != name:
            raise ValueError(f".metadata names {name}, which is outside the folder")
        return saved.load(self._folder / name, place["offset"], place["length"])

    def _tensor(self, *keys: str) -> Lazy:
        """From the chunks of one key, or of several that each hold a part."""
        chunks = [(key, chunk.fields) for key in keys for chunk in self._entries[key]["chunks"]]
        find = functools.lru_cache(maxsize=2)(self.load)
        tiles = [(x["offsets"], deferred(x["sizes"], functools.partial(find, key, x["offsets"]))) for key, x in chunks]
        return tiled(self.shapes[keys[0]], tiles)

    def chunk_starts(self, key: str) -> set[int]:
        """Of a flat tensor."""
        return {chunk.fields["offsets"][0] for chunk in self._entries[key]["chunks"]}

    def lazily(self, *keys: str) -> Lazy:
        return deferred(self.shapes[keys[0]], lambda: self.tensor(*keys))


class DistFormat:
    def __init__(self, path: Path) -> None:
        with reading(path / "metadata.json"):
            if (backend := json.loads((path / "metadata.json").read_bytes())["sharded_backend"]) != "torch_dist":
                raise UserError(f"{path} is in the {backend} format; have Megatron save it as torch_dist or torch")
        self._index = index = _Index(path)
        embedded = [key for key in index.objects if key.startswith("common_state/")]
        self.common = index.load(embedded[0])[0] if embedded else saved.load(path / "common.pt")
        self.args = stored_args(self.common, path)
        review.check_readable(self.args, path)

        self._keys: dict[str, tuple[str, tuple[int, ...]]] = {}  # a name's key, and its place in the stack
        for key, shape in index.shapes.items():
            if names.is_weight(key) and not _OPTIMIZER.match(key) and all(shape):
                with review.blaming_arguments(self.args):
                    translated = names.translate(key, path)
                self._keys |= {name: (key, place) for name, place in _unstack(translated, shape)}
        if not self.args.get("untie_embeddings_and_output_weights"):
            self._keys.pop(names.HEAD, None)
        self.weights = {name: self._arrange(name, index.lazily(key)) for name, (key, _) in self._keys.items()}

    def optimizer_header(self) -> Any:
        """The flat formats keep a header for each model-parallel rank, and they agree."""
        pattern = r"(?:chained_0\.)?optimizer\.distributed\.dp_group_idx_0\.(optimizer|grad_scaler)/.*"
        found = [match for key in self._index.objects if (match := re.fullmatch(pattern, key))]
        return {match[1]: self._index.load(match[0])[0] for match in found} or self.common["optimizer"]

    def optimizer_tensor(self, state: str, name: str) -> Lazy | None:
        if self._buffers:
            return self._buffers.tensor(state, name)
        key, shapes = self._keys[name][0], self._index.shapes
        spellings = (state, "fp32_param") if state == flat.MASTER else (state,)
        options = itertools.product(("", "chained_0.", "chained_1."), spellings)
        keys = [found for chain, word in options if (found := f"{chain}optimizer.state.{word}.{key}") in shapes]
        if not keys:
            if state == flat.MASTER and not self.args.get("use_distributed_optimizer"):
                return None
            raise ValueError(f"it has no {state} for {name} in a layout that megalite knows")
        stored = self._index.lazily(*keys)
        if len(stored.shape) > len(shapes[key]):
            stored = _from_fragments(stored, shapes[key])
        if stored.shape != shapes[key]:
            raise ValueError(f"its {state} of {key} is {stored.shape}, and the weight {shapes[key]}")
        return self._arrange(name, stored)

    def _arrange(self, name: str, stored: Lazy) -> Lazy:
        return names.ungate(name, select(stored, *self._keys[name][1]), bool(self.args.get("swiglu")))

    @functools.cached_property
    def _buffers(self) -> DistBuffers | None:
        buckets = {key: self._index.lazily(key) for key in filter(BUCKET.fullmatch, self._index.shapes)}
        return DistBuffers(buckets, self.weights, self.args, self._index.chunk_starts) if buckets else None


def _unstack(name: str, shape: tuple[int, ...]) -> list[tuple[str, tuple[int, ...]]]:
    """Where a name has no number, the leading dimensions are the layers and then the experts."""
    found: list[tuple[str, tuple[int, ...]]] = [(name, ())]
    if name.startswith(names.LAYERS) and names.layer_of(name) is None:
        found = [(names.in_layer(name, layer), (layer,)) for layer in range(shape[0])]
    if names.is_expert(name) and names.expert_of(name) is None:
        found = [(names.in_expert(x, expert), (*at, expert)) for x, at in found for expert in range(shape[len(at)])]
    return found


def _from_fragments(stored: Lazy, shape: tuple[int, ...]) -> Lazy:
    """`fully_sharded_model_space`: the leading dimensions number the shards, and the last is a shard's elements."""
    grid = stored.shape[:-1]
    shard = tuple(size // count for size, count in zip(shape, grid, strict=True))
    tiles = [
        (tuple(i * size for i, size in zip(index, shard, strict=True)), unflattened(select(stored, *index), 0, shard))
        for index in itertools.product(*map(range, grid))
    ]
    return tiled(shape, tiles)
