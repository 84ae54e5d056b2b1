"""The parameters of Megatron's GPT: their names, their TP and EP sharding, and the order of their registration.

A "name" is megalite's name for a tensor, except that each expert is still a tensor of its own, as in
`decoder.layers.3.mlp.experts.5.linear_fc1.weight`. A "key" is what Megatron's state dict calls it.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from megalite.checkpoint.megatron.args import Args, review_args
from megalite.checkpoint.megatron.lazy import LazyTensor, Shape, cat, deferred, stack
from megalite.errors import UserError

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_WEIGHT = "output_layer.weight"
LAYERS = "decoder.layers."

# Each module in the order of the local layer spec, and whether its weight is column parallel, row parallel or neither.
_MODULES = {
    "embedding.word_embeddings": "column",
    "embedding.position_embeddings": None,
    "input_layernorm": None,
    "self_attention.linear_proj": "row",
    "self_attention.linear_qkv": "column",  # in equal runs of rows, even with fewer query groups than TP ranks
    "self_attention.q_layernorm": None,
    "self_attention.k_layernorm": None,
    "pre_mlp_layernorm": None,
    "mlp.linear_fc1": "column",
    "mlp.linear_fc2": "row",
    "mlp.router": None,
    "mlp.experts.linear_fc1": "column",
    "mlp.experts.linear_fc2": "row",
    "mlp.shared_gate": None,
    "mlp.shared.linear_fc1": "column",
    "mlp.shared.linear_fc2": "row",
    "decoder.final_layernorm": None,
    "output_layer": "column",
}
_LOCAL_ORDER = tuple(_MODULES)
_TE_ORDER = (*_LOCAL_ORDER[:2], "self_attention.linear_proj", "input_layernorm", *_LOCAL_ORDER[4:])

_RENAMES = (
    # Transformer Engine (TE) keeps a norm inside the linear layer after it.
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    # SequentialMLP and TEGroupedMLP number their experts. GroupedMLP and torch_dist keep them in one tensor.
    (r"\.experts\.local_experts\.", ".experts."),
    (r"\.experts\.(linear_fc[12])\.(weight|bias)(\d+)$", r".experts.\3.\1.\2"),
    (r"\.experts\.weight([12])$", r".experts.linear_fc\1.weight"),
    (r"\.experts\.experts\.", ".experts."),
    (r"\.shared_experts\.gate_weight$", ".shared_gate.weight"),
    (r"\.shared_experts\.", ".shared."),
    # The legacy model:
    (r"^language_model\.", ""),
    (r"^(encoder|transformer)\.", "decoder."),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.attention\.", ".self_attention."),
    (r"\.(input|final)_norm\.", r".\1_layernorm."),
    (r"\.post_attention_(layer)?norm\.", ".pre_mlp_layernorm."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.dense\.", ".linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
)


def is_weight(key: str) -> bool:
    return "_extra_state" not in key and not key.endswith(("inv_freq", "tokens_per_expert"))


def is_trained(name: str) -> bool:
    """The router's expert bias is saved with the weights, but no optimizer knows it."""
    return not name.endswith(".router.expert_bias")


def is_expert(name: str) -> bool:
    return ".experts." in name


def module_of(name: str) -> str:
    return re.sub(r"^decoder\.layers\.(\d+\.)?|(?<=\.experts\.)\d+\.", "", name).rpartition(".")[0]


