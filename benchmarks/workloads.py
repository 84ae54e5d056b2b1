"""What the benchmark trains, and megalite's side of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from megalite.config.flags import flag_name
from megalite.config.job import Config
from megalite.config.model import ModelConfig
from megalite.config.parsing import parse_job
from megalite.core.mpu import MPU
from megalite.core.sharding import round_up
from megalite.training.recipe import Recipe
from megalite.training.startup import Session, start

LR = 1e-4
WEIGHT_DECAY = 0.01
CLIP = 1.0
Step = Callable[[], float]  # trains on the next batch, and returns its loss on the last rank


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    sequence: int
    micro_batch: int
    llama: tuple[int, int] | None = None  # the MLP's width and the KV heads; None for GPT-2

    @property
    def padded_vocabulary(self) -> int:
        """The vocabulary size of the peers, whose matmuls gain from padding as megalite's do."""
        return round_up(self.vocabulary, 128)


SHAPES = {
    "tiny": Shape(layers=2, hidden=64, heads=2, vocabulary=512, sequence=64, micro_batch=2),
    "6x384": Shape(layers=6, hidden=384, heads=6, vocabulary=8192, sequence=256, micro_batch=8),
    "124M": Shape(layers=12, hidden=768, heads=12, vocabulary=50257, sequence=1024, micro_batch=1),
    "llama": Shape(layers=12, hidden=768, heads=12, vocabulary=32000, sequence=1024, micro_batch=1, llama=(2048, 4)),
    "1.3B": Shape(layers=24, hidden=2048, heads=16, vocabulary=50257, sequence=2048, micro_batch=4),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The model, batch and steps that both sides of a comparison train."""

    shape: Shape
    steps: int
    ranks: int = 1
    data_ranks: int = 1  # the DP size
    microbatches: int = 2  # of each DP rank
    dropout: float = 0.0
    bf16: bool = True

    @property
    def batch(self) -> int:
        return self.data_ranks * self.microbatches * self.shape.micro_batch

    @property
    def hidden_dropout(self) -> float:
        return 0 if self.shape.llama else self.dropout  # Hugging Face's Llama has none

    def samples(self) -> np.ndarray:
        """Return Zipf-distributed token ids, which give both sides something to learn."""
        shape = (self.steps * self.batch, self.shape.sequence + 1)
        return np.random.default_rng(0).zipf(1.2, shape) % self.shape.vocabulary

    @property
    def size_flags(self) -> str:
        shape = self.shape
        return f"""
            --num-layers {shape.layers} --hidden-size {shape.hidden} --num-attention-heads {shape.heads}
            --seq-length {shape.sequence} --max-position-embeddings {shape.sequence}
            --micro-batch-size {shape.micro_batch} --global-batch-size {self.batch}
        """

    def config(self, flags: str = "") -> Config:
        """Return megalite's configuration. `flags` come last, so they override the workload's."""
        own = f"""{self.size_flags} --vocab-size {self.shape.vocabulary} --train-iters {self.steps} --eval-iters 0
            --attention-dropout {self.dropout} --hidden-dropout {self.hidden_dropout}
            --lr {LR} --lr-decay-style constant --weight-decay {WEIGHT_DECAY} --clip-grad {CLIP}
        """
        if self.bf16:
            own += "--bf16 "
        if self.shape.llama:
            ffn_size, kv_heads = self.shape.llama
            own += f"""--ffn-hidden-size {ffn_size} --group-query-attention --num-query-groups {kv_heads}
                --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
                --untie-embeddings-and-output-weights"""
        return parse_job(f"{own} {flags}".split(), self.ranks, own_data=True)


def flags_for_layers(model: ModelConfig, layers: Sequence[int]) -> str:
    """Return the flags that make a model of just these layers. A list by layer must get the new length too."""
    return " ".join(f"{flag_name(name)} {value}" for name, value in model.flags_for_layers(layers).items())


@dataclass(frozen=True)
class MegaliteStep:
    session: Session

    def __call__(self) -> float:
        trainer = self.session.trainer
        microbatches = self.session.data.train.load(trainer.progress.consumed_train_samples)
        return trainer.train_step(lambda _: microbatches).losses["lm loss"]


def megalite(workload: Workload, config: Config, mpu: MPU) -> MegaliteStep:
    session = start(config, mpu, Recipe(dataset=lambda *_: (workload.samples(), None, None)), quiet=True)
    if not session.kernels.compiled and not config.compute.no_compile:
        raise RuntimeError(session.kernels.notices[0])
    return MegaliteStep(session)
