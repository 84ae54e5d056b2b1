"""Start-up: from checked flags to a trainer with weights, and its data."""

import gc
import inspect
import shlex
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from megalite.checkpoint.modifications import modifications, union
from megalite.checkpoint.reproduce import describe_software, resolved_flags, software
from megalite.checkpoint.resume import ResolvedJob, ResumeSource, agree_on_resume_source, resolve_job
from megalite.checkpoint.save import CheckpointSaver
from megalite.cluster.device import device_name, device_notices
from megalite.config.flags import flag_name
from megalite.config.job import FIELDS, Config
from megalite.config.megatron_flags import megatron_differences
from megalite.core.comm import Group, all_ranks_or_raise
from megalite.core.kernels.attention_choice import attention_kinds
from megalite.core.kernels.backends import Kernels, keep_freed_memory
from megalite.core.kernels.fp8 import check_fp8_support
from megalite.core.mpu import MPU
from megalite.core.optimizer.param_groups import script_rule_names
from megalite.core.pipeline.partition import describe_stages
from megalite.core.sharding import count_parameters
from megalite.core.tensor_parallel.norm import Norm
from megalite.core.units import Model, Objective, Unit, all_specs
from megalite.data.dataloader import JobData, open_data
from megalite.errors import CorruptCheckpointError, Report, UserError, some_of
from megalite.model.attention import DotProductAttention
from megalite.model.gpt import NextTokenLoss
from megalite.model.inputs import Dropout
from megalite.model.setup import Setup
from megalite.streams import print_line
from megalite.training import restore
from megalite.training.fp8 import describe_fp8, enable_fp8
from megalite.training.recipe import Recipe
from megalite.training.scheduling import check_remaining_schedule, scheduler_of
from megalite.training.trainer import Trainer

_HEAD_FLAGS = ("logit_multiplier", "final_logit_softcapping", "z_loss_weight", "mup_output_mult")


@dataclass(frozen=True, kw_only=True)
class Session:
    """Everything that one rank needs to train."""

    job: ResolvedJob
    trainer: Trainer
    kernels: Kernels
    data: JobData
    saver: CheckpointSaver
    modifications: list[str]  # by which a script's model differs from the stock GPT
    update_rules: dict[str, str]  # parameter -> the class of the script's rule
    report: Report  # prints on the first rank

    def save(self) -> None:
        """Start a save. Without --async-save, it is committed on return."""
        self.data.check_files(self.trainer.mpu.world, self.report)
        self.saver.start(
            self.trainer.progress,
            optimizer_states=self.trainer.store.optimizer_states,
            schedule=asdict(self.trainer.scheduler),
            modifications=self.modifications,
            update_rules=self.update_rules,
            data=self.data.record,
        )

    def close(self) -> None:
        self.saver.close()
        self.trainer.store.synchronize()
        self.data.close()


def start(config: Config, mpu: MPU, recipe: Recipe, *, quiet: bool = False) -> Session:
    """Set up this rank. If a checkpoint proves damaged, all ranks begin again from the one before it."""
    report = print_line if mpu.rank == 0 and not quiet else lambda line: None
    damaged: dict[str, str] = {}
    while True:
        source = agree_on_resume_source(config.checkpoint, mpu.world, damaged, report)
        try:
            return _start_from(source, config, mpu, recipe, report, quiet)
        except CorruptCheckpointError as error:
            assert source is not None
            damaged = {**source.damaged, str(source.checkpoint.path): str(error)}
        gc.collect()  # the device may have no room for two trainers


