"""What `megalite inspect` prints of a checkpoint: a summary, or the text that a step trained on. Nothing is written."""

import dataclasses
import functools
import math
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megalite.checkpoint.folder import find_checkpoint
from megalite.checkpoint.format import Checkpoint, RunMetadata
from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.reproduce import describe_software, flag_words, flags_to_repeat, parent_words
from megalite.checkpoint.tokenizer import stored_tokenizer_flags
from megalite.config.data import SOURCE_FIELDS, DataConfig, TokenizerConfig, parse_blend
from megalite.config.flags import build
from megalite.config.job import SECTIONS, Config
from megalite.config.model import ModelConfig
from megalite.data.builder import DatasetBuilder
from megalite.data.gpt_dataset import Corpus, MockCorpus, annotated
from megalite.data.index_cache import BuildProgress, IndexCache
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.inspection import decode_with_eod
from megalite.data.open_files import OpenFiles
from megalite.data.plan import DataRecord, SampleStream
from megalite.data.resume import batch_sizes_from_flags, config_from_checkpoint, dataloader_flags, plan_from_flags
from megalite.data.sampler import Sampler
from megalite.data.splits import Corpora, find_shards
from megalite.data.tokenizer import build_tokenizer
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import UserError

_LAYOUT = ("world_size", "tensor_model_parallel_size", "pipeline_model_parallel_size")
_BATCH = ("micro_batch_size", "global_batch_size", "rampup_batch_size", "step_batch_size_schedule", "seq_length")
_TOKENIZER = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size")


def open_latest_checkpoint(folder: Path) -> Checkpoint:
    path = find_checkpoint(folder)
    if path:
        return open_checkpoint(path)
    datasets = sorted(folder.glob("*.idx"))
    hint = f"; for a dataset, give its prefix, as in {datasets[0].with_suffix('')}" if datasets else ""
    raise UserError(f"{folder} holds no checkpoint{hint}")


def describe_checkpoint(checkpoint: Checkpoint) -> Iterator[str]:
    run = checkpoint.run
    progress = run.progress
    parameters = sum(math.prod(shape) for shape in checkpoint.shapes.values())
    model = build(ModelConfig, run.flags)
    non_default = [field.name for field in dataclasses.fields(model) if getattr(model, field.name) != field.default]
    yield f"checkpoint: {checkpoint.path}"
    yield f"origin: {run.origin}"
    yield f"iteration: {progress.iteration:,}"
    yield f"model: {_as_flags(run, non_default)}"
    yield f"parameters: {parameters:,} in {len(checkpoint.shapes):,} tensors, with a vocabulary of {run.vocab_size:,}"
    yield f"states: {', '.join(checkpoint.states)}"
    yield f"tokenizer: {_as_flags(run, _TOKENIZER)}"
    if run.origin == "huggingface":
        return
    yield f"software: {describe_software(run.software)}"
    if run.parent:
        yield f"began with: {shlex.join(parent_words(run))}"
    for path, share in run.averaged.items():
        yield f"average: {share:.4g} of {path}"
    yield f"layout: {_as_flags(run, _LAYOUT)}"
    yield f"batch: {_as_flags(run, _BATCH)}"
    loss_scale = f", loss scale {progress.loss_scale.value:g}" if progress.loss_scale else ""
    yield (
        f"progress: {progress.consumed_train_samples:,} of {run.train_samples:,} training samples, "
        f"{progress.consumed_valid_samples:,} validation samples, {progress.updates:,} updates{loss_scale}"
    )
    yield f"tokens: {run.consumed_tokens:,}"
    yield f"data: {_as_flags(run, (*SOURCE_FIELDS, 'split', 'seed', 'dataloader_type'))}"
    if run.data:
        plan = DataRecord.from_json(run.data).plans[0]
        for phase in plan.phases:
            blend = zip(phase.shares, phase.members, strict=True)
            names = (f"{share:.4g} {plan.streams[member].prefix}" for share, member in blend)
            order = f" ({dataloader_flags(phase.cycle)})" if phase.cycle else ""
            yield f"  from sample {phase.start:,}: {', '.join(names) or 'a dataset function'}{order}"


def describe_flags(checkpoint: Checkpoint) -> str:
    """Return the flags that start the checkpoint's run again, quoted for a shell. Warnings go to stderr."""
    run = checkpoint.run
    if run.origin == "huggingface" or run.averaged:
        raise UserError(f"{checkpoint.path} is an import or an average, so no flags train it")
    warnings = [f"the run had {flag}, which megalite does not have" for flag in checkpoint.unsupported]
    if run.flags_changed_at:
        steps = ", ".join(f"{step:,}" for step in run.flags_changed_at)
        warnings.append(f"the run was resumed with other flags after step {steps}; these are its last")
    if run.modifications or run.update_rules:
        warnings.append(
            f"these flags are for the run's own script, {run.software.get('script', 'which is not recorded')}"
        )
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    return shlex.join(flags_to_repeat(run))


