"""A checkpoint, megalite's or Megatron's, becomes a folder that `transformers` loads."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.base import Checkpoint
from megalite.checkpoint.compatibility import check_stock_gpt
from megalite.checkpoint.folder import find_checkpoint
from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.whole import plan_shards, write_safetensors
from megalite.config.flags import build, refuse
from megalite.config.model import ModelConfig
from megalite.config.tokenizer import TokenizerConfig
from megalite.core.sharding import Box
from megalite.errors import UserError
from megalite.hf.config_in import read_config
from megalite.hf.config_out import fitting_families, write_config
from megalite.hf.families import Family
from megalite.hf.files import check_unused, filling, write_json
from megalite.hf.tensors import Link, links, model_shapes, rewrite, shape_problems
from megalite.hf.tokenizer_out import ExportedTokenizer, export_tokenizer
from megalite.hf.weights import INDEX, WEIGHTS


def export_model(
    load: Path,
    folder: Path,
    *,
    family_name: str | None,
    dtype_name: str | None,
    shard_bytes: int,
    allow_model_mismatch: bool,
    choose_tokenizer: Callable[[Checkpoint], TokenizerConfig] | None,
    report: Callable[[str], None],
) -> None:
    """Without `choose_tokenizer`, none is written."""
    check_unused("--to-hf", folder)
    if (path := find_checkpoint(load)) is None:
        raise UserError(f"--load {load} holds no checkpoint")
    source = open_checkpoint(path)
    run, trained = source.run, build(ModelConfig, source.run.flags)
    refuse(list(shape_problems(source.shapes, model_shapes(trained, run.vocab_size), "the checkpoint's GPT")))
    check_stock_gpt(source, report, allow_mismatch=allow_model_mismatch)
    families = fitting_families(trained, family_name)
    tokenizer = ExportedTokenizer()
    if choose_tokenizer:
        tokenizer = export_tokenizer(choose_tokenizer(source), run.vocab_size, run.tokenizer, report)
    family = _choose_family(families, tokenizer, report)

    dtype_name = dtype_name or _trained_dtype(source)
    settings = write_config(family, trained, run.vocab_size, run.flags.get("seq_length"))
    settings |= {"dtype": dtype_name, "torch_dtype": dtype_name, **tokenizer.ids}
    wanted = {name: link for name, link in links(read_config(settings)).items() if link.theirs}
    del source  # and with it the pages that it has mapped
    with filling("--to-hf", folder, last=["config.json"]) as draft:
        _write_weights(path, draft, wanted, getattr(torch, dtype_name), shard_bytes)
        tokenizer.write(draft)
        write_json(draft / "config.json", settings)
    report(f"exported iteration {run.progress.iteration} to {folder}, as {family.architecture} in {dtype_name}")


def _choose_family(families: list[Family], tokenizer: ExportedTokenizer, report: Callable[[str], None]) -> Family:
    nearest = families[0]
    if tokenizer.suits(nearest):
        return nearest
    trap = f"beside a {nearest.name} model, AutoTokenizer of transformers 5 gives other ids than this tokenizer does"
    if other := next((family for family in families if tokenizer.suits(family)), None):
        report(f"{trap}, so the family is {other.name}; --family {nearest.name} insists")
        return other
    report(f"warning: {trap}; load it with PreTrainedTokenizerFast")
    return nearest


def _trained_dtype(source: Checkpoint) -> str:
    """Master weights are wider than what a 16-bit run computed with. An imported model is stored as it came."""
    flags, name = source.run.flags, "decoder.final_layernorm.weight"
    if flags.get("bf16") or flags.get("fp16"):
        return "bfloat16" if flags.get("bf16") else "float16"
    return str(_read(source, name).dtype).removeprefix("torch.")


def _write_weights(path: Path, folder: Path, wanted: dict[str, Link], dtype: torch.dtype, shard_bytes: int) -> None:
    sizes = {name: math.prod(link.shape) * dtype.itemsize for name, link in wanted.items()}
    shards, places = plan_shards(sizes, shard_bytes), dict[str, str]()
    for number, names in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(_shard(path, [wanted[name] for name in names], dtype), folder / file)
        places |= {theirs: file for name in names for theirs in wanted[name].theirs}
    if len(shards) > 1:
        write_json(folder / (WEIGHTS + INDEX), {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


def _shard(path: Path, wanted: Sequence[Link], dtype: torch.dtype) -> dict[str, Tensor]:
    source = open_checkpoint(path)  # anew for each shard, because what it has read stays mapped while it is open
    trained, tensors = build(ModelConfig, source.run.flags), {}
    for link in wanted:
        stored = link.name in source.shapes
        ours = rewrite(link, _read(source, link.name), trained) if stored else torch.zeros(link.shape)
        for name, part in link.split(ours).items():
            tensors[name] = part.to(dtype, memory_format=torch.contiguous_format, copy=True)
            if not all(map(math.isfinite, tensors[name].aminmax())):
                fix = "; give --dtype bfloat16 or float32" if part.isfinite().all() else ""
                raise UserError(f"{link.name} is not finite in {str(dtype).removeprefix('torch.')}{fix}")
    return tensors


def _read(source: Checkpoint, name: str) -> Tensor:
    shape = source.shapes[name]
    return source.read("weight", name, Box((0,) * len(shape), shape))