def _start_from(
    source: ResumeSource | None, config: Config, mpu: MPU, recipe: Recipe, report: Report, quiet: bool
) -> Session:
    """The data and the folders are looked at before the model is given memory."""
    job = resolve_and_report(config, source, recipe, report, mpu.world)
    config = job.config
    scheduler = scheduler_of(job)
    restore.check_optimizer(job, report)
    check_remaining_schedule(job, report)
    all_ranks_or_raise(mpu.world, lambda: None if mpu.rank else restore.check_save_folder(job, report))
    setup = Setup(config, mpu, job.tokenizer, job.vocab_size)
    if config.compute.fp8_format and not config.compute.emulate_fp8:  # before the data's indices, which may take hours
        all_ranks_or_raise(mpu.world, lambda: check_fp8_support(mpu.device))
    user_datasets = partial(recipe.dataset, setup) if recipe.dataset else None
    data = open_data(job.data_config, mpu, job.tokenizer, job.vocab_size, user_datasets, job.resumed, report)
    restore.check_rereading(job, data.record, report)

    if mpu.device.type == "cpu":
        keep_freed_memory()
    kernels = setup.kernels
    model, objective = build_model(setup, recipe, config.run.seed)
    local_changes = modifications(model, objective)
    restore.check_parameters(job, all_specs([*model.units, objective]), report)
    script_rule_of = recipe.script_rules(setup)
    trainer = Trainer(config, mpu, kernels, model, objective, scheduler, script_rule_of)
    changes = union(mpu.world.gather_json(local_changes))
    rules = script_rule_names(trainer.store.specs.values(), script_rule_of)
    if not quiet:
        _report_job(trainer, kernels, report)
    saver = CheckpointSaver(job, trainer.store, mpu.world, report)
    session = Session(
        job=job,
        trainer=trainer,
        kernels=kernels,
        data=data,
        saver=saver,
        modifications=changes,
        update_rules=rules,
        report=report,
    )
    try:
        restore.check_model(job, changes, rules, objective, report)
        restore.load_or_initialize(trainer, job, report)
    except CorruptCheckpointError:
        session.close()
        raise
    if config.checkpoint.save and not config.run.skip_train:
        saver.acquire_lease()  # last, so that a job that cannot start does not stop one that runs
    return session


def resolve_and_report(
    config: Config, source: ResumeSource | None, recipe: Recipe, report: Report, world: Group | None = None
) -> ResolvedJob:
    """Complete the flags from the checkpoint, and list the ignored ones and the differences from Megatron."""
    if config.flags_without_effect:
        report(f"flags with no effect here: {' '.join(config.flags_without_effect)}")
    job = resolve_job(config, source, report, own_data=recipe.dataset is not None, world=world)
    if world is None or world.index == 0:
        report(f"software: {describe_software(software())}")
    report(f"resolved flags: {shlex.join(resolved_flags(job.config))}")
    for line in describe_fp8(job.config):
        report(line)
    if recipe == Recipe():
        differences = megatron_differences(
            job.config,
            vocab_size=job.vocab_size,
            pad_id=job.tokenizer.pad if job.tokenizer else None,
            checkpoint_origin=source.checkpoint.run.origin if source else None,
            resumed=job.resumed is not None,
        )
        for difference in differences:
            report(f"unlike in Megatron: {difference}")
    return job


def build_model(setup: Setup, recipe: Recipe, seed: int) -> tuple[Model, Objective]:
    torch.manual_seed(seed)  # every rank builds every unit, so torch's own layers start alike everywhere
    model = recipe.model(setup)
    if not isinstance(model, Model) or not all(isinstance(unit, Unit) for unit in model.units):
        raise UserError("the model function must return a megalite.Model of megalite.Unit objects")
    for unit in model.units:
        _check_sublayers(unit)
    enable_fp8(model, setup.kernels)
    objective = recipe.objective(setup, model)
    if not isinstance(objective, Objective):
        raise UserError("the objective function must return a megalite.Objective")
    units = [*model.units, objective]
    if setup.model_config.mtp_num_layers and not _modules(units, NextTokenLoss):
        raise UserError("--mtp-num-layers needs megalite.next_token_loss as the objective, or within it")
    if setup.has_fp32_residual:
        for norm in _modules(units, Norm):
            norm.narrows = not norm.per_head  # a script's own `Norm` knows nothing of the flags
    if setup.mpu.rank == 0:
        for warning in _model_warnings(setup, units):
            print_line(f"warning: {warning}")
    return model, objective


def _modules(units: Sequence[Unit], *types: type) -> set[Any]:
    return {module for unit in units for module in unit.modules() if isinstance(module, types)}


