"""The two sides of a comparison, the parallel run and the reference run in one process, and their differences.

Every rank has a reference run of its own, so that no tensor has to travel.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megalite.config.job import Config
from megalite.config.parallel import PLAIN_KERNELS
from megalite.core.comm import Group
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.sharding import LocalShard
from megalite.training.recipe import Recipe
from megalite.training.startup import Session, start
from megalite.training.trainer import StepResult

_ONE_PROCESS = {
    "world_size": 1,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": None,
    "zero_stage": 0,
    "num_distributed_optimizer_instances": 1,
    "optimizer_cpu_offload": False,
    "overlap_grad_reduce": False,
    "overlap_param_gather": False,
    "recompute_granularity": None,
    "recompute_activations": False,
}


def start_one_process(config: Config, recipe: Recipe, parallel: Session) -> Session:
    """Start the job with no parallelism, and with no optional kernel, or a fault in one would be on both sides."""
    micro_batch_size = config.run.micro_batch_size
    if parallel.trainer.objective.spans_data_ranks:
        micro_batch_size *= config.data_parallel_size
    config = config.with_flags(**_ONE_PROCESS, **PLAIN_KERNELS, micro_batch_size=micro_batch_size)
    return start(config, MPU(Layout(), 0, parallel.trainer.mpu.device), recipe, quiet=True)


def compute_gradients(session: Session) -> StepResult:
    """Run a training step up to its update."""
    trainer = session.trainer
    microbatches = session.data.train.load(trainer.progress.consumed_train_samples)
    return trainer.reduce(trainer.forward_backward(microbatches))


def whole_tensors(session: Session, state: str) -> dict[str, Tensor]:
    """Return unscaled fp64 copies of the "weight", the "gradient" or an optimizer state of a run in one process."""
    tensors = {name: torch.zeros(spec.shape, dtype=torch.float64) for name, spec in session.trainer.store.specs.items()}
    for shard in unscaled_shards(session, state):
        matching_part(tensors, shard).copy_(shard.values)
    return tensors


def unscaled_shards(session: Session, state: str, *, owned_only: bool = False) -> Iterator[LocalShard]:
    scale = session.trainer.loss_scale if state == "gradient" else 1
    for shard in session.trainer.store.local_shards(state, owned_only=owned_only):
        yield LocalShard(shard.spec, shard.box, shard.values.to("cpu", torch.float64) / scale)


def matching_part(tensors: dict[str, Tensor], shard: LocalShard) -> Tensor:
    """Return a view of the elements that the shard covers."""
    return tensors[shard.spec.name][shard.box.within(shard.spec.box)]


class _Result(NamedTuple):
    check: str
    subject: str
    difference: float
    limit: float
    order: int  # among the subjects of a check, causes come before their effects
    rank: int | None

    @property
    def fails(self) -> bool:
        return self.severity() > self.limit

    def severity(self) -> float:
        return math.inf if math.isnan(self.difference) else self.difference


class CheckResults:
    """The worst difference of each check, and the first failure, as all ranks agree on them."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._pending: list[_Result] = []
        self._worst: dict[str, _Result] = {}
        self.failure: str | None = None

    def add(
        self, check: str, subject: str, difference: float, limit: float, order: int = 0, *, local: bool = False
    ) -> None:
        """`local` marks a difference in this rank's own tensors, for which a failure names the rank."""
        self._pending.append(_Result(check, subject, difference, limit, order, self._world.index if local else None))

    def all_pass(self, when: str, verdict: str | None = None) -> bool:
        """Exchange the new results with all ranks, and return whether every check has passed so far."""
        worst = {result.check: result for result in sorted(self._pending, key=_Result.severity)}
        notable = [result for result in self._pending if result.fails or result is worst[result.check]]
        self._pending.clear()
        results = [_Result(*fields) for of_rank in self._world.gather_json(notable) for fields in of_rank]
        for result in results:
            self._worst[result.check] = max(self._worst.get(result.check, result), result, key=_Result.severity)
        failed = [result for result in results if result.fails]
        if failed and not self.failure:
            self.failure = _describe_failure(failed, when, verdict)
        return not self.failure

    def table(self) -> str:
        rows = [f"\n{'check':<52}{'difference':>11}{'limit':>8}"]
        for result in self._worst.values():
            status = "FAILS" if result.fails else "ok"
            rows.append(f"{result.check:<52}{result.difference:>11.2g}{result.limit:>8g}  {status}")
        return "\n".join(rows) + "\n"


def _describe_failure(failed: list[_Result], when: str, verdict: str | None) -> str:
    first = min(failed, key=lambda result: result.order)
    message = f"{verdict or 'the layout is another run'}. {when}, {first.check}: {first.subject}"
    if first.rank is not None:
        message += f" on rank {first.rank}"
    if first.difference != math.inf:
        message += f" is off by {first.difference:.2g} (limit {first.limit:g})"
    others = len({result.subject for result in failed}) - 1
    if others:
        message += f"; {others} more differ"
    if first.limit and not verdict and all(result.difference < 1e-5 for result in failed):
        message += ". So small a difference usually comes from code that leaves fp64, as .float() does"
    return message
