"""All the flags of a training job."""

import dataclasses
import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from megalite.config.batch_sizes import BatchSizes
from megalite.config.checkpoint import CheckpointConfig
from megalite.config.data import DataConfig
from megalite.config.execution import ComputeConfig, ParallelConfig
from megalite.config.flags import build
from megalite.config.model import ModelConfig
from megalite.config.optimizer import OptimizerConfig, ScheduleConfig
from megalite.config.pipeline import Pipeline, PipelineConfig
from megalite.config.profiling import ProfilingConfig
from megalite.config.run import LoggingConfig, RunConfig, VerifyConfig
from megalite.config.tokenizer import TokenizerConfig


@dataclass(frozen=True, kw_only=True)
class Config:
    """A checked job: its flags by topic, and the number of ranks that run it."""

    model: ModelConfig
    run: RunConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    pipeline: PipelineConfig
    compute: ComputeConfig
    data: DataConfig
    tokenizer: TokenizerConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    profiling: ProfilingConfig
    verify: VerifyConfig
    world_size: int
    extra: tuple[tuple[str, Any], ...] = ()  # the values of a user's own flags
    flags_without_effect: tuple[str, ...] = ()
    given: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # the fields that the command line set

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.parallel.model_ranks

    @property
    def pipeline_shape(self) -> Pipeline:
        return self.pipeline.shape(self.parallel.pipeline_model_parallel_size, self.model.num_layers)

    @property
    def expert_grid(self) -> tuple[int, int]:
        """The ranks that share out the experts, and those that share each one: the tensor size, as far as it fits."""
        parallel = self.parallel
        if not self.model.num_experts:
            return 1, 1
        ep = parallel.expert_model_parallel_size
        room = self.world_size // (parallel.pipeline_model_parallel_size * parallel.instances * ep)
        fitting = math.gcd(parallel.tensor_model_parallel_size, room, self.model.expert_size)
        return ep, parallel.expert_tensor_parallel_size or fitting

    @property
    def global_batch_size(self) -> int:
        """Of evaluations, and of training after any ramp. Flags in iterations are multiplied by it."""
        run = self.run
        if run.step_batch_size_schedule is not None and not run.global_batch_size:
            return self.batch_sizes.sizes[-1]
        return run.global_batch_size or run.micro_batch_size * self.data_parallel_size

    @functools.cached_property
    def batch_sizes(self) -> BatchSizes:
        """Of training."""
        if self.run.step_batch_size_schedule is not None:
            return BatchSizes.steps(self.run.step_batch_size_schedule, self.data.seq_length)
        if self.run.rampup_batch_size:
            return BatchSizes.ramp(self.run.rampup_batch_size, self.global_batch_size)
        return BatchSizes.constant(self.global_batch_size)

    @property
    def microbatches(self) -> int:
        """Microbatches that each data rank runs in a step of `global_batch_size`."""
        return self.global_batch_size // (self.run.micro_batch_size * self.data_parallel_size)

    @property
    def train_samples(self) -> int:
        """What the data and the schedules are laid out for. With a ramp, --train-iters consumes fewer."""
        return self.run.train_samples or (self.run.train_iters or 0) * self.global_batch_size

    @property
    def train_iters(self) -> int:
        return self.run.train_iters or self.batch_sizes.steps_within(self.train_samples)

    def last_iteration(self, iteration: int, consumed_samples: int) -> int:
        """Counted from a run's present position, since the global batch may have changed on resume."""
        return self.run.train_iters or iteration + self.batch_sizes.steps_within(self.train_samples, consumed_samples)

    @property
    def split_sizes(self) -> tuple[int, int, int]:
        """The training, validation and test samples that Megatron asks its datasets for."""
        evaluation = max(self.run.eval_iters, 0) * self.global_batch_size
        validations = 1 + (self.train_iters // self.run.eval_interval if self.run.eval_interval else 0)
        return self.train_samples, validations * evaluation, evaluation

    def flags(self) -> dict[str, Any]:
        """The value of every flag, by field name. A script's flag hides the one of ours that it replaces."""
        return self._own_flags() | dict(self.extra) | {"world_size": self.world_size}

    def _own_flags(self) -> dict[str, Any]:
        return {name: value for topic in TOPICS for name, value in dataclasses.asdict(getattr(self, topic)).items()}

    def json_flags(self) -> dict[str, Any]:
        return as_json(self.flags())

    def stored_flags(self) -> dict[str, Any]:
        """megalite's flags, as a checkpoint holds them."""
        derived = {"world_size": self.world_size, "global_batch_size": self.global_batch_size}
        return as_json(self._own_flags() | derived)

    def stored_script_flags(self) -> dict[str, Any]:
        return as_json(dict(self.extra))

    def with_flags(self, **values: Any) -> "Config":
        """A copy with other values, which are not checked."""
        if unknown := values.keys() - self.flags().keys():
            raise KeyError(min(unknown))
        flags = self._own_flags() | {"world_size": self.world_size} | values
        topics = {name: build(topic, flags) for name, topic in TOPICS.items()}
        return dataclasses.replace(self, **topics, world_size=flags["world_size"], flags_without_effect=())


def as_json(value: Any) -> Any:
    """As it comes back from a manifest."""
    return json.loads(json.dumps(value, default=_stand_in))


def _stand_in(value: object) -> object:
    """For what JSON lacks. It is the same at each start, which a set's order and an address are not."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))


TOPICS: dict[str, Any] = {f.name: f.type for f in dataclasses.fields(Config) if dataclasses.is_dataclass(f.type)}
FLAG_FIELDS = [field for topic in TOPICS.values() for field in dataclasses.fields(topic)]