def _model_warnings(setup: Setup, units: Sequence[Unit]) -> Iterator[str]:
    assigned = setup.assigned_flags()
    if "seed" in assigned:
        yield "an assignment to setup.flags.seed changes only the dropout masks; --seed changes the whole run"
    ignored = [flag_name(name) for name in assigned if name not in ("seed", "untie_embeddings_and_output_weights")]
    if ignored:
        yield f"megalite does not follow assignments to setup.flags; give {' '.join(ignored)} in argv"
    head_flags = [flag_name(name) for name in _HEAD_FLAGS if getattr(setup.model_config, name) != FIELDS[name].default]
    if head_flags and not _modules(units, NextTokenLoss):
        yield f"only megalite.next_token_loss applies {' '.join(head_flags)}, and this job has another objective"
    dropouts = _modules(units, Dropout, DotProductAttention)
    uses = Counter(dropout.masks.name for dropout in dropouts if dropout.masks.probability)
    repeated = sorted(name for name, count in uses.items() if count > 1)
    if repeated:
        yield f"dropout layers of one name have the same masks: {some_of(repeated)}; give each another name"


def _check_sublayers(unit: Unit) -> None:
    for name in unit.sublayer_names:
        try:
            inspect.signature(getattr(unit, name).forward).bind("x", "context")
        except (AttributeError, TypeError):
            raise UserError(f"{unit.name}.{name} must be a module with forward(x, context)") from None


def _report_job(trainer: Trainer, kernels: Kernels, report: Report) -> None:
    config = trainer.config
    mpu = trainer.mpu
    parameters = count_parameters(trainer.store.specs.values())
    micro_batch = config.run.micro_batch_size
    report(
        f"{parameters:,} parameters in {config.compute.precision} on {mpu.world.size} x {mpu.device.type}: "
        f"{mpu.layout}, ZeRO stage {config.parallel.sharding_stage}, "
        f"{config.microbatches} microbatches of {micro_batch} a step on each DP rank"
    )
    if mpu.pp.size > 1:
        report(describe_stages(config, trainer.stages))
    if "load_balancing_loss" in config.model.router_losses and config.model.num_experts:
        report(
            f"aux_loss balances each microbatch, so another layout is the same run at --micro-batch-size {micro_batch}"
        )
    _report_kernels(trainer, kernels, report)
    if config.model.attention_dropout and kernels.fused_attention_dropout:
        report("attention dropout masks depend on the layout; with --deterministic-mode they do not, at some cost")
    if "core_attn" in config.compute.recomputed_modules:
        report("attention scores are always recomputed; --recompute-modules mlp or full recomputation saves more")
    if trainer.objective.spans_data_ranks:
        joined = micro_batch * mpu.dp.size
        report(f"the objective joins {joined} samples; another layout is the same run if micro-batch x DP is {joined}")
    if mpu.dp.index == mpu.cp.index == 0:
        held = sum(entry.box.numel for bucket in trainer.store.buckets for entry in bucket.entries)
        place = (mpu.group("row", "tp").index, mpu.pp.index)
        print_line(f" > number of parameters on (tensor, pipeline) model parallel rank {place}: {held}")


def _report_kernels(trainer: Trainer, kernels: Kernels, report: Report) -> None:
    """All ranks call this. A package may be broken on one node alone, so differences from rank 0 are reported."""
    config = trainer.config
    mpu = trainer.mpu
    experts = bool(config.model.num_experts)
    chosen = kernels.describe(attention_kinds(config), experts=experts, compiled_adam=trainer.optimizer.is_compiled)
    lines = [f"device: {device_name(mpu.device)}"] if mpu.device.type == "cuda" else []
    lines += [f"kernels: {chosen}", *kernels.notices, *device_notices(mpu.device, config.parallel.distributed_backend)]
    hosts_of = defaultdict(set)
    for host, their_lines in mpu.world.gather_json([socket.gethostname(), lines]):
        for line in their_lines:
            hosts_of[line].add(host)
    for line, hosts in hosts_of.items():
        report(line if line in lines else f"but on {', '.join(sorted(hosts))}: {line}")
