"""The `torch` format: a file for each tensor, pipeline and expert rank. Each numbers its layers and experts from 0."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megalite.checkpoint.megatron import flat, names, remainders, review, saved
from megalite.checkpoint.megatron.args import stored_args
from megalite.checkpoint.megatron.experts import Ranks
from megalite.checkpoint.megatron.lazy import Lazy, deferred
from megalite.checkpoint.megatron.parameters import Parameter, fused, single
from megalite.checkpoint.megatron.plain import by_position
from megalite.errors import UserError

MODEL_FILE, OPTIMIZER_FILE = "model_optim_rng.pt", "distrib_optim.pt"


class _Place(NamedTuple):
    stage: int
    tensor: int = 0
    expert: int = 0


class TorchFormat:
    """Opening it reads the index of one file for each stage. The others are opened by the ranks that need them."""

    def __init__(self, path: Path) -> None:
        self._path, self._load = path, functools.cache(saved.load)
        self._weights_of, self._optimizer_of = functools.cache(self._find_weights), functools.cache(self._decode)
        self.common = self._load(min(path.glob("mp_rank_*/")) / MODEL_FILE)
        self.args = args = stored_args(self.common, path)
        review.check_readable(args, path)
        self._ranks = Ranks(args)
        self._stages = args.get("pipeline_model_parallel_size") or 1

        self._first_layers, layers = {}, 0
        models = [_chunks(self._file(_Place(stage))) for stage in range(self._stages)]
        for chunk, stage in itertools.product(range(len(models[0])), range(self._stages)):
            self._first_layers[stage, chunk] = layers
            with review.blaming_arguments(args):
                layers += len({names.layer_of(names.translate(key, path)) for key in models[stage][chunk]} - {None})

        self._homes: dict[str, tuple[int, tuple[int, ...]]] = {}  # a name's stage, and the shape of its shards
        for stage in range(self._stages):
            for name, first in self._weights_of(_Place(stage)).items():
                if (expert := names.expert_of(name)) is not None:  # the other expert ranks hold the like
                    for owner in range(self._ranks.expert):
                        self._homes[names.in_expert(name, self._ranks.experts_of(owner)[expert])] = stage, first.shape
                elif name != names.HEAD or args.get("untie_embeddings_and_output_weights"):  # or else it is a copy
                    self._homes[name] = stage, first.shape
        self.weights = {name: self._join(name, lambda place, x: self._weights_of(place)[x]) for name in self._homes}

    def optimizer_header(self) -> Any:
        return self.common["optimizer"]

    def optimizer_tensor(self, state: str, name: str) -> Lazy | None:
        if state == flat.MASTER and not any(self.args.get(x) for x in ("fp16", "bf16", "use_distributed_optimizer")):
            return None
        apart = self._ranks.owner(name) is not None
        return self._join(name, lambda place, name: self._optimizer_of(place, apart)[name][state])

    def _join(self, name: str, find: Callable[[_Place, str], Lazy]) -> Lazy:
        """A shard is in the file of the first rank that holds it. A stage counts its ranks by tensor rank first."""
        (stage, shape), ranks = self._homes[name], self._ranks
        first = (ranks.owner(name) or 0) * ranks.expert_tensor
        holders = range(first, first + ranks.cutting(name))
        places = [_Place(stage, rank % ranks.tensor, rank // ranks.expert_tensor % ranks.expert) for rank in holders]
        return names.join_shards(name, [deferred(shape, functools.partial(find, place, name)) for place in places])

    def _file(self, place: _Place, name: str = MODEL_FILE) -> Any:
        stage = f"_{place.stage:03d}" if self._stages > 1 else ""
        expert = f"_{place.expert:03d}" if self._ranks.expert > 1 else ""
        return self._load(self._path / f"mp_rank_{place.tensor:02d}{stage}{expert}" / name)

    def _stored(self, place: _Place) -> list[list[tuple[Parameter, Lazy]]]:
        """Each chunk's tensors. A state dict keeps the registration order."""
        content = self._file(place)
        if content.get("iteration") != self.common.get("iteration"):
            raise UserError(f"{self._path} mixes the files of different iterations")
        return [
            [(self._parameter(place, chunk, key, tensor), tensor) for key, tensor in tensors.items()]
            for chunk, tensors in enumerate(_chunks(content))
        ]

    def _find_weights(self, place: _Place) -> dict[str, Lazy]:
        stored = itertools.chain(*self._stored(place))
        return {name: shard for parameter, tensor in stored for name, shard in parameter.split(tensor).items()}

    def _parameter(self, place: _Place, chunk: int, key: str, tensor: Any) -> Parameter:
        if not isinstance(tensor, Lazy):
            raise UserError(f"{self._path} holds {key} in a form that megalite cannot read, such as FP8")
        name, gated = names.translate(key, self._path), bool(self.args.get("swiglu"))
        if (layer := names.layer_of(name)) is not None:
            name = names.in_layer(name, self._first_layers[place.stage, chunk] + layer)
        if names.is_expert(name):
            experts = self._ranks.experts_of(place.expert)
            if (expert := names.expert_of(name)) is None:
                return fused(name, tensor.shape, experts, gated)
            name = names.in_expert(name, experts[expert])
        if (version := self.common.get("checkpoint_version", 0)) < 2 and "linear_qkv" in name:
            heads = self.args["num_attention_heads"] // self._ranks.tensor
            return Parameter(name, tensor.shape, lambda stored: {name: _by_head(stored, heads, version)})
        return single(name, tensor.shape, gated)

    def _decode(self, place: _Place, apart: bool) -> flat.Shards:
        """What the dense weights' optimizers hold, or with `apart`, the experts' own, which is the last of a chain."""

        def belongs(name: str) -> bool:
            return names.is_trained(name) and apart == (self._ranks.owner(name) is not None)

        distributed = self.args.get("use_distributed_optimizer")
        content = self._file(place, OPTIMIZER_FILE) if distributed else self._file(place)["optimizer"]
        chain = content if isinstance(content, list) else [content]
        if self._ranks.expert > 1:
            chain = chain[-1:] if apart else chain[:-1]
        chunks = [[each for each, _ in chunk if belongs(each.name)] for chunk in self._stored(place)]
        if not distributed:
            (optimizer,) = chain
            return by_position(optimizer, list(itertools.chain(*chunks)), self.args)
        buffers, chunks, weights = list(_buffers(chain)), list(filter(None, chunks)), self._weights_of(place)
        if len(buffers) != len(chunks):
            raise ValueError(f"it has {len(buffers)} flat buffers for {len(chunks)} chunks of the model")
        shards: flat.Shards = {}
        for buffer, chunk in zip(buffers, chunks, strict=True):
            packings = list(self._packings(chunk, weights))
            if remainders.in_buffer(buffer[0][flat.MASTER], self.args):
                shards |= flat.decode_by_sizes(buffer, packings)
            else:
                shards |= flat.decode(buffer, weights, packings)
        return shards

    def _packings(self, order: list[Parameter], weights: Mapping[str, Lazy]) -> Iterator[flat.Packing]:
        """Buckets' ends are not stored, and which chunks have buckets has changed, so the weights must tell."""
        args = self.args
        tied = self._stages > 1 and not args.get("untie_embeddings_and_output_weights")
        alone = (names.WORDS, names.HEAD) if tied else ()
        yield flat.Packing(order, alone=alone)
        replicas = (args.get("data_parallel_size") or 1) * (args.get("context_parallel_size") or 1)
        size = args.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * replicas)
        if args.get("ddp_num_buckets"):
            size = sum(x.box.numel for name, x in weights.items() if names.is_trained(name)) // args["ddp_num_buckets"]
        yield flat.Packing(order, bucket_size=size, alone=alone)
        yield flat.Packing(order, alignment=1)  # older releases


