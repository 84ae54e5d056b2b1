"""--dry-run: what start-up would check and do, in one process that writes nothing."""

from collections.abc import Callable, Iterable, Sequence

import torch

from megalite import launcher_env
from megalite.checkpoint.modifications import modifications, union
from megalite.checkpoint.resume import ResolvedJob, find_resume_source
from megalite.config.job import Config
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU
from megalite.core.pipeline.partition import describe_stages, make_stages
from megalite.core.sharding import find_params
from megalite.core.units import Model, Objective, Unit, unit_names
from megalite.data.builder import describe_data
from megalite.model.setup import Setup
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.training.restore import check_model, check_optimizer, check_remaining_schedule, check_save_folder
from megalite.training.startup import build_model, resolve_and_report

# The planner's lines, from a job, its vocabulary's size, and its units unless they are those of the flags' GPT.
DescribeMemory = Callable[[Config, int, Sequence[Unit] | None], Iterable[str]]


def dry_run(config: Config, recipe: Recipe, describe_memory: DescribeMemory) -> None:
    if launcher_env.rank():
        return
    job = resolve_and_report(config, find_resume_source(config.checkpoint, warn=print_line), recipe, print_line)
    config, run = job.config, job.config.run
    check_optimizer(job, print_line)
    check_remaining_schedule(job, print_line)
    check_save_folder(job, print_line, dry=True)
    model, objective = _build_model(job, recipe, rank=0)
    units, changes = [*model.units, objective], modifications(model, objective)
    if recipe != Recipe() and config.world_size > 1:
        changes = union([changes, modifications(*_build_model(job, recipe, rank=config.world_size - 1))])
    check_model(job, changes, objective, print_line)
    stages = make_stages(config, units)

    print_line(
        f"layout: {layout_of(config)} on {config.world_size:,} ranks, ZeRO stage {config.parallel.sharding_stage}"
    )
    if config.parallel.pipeline_model_parallel_size > 1:
        print_line(describe_stages(config, stages))
    print_line(f"model: {_parameter_count(units):,} parameters in {config.compute.precision}")
    print_line(
        f"batch: {config.global_batch_size:,} samples = {run.micro_batch_size} in a microbatch x {config.microbatches} "
        f"microbatches x {config.data_parallel_size} data ranks = "
        f"{config.global_batch_size * config.data.seq_length:,} tokens"
    )
    if len((ramp := config.batch_sizes).sizes) > 1:
        print_line(f"  from {ramp.sizes[0]:,} samples to {ramp.sizes[-1]:,} after {ramp.starts[-1]:,} samples")
    samples = ramp.samples_after(config.train_iters)
    print_line(f"run: {config.train_iters:,} steps, {samples:,} samples, {samples * config.data.seq_length:,} tokens")
    if job.resumed and job.source:
        print_line(f"start: {job.source.checkpoint.path}, at step {job.resumed.progress.iteration:,}")
    else:
        print_line(
            f"start: {f'the weights of {job.source.checkpoint.path}' if job.source else 'random weights'}, at step 0"
        )
    if recipe.dataset is None and job.tokenizer:
        describe_data(config, job.tokenizer, job.vocab_size, job.resumed, print_line)
    for note in config.data.notes_for_own_dataset() if recipe.dataset else ():
        print_line(note)
    is_gpt = (recipe.model, recipe.objective) == (Recipe().model, Recipe().objective)
    for line in describe_memory(config, job.vocab_size, None if is_gpt else units):
        print_line(line)
    print_line("the dry run passed")


def _build_model(job: ResolvedJob, recipe: Recipe, rank: int) -> tuple[Model, Objective]:
    """The parallel layers are built without storage."""
    config = job.config.with_flags(no_compile=True)
    mpu = MPU(layout_of(config), rank, torch.device("cpu"), detached=True)
    setup = Setup(config, mpu, job.tokenizer, job.vocab_size)
    return build_model(setup, recipe, config.run.seed)


def _parameter_count(units: list[Unit]) -> int:
    specs = {spec for own in find_params(list(zip(unit_names(units), units, strict=True))) for _, _, spec in own}
    return sum(spec.box.numel for spec in specs)