def layer_of(name: str) -> int | None:
    match = re.match(r"decoder\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def expert_of(name: str) -> int | None:
    match = re.search(r"\.experts\.(\d+)\.", name)
    return int(match[1]) if match else None


def with_layer(name: str, layer: int) -> str:
    return re.sub(r"^decoder\.layers\.(\d+\.)?", f"{LAYERS}{layer}.", name)


def with_expert(name: str, expert: int) -> str:
    return re.sub(r"\.experts\.(\d+\.)?", f".experts.{expert}.", name)


def split_gate(name: str, stored: LazyTensor, gated: bool) -> LazyTensor:
    """View the gate rows and the up rows of a gated linear_fc1 as [2, rows, ...]."""
    if gated and "linear_fc1" in name:
        return stack([stored.shard(0, half, 2) for half in range(2)])
    return stored


class SavedModel:
    """The model that wrote a checkpoint, and how it was sharded. ETP is the TP of the experts."""

    def __init__(self, args: Args, path: Path) -> None:
        self.args = args
        self._path = path
        self.gated = bool(args.get("swiglu") or args.get("quick_geglu"))
        self.tied = not args.get("untie_embeddings_and_output_weights")
        self.tp_size: int = args.get("tensor_model_parallel_size") or args.get("model_parallel_size") or 1
        self.pp_size: int = args.get("pipeline_model_parallel_size") or 1
        self.ep_size: int = args.get("expert_model_parallel_size") or 1
        self.etp_size: int = args.get("expert_tensor_parallel_size") or self.tp_size
        self.num_experts: int = args.get("num_experts") or 0
        self._num_local_experts = self.num_experts // self.ep_size

    def name_of(self, key: str) -> str:
        """Translate a key. The number of a layer or an expert stays as it is, or stays out."""
        name = key
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if module_of(name) in _MODULES and name.endswith((".weight", ".bias", ".router.expert_bias")):
            return name
        message = f"{self._path} holds {key}, which megalite's GPT has no place for"
        unsupported = review_args(self.args, legacy=False).unsupported
        if unsupported:
            message += f": it was trained with {', '.join(unsupported)}"
        raise UserError(message)

    def local_experts(self, ep_rank: int) -> range:
        return range(ep_rank * self._num_local_experts, (ep_rank + 1) * self._num_local_experts)

    def ep_rank_of(self, name: str) -> int | None:
        """Return None for a parameter of the dense optimizer, which without EP has the experts too."""
        expert = expert_of(name)
        if expert is None or self.ep_size == 1:
            return None
        return expert // self._num_local_experts

    def tp_shard(self, name: str, full: LazyTensor, tp_rank: int) -> LazyTensor:
        dim = _partition_dim(name, full.shape)
        count = self._num_tp_shards(name)
        return full if dim is None else full.shard(dim, tp_rank % count, count)

    def merge_tp_shards(self, name: str, shard_shape: Shape, find_shard: Callable[[int], LazyTensor]) -> LazyTensor:
        """Return the full tensor. `find_shard(tp_rank)` is called only when that shard is read."""
        tp_ranks = range(self._num_tp_shards(name))
        shards = [deferred(shard_shape, functools.partial(find_shard, tp_rank)) for tp_rank in tp_ranks]
        dim = _partition_dim(name, shard_shape)
        return shards[0] if dim is None else cat(shards, dim)

    def _num_tp_shards(self, name: str) -> int:
        return self.etp_size if is_expert(name) else self.tp_size


def _partition_dim(name: str, shape: Shape) -> int | None:
    """Return the dimension that TP shards, or None for a replicated tensor."""
    parallelism = _MODULES[module_of(name)]
    if name.endswith(".bias"):
        return len(shape) - 1 if parallelism == "column" else None
    return {"column": len(shape) - 2, "row": len(shape) - 1, None: None}[parallelism]


@dataclass(frozen=True)
class Param:
    """A parameter as one of Megatron's ranks and its optimizer held it."""

    name: str
    shape: Shape
    gated: bool

    def split(self, stored: LazyTensor) -> dict[str, LazyTensor]:
        """Turn its values, or one of its optimizer states, into TP shards in megalite's shapes, by name."""
        return {self.name: split_gate(self.name, stored, self.gated)}


@dataclass(frozen=True)
class GroupedMLPParam(Param):
    """GroupedMLP's weight1 or weight2. Whatever its shape says, it is the experts' transposed matrices, end to end."""

    experts: Sequence[int]

    def split(self, stored: LazyTensor) -> dict[str, LazyTensor]:
        rows, columns = self.shape
        count = len(self.experts)
        shape = (rows, columns // count) if "linear_fc1" in self.name else (rows // count, columns)
        shards = {}
        for index, expert in enumerate(self.experts):
            matrix = stored.flatten().view(shape, index * math.prod(shape)).transpose()
            shards[with_expert(self.name, expert)] = split_gate(self.name, matrix, self.gated)
        return shards


# What decides the order of registration: whether the layers are TE's, and the class of the experts.
Implementation = tuple[bool, str]
IMPLEMENTATIONS = [(te, experts) for te in (True, False) for experts in ("SequentialMLP", "TEGroupedMLP", "GroupedMLP")]


def stated_implementation(args: Args) -> Implementation:
    te = args.get("transformer_impl") != "local"
    if args.get("moe_grouped_gemm"):
        if te and not args.get("moe_use_legacy_grouped_gemm"):
            return te, "TEGroupedMLP"
        if "moe_use_legacy_grouped_gemm" in args:  # GroupedMLP was removed together with this flag
            return te, "GroupedMLP"
    return te, "SequentialMLP"


def registration_order(shards: Mapping[str, LazyTensor], gated: bool, implementation: Implementation) -> list[Param]:
    """Return the parameters that hold these TP shards, in the order of `model.parameters()`."""
    te, experts_class = implementation
    order = _TE_ORDER if te else _LOCAL_ORDER

    def position(name: str) -> tuple[float, ...]:
        layer: float | None = layer_of(name)
        if layer is None:
            layer = -1 if name.startswith("embedding.") else math.inf
        module = block = order.index(module_of(name))
        if is_expert(name) and experts_class == "SequentialMLP":  # the others list all linear_fc1 before any linear_fc2
            block = order.index("mlp.experts.linear_fc1")
        return layer, block, expert_of(name) or 0, module, name.endswith(".bias")

    experts = sorted({expert for expert in map(expert_of, shards) if expert is not None})
    has_expert_biases = any(is_expert(name) and name.endswith(".bias") for name in shards)
    grouped_mlp = experts_class == "GroupedMLP" and not has_expert_biases  # GroupedMLP has no biases
    params = []
    for name in sorted(shards, key=position):
        shape = shards[name].shape
        if gated and "linear_fc1" in name:
            shape = (2 * shape[1], *shape[2:])
        if not (grouped_mlp and is_expert(name)):
            params.append(Param(name, shape, gated))
        elif expert_of(name) == experts[0]:
            rows, columns = shape
            shape = (columns, rows * len(experts)) if "linear_fc1" in name else (columns * len(experts), rows)
            params.append(GroupedMLPParam(name, shape, gated, experts))
    return params
