"""What `megalite eval` does on each rank: load a checkpoint's weights, score whole sets, and report."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megalite.checkpoint.compatibility import check_stock_gpt
from megalite.checkpoint.format import Checkpoint
from megalite.checkpoint.load import load_checkpoint
from megalite.checkpoint.resume import ResumeSource, resolve_job
from megalite.config.data import BOUNDARY_FIELDS
from megalite.config.flags import flag_name
from megalite.config.job import Config
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.mpu import MPU
from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.data.collator import Collator
from megalite.data.dataloader import BatchLoader, check_same_data
from megalite.data.splits import VALID, Corpora, Split, short_names
from megalite.data.tokenizer import NULL_NAME, Tokenizer
from megalite.data.whole_corpus import predicted_documents, whole_dataset
from megalite.errors import UserError
from megalite.fs import AtomicWrite, nearest_existing
from megalite.model.setup import Setup
from megalite.streams import print_line
from megalite.training.evaluation import Evaluation, framed, perplexity
from megalite.training.recipe import Recipe
from megalite.training.startup import build_model
from megalite.training.trainer import Trainer

RESULTS_VERSION = 1
_MICROBATCHES = 32  # in one pass of the pipeline, which they keep full


def score_checkpoint(checkpoint: Checkpoint, config: Config, mpu: MPU, json_path: str | None) -> None:
    report = print_line if mpu.rank == 0 else lambda line: None
    world = mpu.world
    _check_same_checkpoint(checkpoint, world)
    if json_path:
        all_ranks_or_raise(world, lambda: None if mpu.rank else _check_writable(Path(json_path)))
    check_stock_gpt(checkpoint, report, allow_mismatch=config.checkpoint.allow_model_mismatch)
    source = ResumeSource(checkpoint, str(checkpoint.path), resumes=False, damaged={})
    notes: list[str] = []
    job = resolve_job(config, source, notes.append, own_data=False, world=world)
    tokenizer = job.tokenizer
    assert tokenizer is not None
    if job.vocab_size != checkpoint.run.vocab_size or checkpoint.run.tokenizer not in ("", tokenizer.identity):
        raise UserError(f"{checkpoint.path} was trained with another tokenizer; leave out the tokenizer's flags")
    for note in notes:
        report(note)
    config = job.config.with_flags(eval_global_batch_size=_MICROBATCHES * job.config.global_batch_size)

    corpora = Corpora(config.data, tokenizer, (0, 1, 0), job.vocab_size, report, dry=True)
    check_same_data(corpora, world)
    entries = corpora.splits[VALID].by_entry()
    names: Sequence[str] = short_names(corpora.splits[VALID].entries)
    if config.run.validation_set_names:
        names = config.run.set_names(len(entries))
    datasets = [whole_dataset(entry, job.vocab_size) for entry in entries]

    setup = Setup(config, mpu, tokenizer, job.vocab_size)
    model, objective = build_model(setup, Recipe(), config.run.seed)
    trainer = Trainer(config, mpu, setup.kernels, model, objective, LRScheduler.of(config))
    load_checkpoint(checkpoint, trainer.store, ["weight"], world)
    report(f"scoring {checkpoint.path} in {config.compute.precision}, in samples of {config.data.seq_length:,} tokens")

    iteration = checkpoint.run.progress.iteration
    collate = Collator(config, tokenizer, job.vocab_size, mpu.row.index)
    results = []
    for name, entry, dataset in zip(names, entries, datasets, strict=True):
        loader = BatchLoader(dataset, collate, config, mpu)
        sums = trainer.evaluate(loader.load_range(range(len(dataset))))
        loader.close()
        loss = sums.means["lm loss"]
        if not sums.tokens or not math.isfinite(loss):
            raise UserError(f"the loss on {name} is {loss}" if sums.tokens else f"no token of {name} has a loss")
        size = _text_bytes(entry, tokenizer, world)
        bits_per_byte = loss * sums.tokens / math.log(2) / size if size else None
        line = Evaluation(sums, set_name=name if len(names) > 1 else None).line(f"iteration {iteration}")
        line += f"bits per byte: {bits_per_byte:.6f} | " if bits_per_byte else ""
        report(framed(f"{line}tokens: {sums.tokens:.0f} | "))
        result = {"name": name, "path": entry.entries[0], "loss": loss, "perplexity": perplexity(loss)}
        results.append(result | {"bits_per_byte": bits_per_byte, "tokens": round(sums.tokens), "bytes": size})
    trainer.store.synchronize()

    if json_path and mpu.rank == 0:
        content = {"version": RESULTS_VERSION, "checkpoint": str(checkpoint.path), "iteration": iteration}
        content |= {"seq_length": config.data.seq_length, "precision": config.compute.precision}
        content |= {"boundary_flags": [flag_name(name) for name in BOUNDARY_FIELDS if getattr(config.data, name)]}
        content |= {"sets": results}
        _write_json(Path(json_path), content)


def _check_same_checkpoint(checkpoint: Checkpoint, world: Group) -> None:
    if len(set(world.gather_json(checkpoint.path.name))) > 1:
        raise UserError("the run has saved while the ranks were starting; give one of its iter_N folders as --load")


def _text_bytes(split: Split, tokenizer: Tokenizer, world: Group) -> int | None:
    """Return the UTF-8 size of the predicted text, without special tokens. Each rank decodes some documents."""
    if tokenizer.name == NULL_NAME:
        return None
    masking_id = tokenizer.eod if split.config.eod_mask_loss else None
    size = 0
    for corpus_slice in split.slices:
        count = len(corpus_slice.documents)
        own = slice(count * world.index // world.size, count * (world.index + 1) // world.size)
        size += sum(_utf8_size(tokenizer.decode(ids)) for ids in predicted_documents(corpus_slice, own, masking_id))
    return sum(world.gather_json(size))


def _utf8_size(text: str) -> int:
    """A document's first token may end within a character. Each byte that is left of that decodes to U+FFFD."""
    rest = text.lstrip("\ufffd")
    return len(text) - len(rest) + len(rest.encode())


def _check_writable(path: Path) -> None:
    nearest = nearest_existing(path.parent)
    if path.is_dir() or not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"--json {path} is not a file that can be written")


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with AtomicWrite() as staging:
        staging.create(path).write(json.dumps(content, indent=1).encode() + b"\n")