def _by_head(qkv: Lazy, heads: int, version: float) -> Lazy:
    """Rows were (3, heads, channels) in version 0, and (heads, channels, 3) in version 1."""
    rows, dims = ((3, heads, -1), (0, 1)) if version == 0 else ((heads, -1, 3), (1, 2))
    return Lazy(
        qkv.shape, lambda box: qkv.whole().unflatten(0, rows).transpose(*dims).flatten(0, 2)[box.within(qkv.box)]
    )


def _chunks(content: dict[str, Any]) -> list[dict[str, Any]]:
    keys = sorted((key for key in content if re.fullmatch(r"model\d+", key)), key=lambda key: int(key[5:]))
    return [dict(_leaves(content[key])) for key in keys or ["model"]]


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if value is None or not names.is_weight(key) or (isinstance(value, Lazy) and not value.box.numel):
            continue
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _buffers(chain: list[Any]) -> Iterator[flat.Buffer]:
    for optimizer in chain:
        for index in sorted(key for key in optimizer if isinstance(key, int)):
            for states in optimizer[index].values():  # by dtype
                states = {
                    state: x if isinstance(x, list) else [x] for state, x in states.items() if "numel" not in state
                }
                yield [dict(zip(states, bucket, strict=True)) for bucket in zip(*states.values(), strict=True)]
