"""A Hugging Face model becomes a checkpoint of weights at iteration 0."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.folder import TRACKER, checkpoint_path
from megalite.checkpoint.manifest import RunMetadata
from megalite.checkpoint.tokenizer import TOKENIZER_FOLDER, tokenizer_checksums
from megalite.checkpoint.whole import plan_shards, save_whole_tensors
from megalite.config.flags import refuse
from megalite.core.train_state import TrainState
from megalite.data.tokenizer import tokenizer_files, with_files_in
from megalite.data.tokenizer.huggingface import HF_FILES
from megalite.errors import UserError
from megalite.hf.config_in import HFModel, read_config
from megalite.hf.families import EMBEDDING
from megalite.hf.files import check_unused, fetch, filling, read_json
from megalite.hf.tensors import THEIR_HEAD, Link, links, shape_problems
from megalite.hf.tokenizer_in import import_tokenizer
from megalite.hf.weights import Weights


def import_model(
    name: str, root: Path, *, shard_bytes: int, with_tokenizer: bool, report: Callable[[str], None]
) -> None:
    check_unused("--save", root)
    source = fetch(name, HF_FILES)
    if not (source / "config.json").is_file():
        raise UserError(f"--from-hf {name} has no config.json")
    model = read_config(read_json(source / "config.json"))  # before any weight is downloaded
    weights = Weights(name, model.family)
    wanted = links(model, weights.shapes)
    _check_weights(model, weights, wanted)
    widest = max((dtype for dtype in weights.dtypes.values() if dtype), key=lambda dtype: dtype.itemsize)

    def make(name: str) -> Tensor:
        link = wanted[name]
        if not link.theirs:
            return torch.zeros(link.shape, dtype=widest)
        return link.join([weights.read(theirs) for theirs in link.theirs])

    with filling("--save", root, last=[checkpoint_path(root, 0).name, TRACKER]) as draft:
        tokenizer, identity = import_tokenizer(source, model, draft, root, report, wanted=with_tokenizer)
        carried = tokenizer_files(with_files_in(tokenizer, draft / TOKENIZER_FOLDER))
        flags = dataclasses.asdict(model.config) | dataclasses.asdict(tokenizer)
        run = RunMetadata(
            flags=flags | {"seq_length": model.config.max_position_embeddings},
            vocab_size=model.vocab_size,
            tokenizer=identity,
            tokenizer_files=tokenizer_checksums(carried),
            schedule={},
            train_samples=0,
            progress=TrainState(),
            origin="huggingface",
        )
        sizes = {name: math.prod(link.shape) * widest.itemsize for name, link in wanted.items()}
        save_whole_tensors(draft, run, plan_shards(sizes, shard_bytes), make, carried)
    if any(not link.theirs for link in wanted.values()):
        report("the biases that this model lacks are zeros here, and will train: no flag leaves out just those")
    parameters = sum(math.prod(link.shape) for link in wanted.values())
    report(f"imported a {model.family.name} model of {parameters:,} parameters")
    report(f"train it with --load {root} --finetune --use-checkpoint-args")


def _check_weights(model: HFModel, weights: Weights, wanted: dict[str, Link]) -> None:
    problems = []
    if odd := [name for name, dtype in weights.dtypes.items() if dtype is None]:
        problems.append(f"{len(odd)} tensors, such as {odd[0]}, are quantised; convert the model's unquantised weights")
    elif THEIR_HEAD in weights.shapes and not model.config.untie_embeddings_and_output_weights:
        (embedding,) = wanted[f"{EMBEDDING}.weight"].theirs  # a tied matrix is stored under either name, or both
        if embedding not in weights.shapes:
            weights.rename(THEIR_HEAD, embedding)
        else:
            if not torch.equal(weights.read(THEIR_HEAD), weights.read(embedding)):
                problems.append(
                    f"config.json ties {THEIR_HEAD} to {embedding}, but they differ; "
                    "to keep both, set tie_word_embeddings to false"
                )
            weights.drop(THEIR_HEAD)
    expected = {name: shape for link in wanted.values() for name, shape in link.their_shapes.items()}
    refuse([*problems, *shape_problems(weights.shapes, expected, "config.json")])
