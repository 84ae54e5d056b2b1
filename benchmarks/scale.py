"""One rank of a job of thousands, in one process: python -m benchmarks.scale

Torch's fake process group stands in for the other ranks, and fake tensors for memory. The trainer is the real one.
"""

import functools
import importlib
import resource
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from megalite.cluster.launch import LocalRanks
from megalite.config.job import Config
from megalite.config.parsing import parse_job
from megalite.core.layout import Layout, layout_of
from megalite.core.mpu import MPU
from megalite.core.optimizer.lr_scheduler import LRScheduler
from megalite.core.units import Microbatch
from megalite.model.setup import Setup
from megalite.training.recipe import Recipe
from megalite.training.startup import build_model
from megalite.training.trainer import Trainer

VOCAB_SIZE = 51200
_COMMON = """--seq-length 2048 --max-position-embeddings 2048 --tensor-model-parallel-size 8 --sequence-parallel
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --micro-batch-size 1 --bf16
    --hidden-dropout 0 --attention-dropout 0 --train-iters 1 --lr 1e-4 --no-compile"""
JOBS = {
    "175B": """--world-size 1024 --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --global-batch-size 1536
        --pipeline-model-parallel-size 16 --num-virtual-stages-per-pipeline-rank 2""",
    "1T": """--world-size 3072 --num-layers 128 --hidden-size 25600 --num-attention-heads 160 --global-batch-size 3072
        --pipeline-model-parallel-size 64""",
}


class Footprint(NamedTuple):
    groups: int  # process groups, with the world's
    parameters: int  # of this rank
    actions: int  # in its pipeline program for a global batch
    updates: int
    start_seconds: float  # of CPU time: groups, model, buckets, initial weights and that program
    step_seconds: float
    host_bytes: int  # by which the process's peak grew


class _FakeTensors(FakeTensorMode):
    """Fake tensors whose `item()` returns 1."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1.0
        return super().__torch_dispatch__(func, types, args, kwargs or {})


def config_of(name: str) -> Config:
    flags = f"{JOBS[name]} {_COMMON}".split()
    return parse_job(flags, int(flags[1]), own_data=True)


def run_rank(config: Config, rank: int, microbatches: int) -> Footprint:
    """Start as `rank`, and take a step of that many microbatches."""
    start_began = time.process_time()
    peak_before = _peak_bytes()
    dist.init_process_group("fake", rank=rank, world_size=config.world_size, store=FakeStore())
    with _FakeTensors():
        # The meta device, because on a CPU the kernels and the initialization loop over cache-sized chunks.
        mpu = MPU(layout_of(config), rank, torch.device("meta"))
        setup = Setup(config, mpu, None, VOCAB_SIZE)
        model, objective = build_model(setup, Recipe(), config.run.seed)
        trainer = Trainer(config, mpu, setup.kernels, model, objective, LRScheduler.of(config))
        trainer.initialize_weights()
        actions = len(trainer._program(config.microbatches, True))
        step_began = time.process_time()
        ids = torch.zeros(config.run.micro_batch_size, config.data.seq_length, dtype=torch.int64, device=mpu.device)
        batch = {"tokens": ids, "labels": ids, "position_ids": ids, "loss_mask": ids == 0}
        trainer.train_step(lambda _: [Microbatch(batch, number) for number in range(microbatches)])
        trainer.store.synchronize()
    footprint = Footprint(
        groups=len(dist.distributed_c10d._world.pg_map),
        parameters=sum(entry.box.numel for bucket in trainer.store.buckets for entry in bucket.entries),
        actions=actions,
        updates=trainer.progress.updates,
        start_seconds=step_began - start_began,
        step_seconds=time.process_time() - step_began,
        host_bytes=_peak_bytes() - peak_before,
    )
    dist.destroy_process_group()
    return footprint


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB


def _in_child(config: Config, rank: int, _: MPU) -> Footprint:
    return run_rank(config, rank, microbatches=2)


def main() -> None:
    importlib.import_module("torch._dynamo")  # fake tensors need it, and imports are not what is measured
    print(f"{'model':<7}{'rank':>6}{'groups':>8}{'start-up s':>12}{'step s':>8}{'host MiB':>10}")
    for name in JOBS:
        config = config_of(name)
        for rank in (0, config.world_size // 2, config.world_size - 1):
            [footprint] = LocalRanks().run(Layout(), functools.partial(_in_child, config, rank))
            seconds = f"{footprint.start_seconds:>12.1f}{footprint.step_seconds:>8.1f}"
            print(f"{name:<7}{rank:>6}{footprint.groups:>8}{seconds}{footprint.host_bytes / 2**20:>10.0f}")


if __name__ == "__main__":
    main()
