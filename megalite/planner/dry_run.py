"""--dry-run: what start-up would check and do, in one process that writes nothing."""

from collections.abc import Iterator, Sequence

import torch

from megalite import launcher_env
from megalite.checkpoint.modifications import modifications, union
from megalite.checkpoint.resume import ResolvedJob, find_resume_source
from megalite.config.job import Config
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU
from megalite.core.optimizer.param_groups import ScriptRuleOf, param_groups, script_rule_names
from megalite.core.pipeline.partition import describe_stages, make_stages
from megalite.core.sharding import count_parameters
from megalite.core.train_state import TrainState
from megalite.core.units import Unit, all_specs
from megalite.data.builder import describe_data
from megalite.errors import UserError
from megalite.model.setup import Setup
from megalite.planner.disk import checkpoint_disk
from megalite.planner.hardware import GIB, Cluster
from megalite.planner.predictor import Predictor
from megalite.planner.report import describe_memory
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.training.restore import (
    check_model,
    check_optimizer,
    check_parameters,
    check_rereading,
    check_save_folder,
)
from megalite.training.scheduling import check_remaining_schedule
from megalite.training.startup import build_model, resolve_and_report


def dry_run(config: Config, recipe: Recipe) -> None:
    if launcher_env.rank():
        return
    job = resolve_and_report(config, find_resume_source(config.checkpoint, warn=print_line), recipe, print_line)
    config = job.config
    check_optimizer(job, print_line)
    check_remaining_schedule(job, print_line)
    check_save_folder(job, print_line, dry=True)
    setup = _setup(job, rank=0)
    model, objective = build_model(setup, recipe, config.run.seed)
    changes = modifications(model, objective)
    if recipe != Recipe() and config.world_size > 1:
        on_last_rank = build_model(_setup(job, rank=config.world_size - 1), recipe, config.run.seed)
        changes = union([changes, modifications(*on_last_rank)])
    units = [*model.units, objective]
    specs = all_specs(units)
    check_parameters(job, specs, print_line)
    script_rule_of = recipe.script_rules(setup)
    rules = script_rule_names(specs, script_rule_of)
    check_model(job, changes, rules, objective, print_line)

    for line in _describe_job(job, units):
        print_line(line)
    if recipe.dataset:
        for note in config.data.notes_for_own_dataset():
            print_line(note)
    elif job.tokenizer:
        record = describe_data(job.data_config, job.tokenizer, job.vocab_size, job.resumed, print_line)
        check_rereading(job, record.to_json(), print_line)
    is_gpt = recipe == Recipe(dataset=recipe.dataset, update_rule=recipe.update_rule)
    disk = None
    if config.checkpoint.save and not config.run.skip_train:
        disk = checkpoint_disk(job, specs, param_groups(config, script_rule_of), _steps_left(job))
        print_line(disk.describe())
    _check_memory(job, None if is_gpt else units, script_rule_of)
    if disk and not disk.fits:  # no error, since the disk may have room by then
        print_line(f"the job can start, but its checkpoints will not fit in {config.checkpoint.save}")
    else:
        print_line("the dry run passed")


def _steps_left(job: ResolvedJob) -> range:
    progress = job.resumed.progress if job.resumed else TrainState()
    last = job.config.last_iteration(progress.iteration, progress.consumed_train_samples)
    return range(progress.iteration + 1, max(last, progress.iteration) + 1)


def _setup(job: ResolvedJob, rank: int) -> Setup:
    """Return what that rank would build its model from. The parallel layers get no storage."""
    config = job.config.with_flags(no_compile=True)
    mpu = MPU(layout_of(config), rank, torch.device("cpu"), detached=True)
    return Setup(config, mpu, job.tokenizer, job.vocab_size)


def _describe_job(job: ResolvedJob, units: Sequence[Unit]) -> Iterator[str]:
    config = job.config
    seq_length = config.data.seq_length
    stages = make_stages(config, units)
    yield f"layout: {layout_of(config)} on {config.world_size:,} ranks, ZeRO stage {config.parallel.sharding_stage}"
    if config.parallel.pipeline_model_parallel_size > 1:
        yield describe_stages(config, stages)
    yield f"model: {count_parameters(all_specs(units)):,} parameters in {config.compute.precision}"
    yield (
        f"batch: {config.global_batch_size:,} samples = {config.run.micro_batch_size} in a microbatch x "
        f"{config.microbatches} microbatches x {config.data_parallel_size} DP ranks = "
        f"{config.global_batch_size * seq_length:,} tokens"
    )
    ramp = config.batch_sizes
    if len(ramp.sizes) > 1:
        yield f"  from {ramp.sizes[0]:,} samples to {ramp.sizes[-1]:,} after {ramp.starts[-1]:,} samples"
    steps = _steps_left(job)
    consumed = job.resumed.progress.consumed_train_samples if job.resumed else 0
    earlier_tokens = job.resumed.consumed_tokens if job.resumed else 0  # perhaps at another sequence length
    samples = ramp.samples_after(len(steps), consumed)
    tokens = earlier_tokens + (samples - consumed) * seq_length
    yield f"run: {steps.stop - 1:,} steps, {samples:,} samples, {tokens:,} tokens"
    if job.source and job.resumed:
        origin = f"{'a branch from ' if job.branches else ''}{job.source.checkpoint.path}"
        yield f"start: {origin}, at step {steps.start - 1:,}, after {earlier_tokens:,} tokens"
    elif job.source:
        yield f"start: the weights of {job.source.checkpoint.path}, at step 0"
    else:
        yield "start: random weights, at step 0"


def _check_memory(job: ResolvedJob, custom_units: Sequence[Unit] | None, script_rule_of: ScriptRuleOf | None) -> None:
    cluster = Cluster.of(job.config.run.gpu_type)
    prediction = Predictor(cluster, job.vocab_size, custom_units, script_rule_of)(job.config)
    if custom_units:
        print_line(f"memory: at least {describe_memory(prediction)}")
        print_line("  activations are not counted, since those of a model or objective of your own depend on its data")
    else:
        print_line(f"memory: {describe_memory(prediction)}")
    if not prediction.fits_gpu:
        advice = "shard more" if custom_units else "`megalite plan` finds layouts that do"
        usable = f"{cluster.usable_memory / GIB:.0f} GiB"
        raise UserError(f"this will not fit --gpu-type {cluster.name}, which has {usable} for tensors; {advice}")
    if not prediction.fits:
        raise UserError(f"offload needs more than the {cluster.host_memory / GIB:.0f} GiB a GPU that such hosts have")
