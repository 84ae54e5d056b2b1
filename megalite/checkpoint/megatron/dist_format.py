"""Megatron's `torch_dist` format: a sharded state dict, saved by PyTorch's distributed checkpointing (DCP).

Its tensors are global, with the layers and the experts stacked. Each is stored in chunks, and each chunk is a byte
range of a .distcp file that holds the output of one `torch.save`.
"""

import functools
import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megalite.checkpoint.megatron import lazy, names, optimizer
from megalite.checkpoint.megatron.args import stored_args
from megalite.checkpoint.megatron.lazy import LazyTensor, SafeUnpickler, Shape, lazy_load, reporting_damage
from megalite.checkpoint.megatron.names import SavedModel
from megalite.checkpoint.megatron.optimizer import MAIN_PARAM, BufferLayout, States
from megalite.errors import UserError

_OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)?optimizer\.")
_STATE_DICT_KEY = re.compile(r"(chained_0\.)?optimizer\.distributed\.dp_group_idx_0\.(optimizer|grad_scaler)/.*")
_BUCKET_KEY = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)"
)


class _DCPReader:
    """The tensors and objects that .metadata lists, by key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / ".metadata"
        with reporting_damage(path), path.open("rb") as file:
            metadata = SafeUnpickler(file, path).load().fields
            self._entries = {key: entry.fields for key, entry in metadata["state_dict_metadata"].items()}
            self._storage = {
                (index.fields["fqn"], index.fields.get("offset")): info.fields
                for index, info in metadata["storage_data"].items()
            }
        self.shapes = {key: entry["size"] for key, entry in self._entries.items() if "size" in entry}
        self.objects = [key for key in self._entries if key not in self.shapes]
        self._assembled = functools.lru_cache(maxsize=64)(self._assemble)

    def tensor(self, *keys: str) -> LazyTensor:
        """Return the tensor of one key, or of several keys that each hold some of its chunks."""
        return lazy.deferred(self.shapes[keys[0]], lambda: self._assembled(*keys))

    def load_object(self, key: str) -> Any:
        return self._load(key, None)[0]  # Megatron wraps a ShardedObject's data in a list

    def chunk_starts(self, flat_key: str) -> set[int]:
        return {chunk.fields["offsets"][0] for chunk in self._entries[flat_key]["chunks"]}

    def _assemble(self, *keys: str) -> LazyTensor:
        load = functools.lru_cache(maxsize=2)(self._load)
        shards = []
        for key in keys:
            for chunk in self._entries[key]["chunks"]:
                offsets = chunk.fields["offsets"]
                shards.append((offsets, lazy.deferred(chunk.fields["sizes"], functools.partial(load, key, offsets))))
        return lazy.from_shards(self.shapes[keys[0]], shards)

    def _load(self, key: str, offsets: Shape | None) -> Any:
        info = self._storage[key, offsets]
        file = info["relative_path"]
        if Path(file).name != file:
            raise ValueError(f".metadata names {file}, which is outside the folder")
        return lazy_load(self._folder / file, info["offset"], info["length"])


class DistFormat:
    def __init__(self, path: Path) -> None:
        with reporting_damage(path / "metadata.json"):
            backend = json.loads((path / "metadata.json").read_bytes())["sharded_backend"]
        if backend != "torch_dist":
            raise UserError(f"{path} is in the {backend} format; have Megatron save it as torch_dist or torch")
        self._dcp = _DCPReader(path)
        common_keys = [key for key in self._dcp.objects if key.startswith("common_state/")]  # since 0.19
        self.common = self._dcp.load_object(common_keys[0]) if common_keys else lazy_load(path / "common.pt")
        self.model = SavedModel(stored_args(self.common, path), path)

        self._locations: dict[str, tuple[str, Shape]] = {}  # each name's key, and its index in that stacked tensor
        for key, shape in self._dcp.shapes.items():
            if names.is_weight(key) and not _OPTIMIZER_KEY.match(key) and 0 not in shape:
                for name, index in _unstack(self.model.name_of(key), shape).items():
                    self._locations[name] = (key, index)
        if self.model.tied:
            self._locations.pop(names.OUTPUT_WEIGHT, None)
        self.weights = {name: self._select(name, self._dcp.tensor(key)) for name, (key, _) in self._locations.items()}

    def optimizer_state_dict(self) -> Any:
        """`dp_reshardable` stores the param groups and the grad scaler for each model-parallel rank, and they agree."""
        state_dict = {}
        for key in self._dcp.objects:
            match = _STATE_DICT_KEY.fullmatch(key)
            if match:
                state_dict[match[2]] = self._dcp.load_object(key)
        return state_dict or self.common["optimizer"]

    def optimizer_state(self, key: str, name: str) -> LazyTensor | None:
        """Return None for a main param of the plain optimizer in fp32, which has none."""
        if self._dp_reshardable:
            return self._dp_reshardable.optimizer_state(key, name)

        # The plain optimizer, `fully_reshardable` and `fully_sharded_model_space` name a state after its weight.
        weight_key, _ = self._locations[name]
        shape = self._dcp.shapes[weight_key]
        spellings = (key, "fp32_param") if key == MAIN_PARAM else (key,)
        prefixes = ("", "chained_0.", "chained_1.")
        keys = [f"{prefix}optimizer.state.{spelling}.{weight_key}" for prefix in prefixes for spelling in spellings]
        keys = [candidate for candidate in keys if candidate in self._dcp.shapes]
        if not keys:
            if key == MAIN_PARAM and not self.model.args.get("use_distributed_optimizer"):
                return None
            raise ValueError(f"it has no {key} for {name} in a layout that megalite knows")
        stored = self._dcp.tensor(*keys)
        if len(stored.shape) > len(shape):
            stored = _from_flattened_shards(stored, shape)
        if stored.shape != shape:
            raise ValueError(f"its {key} of {weight_key} is {stored.shape}, and the weight {shape}")
        return self._select(name, stored)

    def _select(self, name: str, stacked: LazyTensor) -> LazyTensor:
        _, index = self._locations[name]
        return names.split_gate(name, stacked.select(index), self.model.gated)

    @functools.cached_property
    def _dp_reshardable(self) -> "_DPReshardable | None":
        if any(map(_BUCKET_KEY.fullmatch, self._dcp.shapes)):
            return _DPReshardable(self._dcp, self.model, self.weights)
        return None


def _unstack(name: str, shape: Shape) -> dict[str, Shape]:
    """Return the index of each tensor in a stack. The numbers that a name lacks are its leading dimensions."""
    layers: dict[str, Shape] = {name: ()}
    if name.startswith(names.LAYERS) and names.layer_of(name) is None:
        layers = {names.with_layer(name, layer): (layer,) for layer in range(shape[0])}
    if not names.is_expert(name) or names.expert_of(name) is not None:
        return layers
    return {
        names.with_expert(layer_name, expert): (*index, expert)
        for layer_name, index in layers.items()
        for expert in range(shape[len(index)])
    }


def _from_flattened_shards(stored: LazyTensor, shape: Shape) -> LazyTensor:
    """`fully_sharded_model_space` stores [X, Y], in shards of [x, y], as [X / x, Y / y, x * y]."""
    grid = stored.shape[:-1]
    shard_shape = tuple(size // count for size, count in zip(shape, grid, strict=True))
    shards = []
    for index in itertools.product(*map(range, grid)):
        offsets = tuple(position * size for position, size in zip(index, shard_shape, strict=True))
        shards.append((offsets, stored.select(index).view(shard_shape)))
    return lazy.from_shards(shape, shards)


_ModelChunk = tuple[int, int]  # the virtual PP rank and the PP rank, so that sorting gives the order of the layers


class _DPReshardable:
    """The distributed optimizer's default state: the buckets of each model-parallel rank, as flat tensors."""

    def __init__(self, dcp: _DCPReader, model: SavedModel, weights: Mapping[str, LazyTensor]) -> None:
        self._dcp = dcp
        self._model = model
        self._weights = weights
        self._states_of = functools.cache(self._unpack)
        self._buffers = self._find_buffers()
        self._names_in = self._assign_to_model_chunks()
        self._chunk_of = {name: chunk for chunk, members in self._names_in.items() for name in members}

    def optimizer_state(self, key: str, name: str) -> LazyTensor:
        def find_shard(tp_rank: int) -> LazyTensor:
            return self._states_of(self._chunk_of[name], self._model.ep_rank_of(name), tp_rank)[name][key]

        return self._model.merge_tp_shards(name, self._weight_shard(name, 0).shape, find_shard)

    def _find_buffers(self) -> dict[tuple[int, int | None, int], list[list[dict[str, str]]]]:
        """Return the DCP keys as [PP rank, EP rank or None if dense, TP rank][buffer][bucket][state]."""
        found: dict[tuple[int, int, int], dict[int, dict[str, str]]] = defaultdict(dict)
        for match in filter(None, map(_BUCKET_KEY.fullmatch, self._dcp.shapes)):
            chain_idx, rank, gbuf_idx, bucket_idx = (int(number or 0) for number in match.groups()[:4])
            bucket = found[chain_idx, gbuf_idx, rank].setdefault(bucket_idx, {})
            bucket[match[5]] = match[0]

        model = self._model
        last_chain_idx = max(found)[0]
        buffers: dict[tuple[int, int | None, int], list[list[dict[str, str]]]] = {}
        for (chain_idx, _, rank), buckets in sorted(found.items()):
            ep_rank = None
            pp_rank, tp_rank = divmod(rank, model.tp_size)
            if model.ep_size > 1 and chain_idx == last_chain_idx:  # the experts' optimizer ends a ChainedOptimizer
                pp_rank, ep_rank = divmod(rank // model.etp_size, model.ep_size)
                tp_rank = rank % model.etp_size
            buffer = [buckets[bucket_idx] for bucket_idx in range(len(buckets))]
            buffers.setdefault((pp_rank, ep_rank, tp_rank), []).append(buffer)
        return buffers

    def _assign_to_model_chunks(self) -> dict[_ModelChunk, list[str]]:
        """Return the names in each model chunk. The size of its dense buffer tells how many layers it has."""
        capacity = {}
        for (pp_rank, ep_rank, tp_rank), buffers in self._buffers.items():
            if ep_rank is None and tp_rank == 0:
                for vp_rank, buffer in enumerate(buffers):
                    lengths = [self._dcp.shapes[bucket[MAIN_PARAM]][0] for bucket in buffer]
                    capacity[vp_rank, pp_rank] = sum(map(optimizer.align, lengths))
        chunks = sorted(capacity)

        names_in: dict[_ModelChunk, list[str]] = {chunk: [] for chunk in chunks}
        layers = defaultdict(list)
        for name in filter(names.is_trained, self._weights):
            layer = names.layer_of(name)
            if layer is not None:
                layers[layer].append(name)
            elif name.startswith("embedding."):
                names_in[chunks[0]].append(name)
            else:
                names_in[chunks[-1]].append(name)
        if names.OUTPUT_WEIGHT not in self._weights and len(chunks) > 1:  # the last stage's copy of a tied embedding
            names_in[chunks[-1]].append(names.OUTPUT_WEIGHT)

        remaining = deque(layers[layer] for layer in sorted(layers))
        for chunk in chunks:
            free = capacity[chunk] - self._dense_numel(names_in[chunk])
            while remaining and self._dense_numel(remaining[0]) <= free:
                free -= self._dense_numel(remaining[0])
                names_in[chunk] += remaining.popleft()
        if remaining:
            raise ValueError("its flat buffers are too small for the model")
        return names_in

    def _dense_numel(self, members: Iterable[str]) -> int:
        """Return the least that these take of a dense buffer. GroupedMLP leaves no gaps between experts."""
        total = 0
        for name in members:
            if self._model.ep_rank_of(name) is None:
                numel = self._weight_shard(name, 0).box.numel
                total += numel if names.is_expert(name) else optimizer.align(numel)
        return total

    def _weight_shard(self, name: str, tp_rank: int) -> LazyTensor:
        weight = self._weights.get(name) or self._weights[names.WORD_EMBEDDINGS]  # a tied output layer is not stored
        return self._model.tp_shard(name, weight, tp_rank)

    def _unpack(self, chunk: _ModelChunk, ep_rank: int | None, tp_rank: int) -> dict[str, States]:
        model = self._model
        vp_rank, pp_rank = chunk
        gbuf_idx = vp_rank
        if ep_rank is not None:  # a model chunk of dense layers has no buffer for experts
            earlier_chunks = [self._names_in[earlier, pp_rank] for earlier in range(vp_rank)]
            gbuf_idx = len([members for members in earlier_chunks if any(map(names.is_expert, members))])
        buckets = self._buffers[pp_rank, ep_rank, tp_rank][gbuf_idx]
        buffer = [{state: self._dcp.tensor(key) for state, key in bucket.items()} for bucket in buckets]
        members = [name for name in self._names_in[chunk] if model.ep_rank_of(name) == ep_rank]
        weights = {name: self._weight_shard(name, tp_rank) for name in members}

        holds_remainders = optimizer.holds_remainders(buffer, model.args)
        stated = names.stated_implementation(model.args)
        candidates = [stated]
        if not holds_remainders or "transformer_impl" not in model.args:  # sizes alone may fit several orders
            candidates += [other for other in names.IMPLEMENTATIONS if other != stated]
        layouts = (BufferLayout(names.registration_order(weights, model.gated, each)) for each in candidates)
        if holds_remainders:
            chunk_starts = [self._dcp.chunk_starts(bucket[MAIN_PARAM]) for bucket in buckets]
            return optimizer.unpack_by_sizes(buffer, layouts, chunk_starts)
        return optimizer.unpack_by_values(buffer, layouts, weights)
