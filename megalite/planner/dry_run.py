"""--dry-run: what start-up would check and do, in one process that writes nothing."""

from collections.abc import Iterator, Sequence

import torch

from megalite import launcher_env
from megalite.checkpoint.modifications import modifications, union
from megalite.checkpoint.resume import ResolvedJob, find_resume_source
from megalite.config.job import Config
from megalite.core.layout import layout_of
from megalite.core.mpu import MPU
from megalite.core.optimizer.param_groups import ScriptRuleOf, check_param_patterns, script_rule_names
from megalite.core.pipeline.partition import describe_stages, make_stages
from megalite.core.sharding import count_parameters
from megalite.core.units import Unit, all_specs
from megalite.data.builder import describe_data
from megalite.model.setup import Setup
from megalite.planner.hardware import GIB, Cluster
from megalite.planner.predictor import Predictor
from megalite.planner.report import describe_memory
from megalite.streams import print_line
from megalite.training.recipe import Recipe
from megalite.training.restore import (
    check_model,
    check_optimizer,
    check_remaining_schedule,
    check_rereading,
    check_save_folder,
)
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
    check_param_patterns(config, all_specs(units), print_line)
    script_rule_of = recipe.script_rules(setup)
    rules = script_rule_names(all_specs(units), script_rule_of)
    check_model(job, changes, rules, objective, print_line)

    for line in _describe_job(job, units):
        print_line(line)
    if recipe.dataset:
        for note in config.data.notes_for_own_dataset():
            print_line(note)
    elif job.tokenizer:
        record = describe_data(config, job.tokenizer, job.vocab_size, job.resumed, print_line)
        check_rereading(job, record.to_json(), print_line)
    is_gpt = recipe == Recipe(dataset=recipe.dataset, update_rule=recipe.update_rule)
    for line in _describe_fit(job, None if is_gpt else units, script_rule_of):
        print_line(line)
    print_line("the dry run passed")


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
    samples = ramp.samples_after(config.train_iters)
    yield f"run: {config.train_iters:,} steps, {samples:,} samples, {samples * seq_length:,} tokens"
    if job.source and job.resumed:
        yield f"start: {job.source.checkpoint.path}, at step {job.resumed.progress.iteration:,}"
    elif job.source:
        yield f"start: the weights of {job.source.checkpoint.path}, at step 0"
    else:
        yield "start: random weights, at step 0"


def _describe_fit(
    job: ResolvedJob, custom_units: Sequence[Unit] | None, script_rule_of: ScriptRuleOf | None
) -> Iterator[str]:
    cluster = Cluster.of(job.config.run.gpu_type)
    prediction = Predictor(cluster, job.vocab_size, custom_units, script_rule_of)(job.config)
    if custom_units:
        yield f"memory: at least {describe_memory(prediction)}"
        yield "  activations are not counted, since those of a model or objective of your own depend on its data"
    else:
        yield f"memory: {describe_memory(prediction)}"
    if not prediction.fits_gpu:
        advice = "shard more" if custom_units else "`megalite plan` finds layouts that do"
        usable = f"{cluster.usable_memory / GIB:.0f} GiB"
        yield f"warning: this will not fit --gpu-type {cluster.name}, which has {usable} for tensors; {advice}"
    elif not prediction.fits:
        yield f"warning: offload needs more than the {cluster.host_memory / GIB:.0f} GiB a GPU that such hosts have"
