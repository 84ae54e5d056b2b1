"""The distributed optimizer's default state in `torch_dist`: flat buckets for each model-parallel rank."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from megalite.checkpoint.megatron import flat, names, remainders
from megalite.checkpoint.megatron.experts import Ranks
from megalite.checkpoint.megatron.lazy import Lazy, deferred
from megalite.checkpoint.megatron.parameters import possible_modules, registration_order, stated_modules

BUCKET = re.compile(
    r"(?:chained_(\d+)\.)?optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)"
)

_Chunk = tuple[int, int]  # its number within its stage, and the stage


class DistBuffers:
    def __init__(
        self,
        buckets: Mapping[str, Lazy],
        weights: Mapping[str, Lazy],
        args: Mapping[str, Any],
        chunk_starts: Callable[[str], Collection[int]],
    ) -> None:
        self._chunk_starts = chunk_starts
        self._keys = {bucket: key for key, bucket in buckets.items()}
        self._weights, self._args, self._ranks = weights, args, Ranks(args)
        self._shards_of = functools.cache(self._decode)
        found: dict[tuple[int, int, int], dict[int, dict[str, Lazy]]] = {}
        for match in filter(None, map(BUCKET.fullmatch, buckets)):
            chain, rank, buffer, bucket = (int(number or 0) for number in match.groups()[:4])
            found.setdefault((chain, buffer, rank), {}).setdefault(bucket, {})[match[5]] = buckets[match[0]]

        # By stage, expert rank (None for the dense optimizers) and tensor rank: a buffer for each chunk that needs one.
        self._buffers: dict[tuple[int, int | None, int], list[flat.Buffer]] = {}
        last, ranks = max(found)[0], self._ranks
        for (chain, _, rank), buffer_buckets in sorted(found.items()):
            holder: tuple[int, int | None, int] = (rank // ranks.tensor, None, rank % ranks.tensor)
            if ranks.expert > 1 and chain == last:  # the experts' optimizer ends the chain
                holder = (*divmod(rank // ranks.expert_tensor, ranks.expert), rank % ranks.expert_tensor)
            self._buffers.setdefault(holder, []).append([buffer_buckets[x] for x in range(len(buffer_buckets))])
        self._contents = self._deal()
        self._chunk_of = {name: chunk for chunk, inside in self._contents.items() for name in inside}

    def tensor(self, state: str, name: str) -> Lazy:
        def find(rank: int) -> Lazy:
            return self._shards_of(self._chunk_of[name], self._ranks.owner(name), rank)[name][state]

        shape, ranks = self._shard(name, 0).shape, range(self._ranks.cutting(name))
        return names.join_shards(name, [deferred(shape, functools.partial(find, rank)) for rank in ranks])

    def _deal(self) -> dict[_Chunk, list[str]]:
        """The names in each chunk. A buffer's size tells its number of layers, however they were dealt."""
        dense = {
            stage: buffers for (stage, owner, rank), buffers in self._buffers.items() if (owner, rank) == (None, 0)
        }
        chunks = sorted((number, stage) for stage, buffers in dense.items() for number in range(len(buffers)))
        layers: dict[int | None, list[str]] = {}
        for name in filter(names.is_trained, dict.fromkeys([*self._weights, names.HEAD])):
            layers.setdefault(names.layer_of(name), []).append(name)
        contents, layer = {}, 0
        for chunk in chunks:
            inside = [name for name in layers[None] if chunk == chunks[0 if name.startswith("embedding.") else -1]]
            if names.HEAD not in self._weights and len(chunks) == 1:
                inside.remove(names.HEAD)  # only another stage has a copy of the embedding
            room = sum(flat.aligned(bucket[flat.MASTER].shape[0]) for bucket in dense[chunk[1]][chunk[0]])
            room -= sum(map(self._dense_size, inside))
            while layer in layers and (room := room - sum(map(self._dense_size, layers[layer]))) >= 0:
                inside, layer = inside + layers[layer], layer + 1
            contents[chunk] = inside
        if layer in layers:
            raise ValueError("its flat buffers are too small for the model")
        return contents

    def _dense_size(self, name: str) -> int:
        """The least room that it takes. GroupedMLP leaves no gaps between experts."""
        if self._ranks.owner(name) is not None:
            return 0
        return flat.aligned(self._shard(name, 0).box.numel, 1 if names.is_expert(name) else flat.ALIGNMENT)

    def _shard(self, name: str, rank: int) -> Lazy:
        ranks = self._ranks.cutting(name)
        return names.shard_of(name, self._weights[name if name in self._weights else names.WORDS], rank % ranks, ranks)

    def _decode(self, chunk: _Chunk, owner: int | None, rank: int) -> flat.Shards:
        number, stage = chunk
        if owner is not None:  # a chunk of dense layers has no buffer for experts
            number = sum(any(map(names.is_expert, self._contents[earlier, stage])) for earlier in range(number))
        shards = {name: self._shard(name, rank) for name in self._contents[chunk] if self._ranks.owner(name) == owner}
        buffer = self._buffers[stage, owner, rank][number]
        gated = bool(self._args.get("swiglu"))
        has_remainders = remainders.in_buffer(buffer[0][flat.MASTER], self._args)
        candidates = possible_modules(self._args)
        if has_remainders and "transformer_impl" in self._args:  # sizes alone may fit several orders
            candidates = [stated_modules(self._args)]
        packings = (flat.Packing(registration_order(shards, gated, modules)) for modules in candidates)
        if not has_remainders:
            return flat.decode(buffer, shards, packings)
        chunk_starts = [self._chunk_starts(self._keys[bucket[flat.MASTER]]) for bucket in buffer]
        return flat.decode_by_sizes(buffer, packings, chunk_starts)