def describe_step(
    checkpoint: Checkpoint, step: int, tokenizer_flags: Mapping[str, Any], paths: Sequence[str], cache: str | None
) -> Iterator[str]:
    """Yield the samples of a step as text, also of a step still to come. `paths` are where the corpora are now."""
    run = checkpoint.run
    if run.origin == "huggingface" or not (run.data or any(run.flags.get(name) for name in SOURCE_FIELDS)):
        raise UserError(f"{checkpoint.path} records no training data")
    if run.data and not DataRecord.from_json(run.data).plans[0].streams:
        raise UserError(f"{checkpoint.path} was trained on a dataset function, which only its script can read")
    flags = stored_tokenizer_flags(checkpoint, tokenizer_flags) | dict(tokenizer_flags)
    tokenizer = build_tokenizer(build(TokenizerConfig, flags))
    if run.tokenizer and run.tokenizer != tokenizer.identity:
        yield f"warning: the checkpoint was trained with another tokenizer than {tokenizer.name}"
    record = DataRecord.from_json(run.data) if run.data else _record_from_flags(run, tokenizer, paths)
    samples = record.samples_of_step(step)
    if samples is None:
        raise UserError(f"--step {step}: the batch size had changed before this checkpoint, which does not say when")
    plan = record.plans[0].up_to(samples.start)
    if not plan.phases or not plan.phases[-1].members:
        raise UserError(f"--step {step}: the checkpoint does not record which corpora that step read")
    if samples.stop > max(run.train_samples, run.progress.consumed_train_samples):
        raise UserError(f"--step {step} lies beyond the end of the run, which has {run.train_samples:,} samples")

    phases = [phase for phase in record.plans[0].phases_from(samples.start) if phase.start < samples.stop]
    corpora = _find_corpora([plan.streams[member] for member in phases[0].members], paths, tokenizer)
    progress = BuildProgress(functools.partial(print, file=sys.stderr))
    indices = IndexCache(cache or run.flags.get("data_cache_path"), print, read_only=True, progress=progress)
    builder = DatasetBuilder(run.vocab_size, indices)
    sampler = Sampler(phases, [builder.build(plan, phase, corpora) for phase in phases], samples.stop)
    heading = f"step {step:,}: samples {samples.start:,} to {samples.stop - 1:,}"
    if step > run.progress.iteration:
        heading += " (after this checkpoint; right if the data has not changed since)"
    if run.flags.get("fim_data"):
        heading += ", before fill-in-the-middle"
    yield heading
    for position in samples:
        dataset, index = sampler.find(position)
        gpt_dataset, item = dataset.locate(index)
        documents, _ = gpt_dataset.read_documents(item)
        yield f"\n--- sample {position:,}, starting in {gpt_dataset.corpus.locate(documents[0])}"
        yield decode_with_eod(annotated(gpt_dataset[item]).tokens, tokenizer)


def _record_from_flags(run: RunMetadata, tokenizer: Tokenizer, paths: Sequence[str]) -> DataRecord:
    """Work out the sample order of a checkpoint that stores none, such as Megatron's."""
    flags = {name: value for name, value in run.flags.items() if value is not None}
    sections = {name: build(section, flags) for name, section in SECTIONS.items()}
    earlier = config_from_checkpoint(run, Config(**sections, world_size=flags.get("world_size", 1)))
    data = DataConfig(seq_length=earlier.data.seq_length, train_data_path=tuple(paths)) if paths else earlier.data
    data = dataclasses.replace(data, allow_tokenizer_mismatch=True)
    try:
        corpora = Corpora(data, tokenizer, (1, 0, 0), run.vocab_size, lambda line: None, dry=True)
    except UserError as error:
        raise UserError(f"{error}\nif they have moved, list them in their old order after --data-path") from None
    return DataRecord((plan_from_flags(earlier, 0, corpora),), batch_sizes_from_flags(run, earlier))


def _find_corpora(streams: Sequence[SampleStream], paths: Sequence[str], tokenizer: Tokenizer) -> dict[str, Corpus]:
    """Find each corpus by the fingerprint of its content: among `paths`, or where the run last read it."""
    try:
        entries, _ = parse_blend(paths)
    except ValueError as error:
        raise UserError(f"--data-path: {error}") from None
    files = OpenFiles(2 * len(streams))
    given = [IndexedDataset(prefix, files) for entry in entries for prefix in find_shards(entry)]
    found: dict[str, Corpus] = {dataset.fingerprint: dataset for dataset in given}
    for stream in streams:
        if stream.content == MockCorpus.fingerprint:
            found[stream.content] = MockCorpus(tokenizer.vocab_size, tokenizer.eod)
        elif stream.content not in found:
            with suppress(UserError):
                dataset = IndexedDataset(stream.prefix, files)
                found.setdefault(dataset.fingerprint, dataset)
    lost = [stream.prefix for stream in streams if stream.content not in found]
    if lost:
        raise UserError(f"what the run read at {', '.join(lost)} is no longer there; give its place with --data-path")
    return found


def _as_flags(run: RunMetadata, names: Sequence[str]) -> str:
    """Return stored flags as they would stand on a command line."""
    return " ".join(flag_words(run.flags, names, with_defaults=True)) or "not recorded"
