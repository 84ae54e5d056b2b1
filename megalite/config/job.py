"""`Config`: all the flags of a training job, and the sizes that follow from several sections."""

import dataclasses
import functools
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from megalite.config.batch_sizes import BatchSizes
from megalite.config.data import DataConfig, FIMConfig, TokenizerConfig
from megalite.config.flags import freeze
from megalite.config.model import ModelConfig
from megalite.config.parallel import ComputeConfig, ParallelConfig
from megalite.config.param_patterns import ParamPatternConfig
from megalite.config.pipeline import Pipeline, PipelineConfig
from megalite.config.training import (
    CheckpointConfig,
    LoggingConfig,
    OptimizerConfig,
    ProfilingConfig,
    RunConfig,
    ScheduleConfig,
    VerifyConfig,
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A validated job. Checkpoints store its flags in the order of these sections and of their fields."""

    model: ModelConfig
    run: RunConfig
    optimizer: OptimizerConfig
    params: ParamPatternConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    pipeline: PipelineConfig
    compute: ComputeConfig
    data: DataConfig
    fim: FIMConfig
    tokenizer: TokenizerConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    profiling: ProfilingConfig
    verify: VerifyConfig
    world_size: int
    script_flags: tuple[tuple[str, Any], ...] = ()  # the script's own flags, as (dest, value)
    script_arguments: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # those flags' words
    flags_without_effect: tuple[str, ...] = ()  # as start-up prints them
    given: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # the fields that the command line set
    megatron_flags: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)  # given, and of no effect

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.parallel.model_parallel_size

    @property
    def pipeline_shape(self) -> Pipeline:
        return self.pipeline.shape(self.parallel.pipeline_model_parallel_size, self.model.num_layers)

    @property
    def shards_tokens(self) -> bool:
        """Whether some layer gives each TP rank an equal share of a microbatch's tokens."""
        has_replicated_linears = bool(self.model.num_experts) or self.model.multi_latent_attention
        return self.parallel.activation_sharding == "sequence" or has_replicated_linears

    @property
    def embedding_ranks(self) -> tuple[int, ...]:
        """The PP ranks that share the embedding, if multi-token prediction makes them other than the two ends."""
        stage_ranks = self.pipeline_shape.stage_ranks
        if len(stage_ranks) == 1 or not self.pipeline.mtp_before_last_stage:
            return ()
        ranks = {stage_ranks[0], stage_ranks[-2]}
        if not self.model.untie_embeddings_and_output_weights:
            ranks.add(stage_ranks[-1])
        return tuple(sorted(ranks)) if len(ranks) > 1 else ()

    @property
    def expert_grid(self) -> tuple[int, int]:
        """The EP size and the expert TP size. The latter defaults to the largest divisor of the TP size that fits."""
        parallel = self.parallel
        if not self.model.num_experts:
            return 1, 1
        ep = parallel.expert_model_parallel_size
        ranks_per_expert = self.world_size // (parallel.pipeline_model_parallel_size * parallel.dp_replicate_size * ep)
        default_etp = math.gcd(parallel.tensor_model_parallel_size, ranks_per_expert, self.model.expert_size)
        return ep, parallel.expert_tensor_parallel_size or default_etp

    @property
    def global_batch_size(self) -> int:
        """That of training after any ramp-up, and by default of evaluation. It converts iterations to samples."""
        run = self.run
        if run.step_batch_size_schedule is not None and not run.global_batch_size:
            return self.batch_sizes.sizes[-1]
        return run.global_batch_size or run.micro_batch_size * self.data_parallel_size

    @functools.cached_property
    def batch_sizes(self) -> BatchSizes:
        """The global batch size of each training step."""
        if self.run.step_batch_size_schedule is not None:
            return BatchSizes.steps(self.run.step_batch_size_schedule, self.data.seq_length)
        if self.run.rampup_batch_size:
            return BatchSizes.ramp(self.run.rampup_batch_size, self.global_batch_size)
        return BatchSizes.constant(self.global_batch_size)

    @property
    def microbatches(self) -> int:
        """The number of microbatches that each DP rank runs in a step of `global_batch_size`."""
        return self.global_batch_size // (self.run.micro_batch_size * self.data_parallel_size)

    @property
    def train_samples(self) -> int:
        """The run length that sizes the data and the LR schedule. With a ramp-up, --train-iters consumes fewer."""
        return self.run.train_samples or (self.run.train_iters or 0) * self.global_batch_size

    @property
    def train_iters(self) -> int:
        return self.run.train_iters or self.batch_sizes.steps_within(self.train_samples)

    def last_iteration(self, iteration: int, consumed_samples: int) -> int:
        """Return the last step, counted from the current one, since a resume may have changed the batch size."""
        return self.run.train_iters or iteration + self.batch_sizes.steps_within(self.train_samples, consumed_samples)

    def run_samples(self, iteration: int, consumed_samples: int) -> int:
        """Return `train_samples`, unless the steps so far had other batch sizes than the flags give them."""
        if self.run.train_samples or self.batch_sizes.samples_after(iteration) == consumed_samples:
            return self.train_samples
        return self.batch_sizes.samples_after(max(self.train_iters - iteration, 0), consumed_samples)

    @property
    def eval_batch_size(self) -> int:
        return self.run.eval_global_batch_size or self.global_batch_size

    @property
    def eval_samples(self) -> int:
        """The samples of the test, and of a validation without --full-validation."""
        return max(self.run.eval_iters, 0) * self.eval_batch_size

    @property
    def split_sizes(self) -> tuple[int, int, int]:
        """The training, validation and test samples that Megatron asks its datasets for."""
        run = self.run
        validations = 1  # at the end
        if run.eval_interval:
            left_out = (run.start_eval_at_iter or 0) // run.eval_interval  # as there, even if one is at that step
            validations += max(self.train_iters // run.eval_interval - left_out, 0)
        valid = validations * self.eval_samples
        return self.train_samples, max(valid, 1) if run.full_validation else valid, self.eval_samples

    def builtin_flags(self) -> dict[str, Any]:
        """Return the value of each of megalite's flags, by field name."""
        values = {name: getattr(getattr(self, section), name) for name, section in _SECTION_OF.items()}
        return values | {"world_size": self.world_size}

    def flags(self) -> dict[str, Any]:
        """Return the flags as a script sees them: its own hide ours of the same name."""
        return self.builtin_flags() | dict(self.script_flags)

    def json_flags(self) -> dict[str, Any]:
        return as_json(self.flags())

    def stored_flags(self) -> dict[str, Any]:
        """Return megalite's flags as a checkpoint stores them."""
        return as_json(self.builtin_flags() | {"global_batch_size": self.global_batch_size})

    def stored_script_flags(self) -> dict[str, Any]:
        return as_json(dict(self.script_flags))

    def with_flags(self, **values: Any) -> "Config":
        """Return a copy with other values, which are not validated. A name that a script also has means our flag."""
        script_flags = dict(self.script_flags)
        changes: dict[str, dict[str, Any]] = defaultdict(dict)  # by section
        for name, value in values.items():
            if name in _SECTION_OF:
                changes[_SECTION_OF[name]][name] = freeze(value)
            elif name in script_flags:
                script_flags[name] = value
            else:
                raise KeyError(name)
        sections = {name: dataclasses.replace(getattr(self, name), **fields) for name, fields in changes.items()}
        world_size = values.get("world_size", self.world_size)
        return dataclasses.replace(
            self, **sections, world_size=world_size, script_flags=tuple(script_flags.items()), flags_without_effect=()
        )


def as_json(value: Any) -> Any:
    """Return the value as it reads back from a checkpoint's manifest."""
    return json.loads(json.dumps(value, default=_stable_json))


def _stable_json(value: object) -> object:
    """Encode a type that JSON lacks, without what changes between runs: a set's order, or a memory address."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


SECTIONS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Config) if dataclasses.is_dataclass(f.type)}
FIELDS = {field.name: field for section in SECTIONS.values() for field in dataclasses.fields(section)}
_SECTION_OF = {field.name: name for name, section in SECTIONS.items() for field in dataclasses.fields(section)}
