"""Import a Hugging Face model as a checkpoint, and export a checkpoint, megalite's or Megatron's, as such a model."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.compatibility import check_stock_gpt
from megalite.checkpoint.folder import TRACKER, checkpoint_path
from megalite.checkpoint.format import Checkpoint, RunMetadata
from megalite.checkpoint.load import read_full_weight
from megalite.checkpoint.save import save_full_tensors
from megalite.checkpoint.shards import plan_shards, write_safetensors
from megalite.checkpoint.tokenizer import tokenizer_checksums
from megalite.config.data import TokenizerConfig
from megalite.config.flags import build, refuse
from megalite.config.model import ModelConfig
from megalite.core.train_state import TrainState
from megalite.data.tokenizer.huggingface import HF_FILES, VOCABULARY_FILES, read_json_object
from megalite.errors import Report, UserError
from megalite.hf.config import HFModel, from_hf_config
from megalite.hf.export_config import check_same_layers, fitting_families, to_hf_config
from megalite.hf.family import EMBEDDING, Family
from megalite.hf.files import (
    INDEX_SUFFIX,
    SAFETENSORS_FILE,
    HFWeights,
    atomic_output_folder,
    check_output_folder,
    model_folder,
    write_json,
)
from megalite.hf.state_dict import LM_HEAD, StateDictAdapter, fold_features, parameter_shapes, shape_mismatches
from megalite.hf.tokenizer import ExportedTokenizer, export_tokenizer, import_tokenizer, null_tokenizer_config


def import_model(name: str, root: Path, *, shard_bytes: int, with_tokenizer: bool, report: Report) -> None:
    """Write the model in the folder or Hub repository `name` to `root`, as a checkpoint of weights at iteration 0."""
    check_output_folder("--save", root)
    source = model_folder(name, HF_FILES)
    if not (source / "config.json").is_file():
        raise UserError(f"--from-hf {name} has no config.json")
    model = from_hf_config(read_json_object(source / "config.json"))  # before any weight is downloaded
    weights = HFWeights(name, model.family)
    model = _with_stored_mtp_layers(model, weights)
    adapter = StateDictAdapter(model, weights.tensors)
    _check_weights(weights, adapter)
    dtypes = [stored.dtype for stored in weights.tensors.values() if stored.dtype]
    widest_dtype = max(dtypes, key=lambda dtype: dtype.itemsize)

    def read_parameter(parameter: str) -> Tensor:
        hf_tensors = [weights.read(hf_name) for hf_name in adapter.hf_names[parameter]]
        if not hf_tensors:
            return torch.zeros(adapter.shapes[parameter], dtype=widest_dtype)
        return adapter.from_hf(parameter, hf_tensors)

    with atomic_output_folder("--save", root, move_last=[checkpoint_path(root, 0).name, TRACKER]) as temporary:
        if with_tokenizer and any((source / file).is_file() for file in VOCABULARY_FILES):
            tokenizer_config, tokenizer = import_tokenizer(source, model.vocab_size, temporary, root)
        else:
            report("no tokenizer is imported, so the checkpoint names NullTokenizer; give your own tokenizer's flags")
            tokenizer_config = null_tokenizer_config(source, model)
            tokenizer = None
        tokenizer_files = tokenizer.read_files() if tokenizer else {}
        flags = dataclasses.asdict(model.config) | dataclasses.asdict(tokenizer_config)
        run = RunMetadata(
            flags=flags | {"seq_length": model.config.max_position_embeddings},
            vocab_size=model.vocab_size,
            tokenizer=tokenizer.identity if tokenizer else "",
            tokenizer_files=tokenizer_checksums(tokenizer_files),
            schedule={},
            train_samples=0,
            progress=TrainState(),
            origin="huggingface",
        )
        sizes = {parameter: math.prod(shape) * widest_dtype.itemsize for parameter, shape in adapter.shapes.items()}
        save_full_tensors(temporary, run, plan_shards(sizes, shard_bytes), read_parameter, tokenizer_files)

    if not all(adapter.hf_names.values()):
        report("the biases that this model lacks are zeros here, and will train: no flag leaves out just those")
    num_parameters = sum(math.prod(shape) for shape in adapter.shapes.values())
    report(f"imported a {model.family.name} model of {num_parameters:,} parameters")
    report(f"train it with --pretrained-checkpoint {root} --use-checkpoint-args")


def _with_stored_mtp_layers(model: HFModel, weights: HFWeights) -> HFModel:
    """transformers saves no MTP layer, but leaves their number in config.json."""
    if any(name.endswith(".eh_proj.weight") for name in weights.tensors):
        return model
    return dataclasses.replace(model, config=dataclasses.replace(model.config, mtp_num_layers=0))


def _check_weights(weights: HFWeights, adapter: StateDictAdapter) -> None:
    """Refuse weights that config.json does not describe. A tied lm_head is left under the embedding's name only."""
    problems = []
    tensors = weights.tensors
    quantised = [name for name, stored in tensors.items() if stored.dtype is None]
    if quantised:
        fix = "convert the model's unquantised weights"
        problems.append(f"{len(quantised)} tensors, such as {quantised[0]}, are quantised; {fix}")
    elif LM_HEAD in tensors and not adapter.model.config.untie_embeddings_and_output_weights:
        (embedding,) = adapter.hf_names[f"{EMBEDDING}.weight"]
        if embedding in tensors and not torch.equal(weights.read(LM_HEAD), weights.read(embedding)):
            fix = "to keep both, set tie_word_embeddings to false"
            problems.append(f"config.json ties {LM_HEAD} to {embedding}, but they differ; {fix}")
        tensors.setdefault(embedding, tensors.pop(LM_HEAD))
    # transformers saves empty tensors for a model with 0 shared experts.
    shapes = {name: stored.shape for name, stored in tensors.items() if math.prod(stored.shape)}
    refuse([*problems, *shape_mismatches(shapes, adapter.hf_shapes(), "config.json")])


