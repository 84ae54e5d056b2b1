"""Megatron's names for a GPT's tensors, and how its tensor ranks cut them."""

import re
from collections.abc import Sequence
from pathlib import Path

from megalite.checkpoint.megatron.lazy import Lazy, joined, part, stacked
from megalite.errors import UserError

WORDS, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
LAYERS = "decoder.layers."

# Each module, and the dimension of its weight that tensor ranks cut, counted from the last.
_MODULES = {
    "embedding.word_embeddings": -2,
    "embedding.position_embeddings": None,
    "input_layernorm": None,
    "self_attention.linear_proj": -1,
    "self_attention.linear_qkv": -2,
    "self_attention.q_layernorm": None,
    "self_attention.k_layernorm": None,
    "pre_mlp_layernorm": None,
    "mlp.linear_fc1": -2,
    "mlp.linear_fc2": -1,
    "mlp.router": None,
    "mlp.experts.linear_fc1": -2,
    "mlp.experts.linear_fc2": -1,
    "mlp.shared_gate": None,
    "mlp.shared.linear_fc1": -2,
    "mlp.shared.linear_fc2": -1,
    "decoder.final_layernorm": None,
    "output_layer": -2,
}

# The orders in which modules are registered. Transformer Engine keeps a norm inside the linear layer after it.
LOCAL_ORDER = tuple(_MODULES)
ENGINE_ORDER = (*LOCAL_ORDER[:2], "self_attention.linear_proj", "input_layernorm", *LOCAL_ORDER[4:])

_RENAMES = (
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    # Experts: SequentialMLP and Transformer Engine number them; GroupedMLP and torch_dist keep them in one tensor.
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


class UnknownTensorError(UserError):
    """A checkpoint holds a tensor of another model."""


def is_weight(key: str) -> bool:
    return "_extra_state" not in key and not key.endswith(("inv_freq", "tokens_per_expert"))


def is_trained(name: str) -> bool:
    """The router's balancing bias is saved with the weights, but no optimizer knows it."""
    return not name.endswith(".router.expert_bias")


def is_expert(name: str) -> bool:
    return ".experts." in name


def translate(key: str, source: Path) -> str:
    """megalite's name. The number of a layer or an expert stays as it is, or stays out."""
    name = key
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    if module_of(name) not in _MODULES or not name.endswith((".weight", ".bias", ".router.expert_bias")):
        raise UnknownTensorError(f"{source} holds {key}, which megalite's GPT has no place for")
    return name


def module_of(name: str) -> str:
    return re.sub(r"^decoder\.layers\.(\d+\.)?|(?<=\.experts\.)\d+\.", "", name).rpartition(".")[0]


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := re.match(r"decoder\.layers\.(\d+)\.", name)) else None


def in_layer(name: str, layer: int) -> str:
    return re.sub(r"^decoder\.layers\.(\d+\.)?", f"{LAYERS}{layer}.", name)


def expert_of(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"\.experts\.(\d+)\.", name)) else None


def in_expert(name: str, expert: int) -> str:
    return re.sub(r"\.experts\.(\d+\.)?", f".experts.{expert}.", name)


def registered(names: Sequence[str], order: Sequence[str], *, grouped: bool) -> list[str]:
    """As the model lists its parameters. Grouped experts list all their first matrices before any second."""

    def place(name: str) -> tuple[int, ...]:
        section = 0 if name.startswith("embedding.") else 1 if name.startswith(LAYERS) else 2
        module = order.index(module_of(name))
        block = order.index("mlp.experts.linear_fc1") if is_expert(name) and not grouped else module
        return section, layer_of(name) or 0, block, expert_of(name) or 0, module, name.endswith(".bias")

    return sorted(names, key=place)


def ungate(name: str, stored: Lazy, gated: bool) -> Lazy:
    """Gate rows above up rows, as [2, rows, ...]."""
    if gated and module_of(name).endswith("linear_fc1"):
        return stacked([part(stored, 0, half, 2) for half in range(2)])
    return stored


def join_shards(name: str, shards: Sequence[Lazy]) -> Lazy:
    dim = _cut(name, len(shards[0].shape))
    return shards[0] if dim is None else joined(shards, dim)


def shard_of(name: str, whole: Lazy, rank: int, ranks: int) -> Lazy:
    dim = _cut(name, len(whole.shape))
    return whole if dim is None else part(whole, dim, rank, ranks)


def _cut(name: str, dims: int) -> int | None:
    """With fewer query groups than ranks too, QKV is cut into equal runs of rows."""
    dim = _MODULES[module_of(name)]
    if name.endswith(".bias"):
        dim = -1 if dim == -2 else None
    return None if dim is None else dims + dim
