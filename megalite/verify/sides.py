"""The two sides of a comparison."""

from collections.abc import Iterable

import torch
from torch import Tensor

from megalite.config.job import Config
from megalite.config.parallel import PLAIN_KERNELS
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


def in_fp64(config: Config) -> Config:
    """--fp16 stays on, for its loss scaling; the scale then changes every other step."""
    return config.with_flags(fp64=True, no_compile=True, loss_scale_window=2)


def start_one_process(config: Config, recipe: Recipe, spread: Session) -> Session:
    """The job with no parallelism. If its objective spans data ranks, it takes their microbatches joined."""
    joined = config.data_parallel_size if spread.trainer.objective.spans_data_ranks else 1
    # No optional kernel either, or a fault in one would appear on both sides.
    config = config.with_flags(**_ONE_PROCESS, **PLAIN_KERNELS, micro_batch_size=config.run.micro_batch_size * joined)
    return start(config, MPU(Layout(), 0, spread.trainer.mpu.device), recipe, quiet=True)


def compute_gradients(session: Session) -> StepResult:
    """Run a training step up to its update."""
    trainer = session.trainer
    microbatches = session.data.train.load(trainer.progress.consumed_train_samples)
    return trainer.reduce(trainer.forward_backward(microbatches))


def whole_tensors(session: Session, state: str) -> dict[str, Tensor]:
    """Copies, in fp64 and unscaled, from one process."""
    trainer = session.trainer
    tensors = {name: torch.zeros(spec.shape, dtype=torch.float64) for name, spec in trainer.store.specs.items()}
    for piece in unscaled(session, state):
        tensors[piece.spec.name][piece.box.within(piece.spec.box)] = piece.values
    return tensors


def unscaled(session: Session, state: str, *, owned_only: bool = False) -> Iterable[LocalShard]:
    scale = session.trainer.loss_scale if state == "gradient" else 1
    for piece in session.trainer.store.local_shards(state, owned_only=owned_only):
        yield LocalShard(piece.spec, piece.box, piece.values.to("cpu", torch.float64) / scale)


def error_of(piece: LocalShard, expected: dict[str, Tensor]) -> Tensor:
    return piece.values.cpu() - expected[piece.spec.name][piece.box.within(piece.spec.box)]