def export_model(
    open_source: Callable[[], Checkpoint],
    folder: Path,
    *,
    family_name: str | None,
    dtype_name: str | None,
    shard_bytes: int,
    allow_model_mismatch: bool,
    choose_tokenizer: Callable[[Checkpoint], TokenizerConfig] | None,
    report: Report,
) -> None:
    """Write a checkpoint as a folder that `transformers` loads. Without `choose_tokenizer`, it has no tokenizer."""
    check_output_folder("--to-hf", folder)
    checkpoint = open_source()
    run = checkpoint.run
    config = build(ModelConfig, run.flags)
    refuse(list(shape_mismatches(checkpoint.shapes, parameter_shapes(config, run.vocab_size), "the checkpoint's GPT")))
    check_stock_gpt(checkpoint, report, allow_mismatch=allow_model_mismatch)
    families = fitting_families(config, family_name)
    tokenizer = ExportedTokenizer()
    if choose_tokenizer:
        tokenizer = export_tokenizer(choose_tokenizer(checkpoint), run.vocab_size, run.tokenizer, report)
    family = _choose_family(families, tokenizer, report)

    dtype_name = dtype_name or _trained_dtype(checkpoint)
    hf_config = to_hf_config(family, config, run.vocab_size, run.flags.get("seq_length"))
    hf_config |= {"dtype": dtype_name, "torch_dtype": dtype_name, **tokenizer.token_ids}
    exported = from_hf_config(hf_config)
    check_same_layers(config, exported)
    if config.mtp_num_layers and not family.has_mtp:
        report(f"{family.name} has no multi-token prediction, so those layers are left out; the logits are the same")
    adapter = StateDictAdapter(exported)
    del checkpoint  # and with it the pages that it has mapped
    with atomic_output_folder("--to-hf", folder, move_last=["config.json"]) as temporary:
        _write_weights(open_source, temporary, adapter, getattr(torch, dtype_name), shard_bytes)
        tokenizer.write(temporary)
        write_json(temporary / "config.json", hf_config)
    report(f"exported iteration {run.progress.iteration} to {folder}, as {family.architecture} in {dtype_name}")


def _choose_family(families: list[Family], tokenizer: ExportedTokenizer, report: Report) -> Family:
    """Return the first family beside which AutoTokenizer gives the right ids, or else the first."""
    nearest = families[0]
    if tokenizer.works_with(nearest):
        return nearest
    problem = f"beside a {nearest.name} model, AutoTokenizer of transformers 5 gives other ids than this tokenizer does"
    for family in families:
        if tokenizer.works_with(family):
            report(f"{problem}, so the family is {family.name}; --family {nearest.name} insists")
            return family
    report(f"warning: {problem}; load it with PreTrainedTokenizerFast")
    return nearest


def _trained_dtype(checkpoint: Checkpoint) -> str:
    """Return the precision that the run computed in. A 16-bit run stores wider master weights."""
    if checkpoint.run.flags.get("bf16"):
        return "bfloat16"
    if checkpoint.run.flags.get("fp16"):
        return "float16"
    return str(read_full_weight(checkpoint, "decoder.final_layernorm.weight").dtype).removeprefix("torch.")


def _write_weights(
    open_source: Callable[[], Checkpoint], folder: Path, adapter: StateDictAdapter, dtype: torch.dtype, shard_bytes: int
) -> None:
    exported = [name for name, hf_names in adapter.hf_names.items() if hf_names]
    sizes = {name: math.prod(adapter.shapes[name]) * _dtype_of(name, dtype).itemsize for name in exported}
    shards = plan_shards(sizes, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = SAFETENSORS_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        # It is opened again for each shard, because what it has read stays mapped while it is open.
        write_safetensors(_convert_shard(open_source(), names, adapter, dtype), folder / file)
        weight_map |= {hf_name: file for name in names for hf_name in adapter.hf_names[name]}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / (SAFETENSORS_FILE + INDEX_SUFFIX), index)


def _convert_shard(
    checkpoint: Checkpoint, names: Sequence[str], adapter: StateDictAdapter, dtype: torch.dtype
) -> dict[str, Tensor]:
    config = build(ModelConfig, checkpoint.run.flags)
    hf_tensors = {}
    for name in names:
        if name in checkpoint.shapes:
            tensor = fold_features(name, read_full_weight(checkpoint, name), config, adapter.model.config)
        else:
            tensor = torch.zeros(adapter.shapes[name])  # a bias, sink or position embedding that only the family has
        for hf_name, part in adapter.to_hf(name, tensor).items():
            hf_tensors[hf_name] = part.to(_dtype_of(name, dtype), memory_format=torch.contiguous_format, copy=True)
            if not all(map(math.isfinite, hf_tensors[hf_name].aminmax())):
                fix = "; give --dtype bfloat16 or float32" if part.isfinite().all() else ""
                raise UserError(f"{name} is not finite in {str(dtype).removeprefix('torch.')}{fix}")
    return hf_tensors


def _dtype_of(name: str, dtype: torch.dtype) -> torch.dtype:
    """An expert bias decides between nearly equal scores, so it keeps its digits, as in transformers."""
    return torch.promote_types(dtype, torch.float32) if name.endswith(".expert_bias") else dtype
