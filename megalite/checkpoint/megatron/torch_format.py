"""Megatron's `torch` format: a state dict for each TP, PP and EP rank. Each numbers its layers and experts from 0."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from megalite.checkpoint.megatron import names, optimizer
from megalite.checkpoint.megatron.args import stored_args
from megalite.checkpoint.megatron.lazy import LazyTensor, Shape, lazy_load
from megalite.checkpoint.megatron.names import GroupedMLPParam, Param, SavedModel
from megalite.checkpoint.megatron.optimizer import MAIN_PARAM, Buffer, BufferLayout, States
from megalite.core.sharding import Box
from megalite.errors import UserError

_MODEL_FILE = "model_optim_rng.pt"


class _Rank(NamedTuple):
    pp: int
    tp: int = 0
    ep: int = 0


class TorchFormat:
    """Opening it reads the index of one file for each PP rank. The others are opened by the ranks that need them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._load = functools.cache(lazy_load)
        self._weights_of = functools.cache(self._split_weights)
        self._states_of = functools.cache(self._unpack_optimizer)
        self.common = self._load(min(path.glob("mp_rank_*/")) / _MODEL_FILE)
        self.model = SavedModel(stored_args(self.common, path), path)
        self._layer_offsets = self._find_layer_offsets()

        self._locations: dict[str, tuple[int, Shape]] = {}  # each name's PP rank, and the shape of its TP shards
        for pp_rank in range(self.model.pp_size):
            for name, shard in self._weights_of(_Rank(pp_rank)).items():
                local_expert = names.expert_of(name)
                if local_expert is not None:  # every EP rank holds one like it
                    for ep_rank in range(self.model.ep_size):
                        expert = self.model.local_experts(ep_rank)[local_expert]
                        self._locations[names.with_expert(name, expert)] = (pp_rank, shard.shape)
                elif not (name == names.OUTPUT_WEIGHT and self.model.tied):  # that is a copy of the embedding
                    self._locations[name] = (pp_rank, shard.shape)
        self.weights = {name: self._weight(name) for name in self._locations}

    def optimizer_state_dict(self) -> Any:
        return self.common["optimizer"]

    def optimizer_state(self, key: str, name: str) -> LazyTensor | None:
        """Return None for a main param of the plain optimizer in fp32, which has none."""
        has_main_params = any(self.model.args.get(arg) for arg in ("fp16", "bf16", "use_distributed_optimizer"))
        if key == MAIN_PARAM and not has_main_params:
            return None
        expert_parallel = self.model.ep_rank_of(name) is not None
        return self._merge(name, lambda rank: self._states_of(rank, expert_parallel)[name][key])

    def _weight(self, name: str) -> LazyTensor:
        return self._merge(name, lambda rank: self._weights_of(rank)[name])

    def _merge(self, name: str, shard_on: Callable[[_Rank], LazyTensor]) -> LazyTensor:
        """Take each TP shard from the first rank that holds it. TP and ETP vary fastest among a stage's ranks."""
        model = self.model
        pp_rank, shape = self._locations[name]
        ep_rank = model.ep_rank_of(name) or 0

        def find_shard(index: int) -> LazyTensor:
            rank = ep_rank * model.etp_size + index
            return shard_on(_Rank(pp_rank, rank % model.tp_size, rank // model.etp_size % model.ep_size))

        return model.merge_tp_shards(name, shape, find_shard)

    def _state_dict(self, rank: _Rank, file: str = _MODEL_FILE) -> Any:
        folder = f"mp_rank_{rank.tp:02d}"
        if self.model.pp_size > 1:
            folder += f"_{rank.pp:03d}"
        if self.model.ep_size > 1:
            folder += f"_{rank.ep:03d}"
        return self._load(self._path / folder / file)

    def _find_layer_offsets(self) -> dict[tuple[int, int], int]:
        """Return the first layer of each model chunk, by PP rank and virtual PP rank."""
        stages = [_model_chunks(self._state_dict(_Rank(pp_rank))) for pp_rank in range(self.model.pp_size)]
        offsets = {}
        num_layers = 0
        for vp_rank in range(len(stages[0])):
            for pp_rank, chunks in enumerate(stages):
                offsets[pp_rank, vp_rank] = num_layers
                layers = {names.layer_of(self.model.name_of(key)) for key in chunks[vp_rank]}
                num_layers += len(layers - {None})
        return offsets

    def _params(self, rank: _Rank) -> list[list[tuple[Param, LazyTensor]]]:
        """Return the parameters and values of each model chunk. A state dict keeps the order of registration."""
        state_dict = self._state_dict(rank)
        if state_dict.get("iteration") != self.common.get("iteration"):
            raise UserError(f"{self._path} mixes the files of different iterations")
        return [
            [(self._param(rank, vp_rank, key, tensor), tensor) for key, tensor in chunk.items()]
            for vp_rank, chunk in enumerate(_model_chunks(state_dict))
        ]

    def _param(self, rank: _Rank, vp_rank: int, key: str, tensor: Any) -> Param:
        if not isinstance(tensor, LazyTensor):
            raise UserError(f"{self._path} holds {key} in a form that megalite cannot read, such as FP8")
        model = self.model
        name = model.name_of(key)
        local_layer = names.layer_of(name)
        if local_layer is not None:
            name = names.with_layer(name, self._layer_offsets[rank.pp, vp_rank] + local_layer)
        if names.is_expert(name):
            experts = model.local_experts(rank.ep)
            local_expert = names.expert_of(name)
            if local_expert is None:
                return GroupedMLPParam(names.with_expert(name, experts[0]), tensor.shape, model.gated, experts)
            name = names.with_expert(name, experts[local_expert])
        version = self.common.get("checkpoint_version", 0)
        if version < 2 and "linear_qkv" in name:
            heads = model.args["num_attention_heads"] // model.tp_size
            return _OldQKVParam(name, tensor.shape, model.gated, heads, version)
        return Param(name, tensor.shape, model.gated)

    def _split_weights(self, rank: _Rank) -> dict[str, LazyTensor]:
        weights = {}
        for param, tensor in itertools.chain(*self._params(rank)):
            weights.update(param.split(tensor))
        return weights

    def _unpack_optimizer(self, rank: _Rank, expert_parallel: bool) -> dict[str, States]:
        """Unpack a rank's dense optimizers or else that of its experts, which is the last in a ChainedOptimizer."""
        model = self.model

        def is_member(name: str) -> bool:
            return names.is_trained(name) and expert_parallel == (model.ep_rank_of(name) is not None)

        distributed = model.args.get("use_distributed_optimizer")
        stored = self._state_dict(rank, "distrib_optim.pt") if distributed else self._state_dict(rank)["optimizer"]
        chain = stored if isinstance(stored, list) else [stored]
        if model.ep_size > 1:
            chain = chain[-1:] if expert_parallel else chain[:-1]
        chunks = [[param for param, _ in chunk if is_member(param.name)] for chunk in self._params(rank)]
        if not distributed:
            (state_dict,) = chain
            return optimizer.unpack_param_groups(state_dict, list(itertools.chain(*chunks)), model.args)

        buffers = [buffer for state_dict in chain for buffer in _buffers(state_dict)]
        chunks = [params for params in chunks if params]
        if len(buffers) != len(chunks):
            raise ValueError(f"it has {len(buffers)} flat buffers for {len(chunks)} chunks of the model")
        weights = self._weights_of(rank)
        unpacked = {}
        for buffer, params in zip(buffers, chunks, strict=True):
            layouts = self._buffer_layouts(params, weights)
            if optimizer.holds_remainders(buffer, model.args):
                unpacked.update(optimizer.unpack_by_sizes(buffer, layouts))
            else:
                unpacked.update(optimizer.unpack_by_values(buffer, layouts, weights))
        return unpacked

    def _buffer_layouts(self, params: list[Param], weights: Mapping[str, LazyTensor]) -> list[BufferLayout]:
        """The ends of buckets are not stored, and releases differ in which model chunks have several buckets."""
        args = self.model.args
        own_bucket = (names.WORD_EMBEDDINGS, names.OUTPUT_WEIGHT) if self.model.tied and self.model.pp_size > 1 else ()
        if args.get("ddp_num_buckets"):
            numel = sum(weight.box.numel for name, weight in weights.items() if names.is_trained(name))
            bucket_size = numel // args["ddp_num_buckets"]
        else:
            dp_cp_size = (args.get("data_parallel_size") or 1) * (args.get("context_parallel_size") or 1)
            bucket_size = args.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * dp_cp_size)
        return [
            BufferLayout(params, own_bucket=own_bucket),
            BufferLayout(params, own_bucket=own_bucket, bucket_size=bucket_size),
            BufferLayout(params, alignment=1),  # before 0.8
        ]


@dataclass(frozen=True)
class _OldQKVParam(Param):
    """Rows are (3, heads, channels) in checkpoint version 0, (heads, channels, 3) in 1, then (heads, 3, channels)."""

    heads: int
    version: float

    def split(self, stored: LazyTensor) -> dict[str, LazyTensor]:
        def read(box: Box) -> Tensor:
            qkv = stored.read(stored.box)
            if self.version == 0:
                qkv = qkv.unflatten(0, (3, self.heads, -1)).transpose(0, 1)
            else:
                qkv = qkv.unflatten(0, (self.heads, -1, 3)).transpose(1, 2)
            return qkv.flatten(0, 2)[box.within(stored.box)]

        return {self.name: LazyTensor(stored.shape, read)}


def _model_chunks(state_dict: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the weights of each model chunk. Interleaving stores them under model0, model1 and so on."""
    keys = [key for key in state_dict if re.fullmatch(r"model\d+", key)]
    keys.sort(key=lambda key: int(key.removeprefix("model")))
    return [dict(_flatten_weights(state_dict[key])) for key in keys or ["model"]]


def _flatten_weights(state_dict: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in state_dict.items():
        is_empty = value is None or (isinstance(value, LazyTensor) and value.box.numel == 0)
        if is_empty or not names.is_weight(key):
            continue
        if isinstance(value, dict):  # the legacy model nests its modules
            yield from _flatten_weights(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _buffers(state_dict: dict[Any, Any]) -> Iterator[Buffer]:
    """Yield the buffers in distrib_optim.pt. 0.4 to 0.6 store a list of buckets, and the others one flat tensor."""
    for gbuf_idx in sorted(key for key in state_dict if isinstance(key, int)):
        for stored in state_dict[gbuf_idx].values():  # by dtype
            keys = [key for key in stored if "numel" not in key]
            buckets = [stored[key] if isinstance(stored[key], list) else [stored[key]] for key in keys]
            yield [dict(zip(keys, tensors, strict=True)) for tensors in zip(*buckets, strict=True)]
