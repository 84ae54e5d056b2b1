"""The GPU benchmark's cases: a model, a layout, and the peers that torch offers for them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks import plain_peers
from benchmarks.turns import Side
from benchmarks.workloads import SHAPES, Shape, Workload, megalite
from megalite.config.flag_files import read_flag_file
from megalite.config.job import Config
from megalite.config.parsing import parse_job

_RECIPES = Path(__file__).parents[1] / "examples/recipes"
# Those of the tokenizers for which the recipes without --padded-vocab-size are written.
_VOCABULARIES = {"GPT2BPETokenizer": 50257, "HuggingFaceTokenizer": 128256, "Llama2Tokenizer": 32000}

_GPT_1536 = Shape(layers=8, hidden=1536, heads=12, vocabulary=50257, sequence=2048, micro_batch=2)
_LLAMA_8B = {"hidden": 4096, "heads": 32, "vocabulary": 128256, "sequence": 8192, "micro_batch": 1}
_MOE_30B = Shape(layers=48, hidden=2048, heads=32, vocabulary=151936, sequence=4096, micro_batch=1, llama=(6144, 4))
_EXPERTS = """--kv-channels 128 --qk-layernorm --num-experts 128 --moe-ffn-hidden-size 768 --moe-router-topk 8
    --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 0.001 --expert-model-parallel-size 16"""
_ZERO1 = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
_TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
_CP2 = "--context-parallel-size 2"


class Case(NamedTuple):
    workload: Workload
    sides: dict[str, Side]  # megalite is the first
    why_no_peer: str = ""


@dataclass(frozen=True, kw_only=True)
class RecipeWorkload(Workload):
    """An example recipe at its final batch size, for a few steps on generated tokens."""

    words: tuple[str, ...]  # its flags

    def config(self, flags: str = "") -> Config:
        words = [*self.words, *self.size_flags.split(), "--eval-iters", "0"]
        words += ["--tokenizer-type", "NullTokenizer", "--vocab-size", str(self.shape.vocabulary - 1)]  # and its EOD
        config = parse_job([*words, *flags.split()], self.ranks, own_data=True)
        return config.with_flags(train_samples=None, train_iters=self.steps, lr_warmup_iters=0, lr_warmup_samples=0)


def all_cases() -> dict[str, Case]:
    experts = Workload(shape=_MOE_30B, steps=1, ranks=16, data_ranks=16, microbatches=4)
    cases = {
        "gpt-1536": _one_rank(_GPT_1536),
        "gpt-1.3b": _one_rank(SHAPES["1.3B"]),
        "llama-8-layers": _one_rank(_llama(8)),  # as many as fit on one GPU
        "gpt-1.3b-dp8": _one_node(SHAPES["1.3B"], data_ranks=8, layout="", zero3=False),
        # Without tensor parallelism, it fits in 80 GB only with its weights sharded.
        "llama-8b": _one_node(_llama(32), data_ranks=8, layout="", zero3=True),
        "llama-8b-cp2": _one_node(_llama(32), data_ranks=4, layout=_CP2, zero3=True),
        "llama-8b-tp2": _one_node(_llama(32), data_ranks=4, layout=_TP2, zero3=False),
        "llama-8b-tp2-cp2": _one_node(_llama(32), data_ranks=2, layout=f"{_TP2} {_CP2}", zero3=False),
        "moe-30b-a3b": Case(
            experts,
            {"megalite": Side(megalite, f"{_EXPERTS} {_ZERO1}")},
            "torch has no expert parallelism, so a peer would measure a token dispatcher of our own",
        ),
    }
    return cases | {f"recipe-{path.stem}": _recipe(path) for path in sorted(_RECIPES.glob("*.flags"))}


def _llama(layers: int) -> Shape:
    return Shape(layers=layers, **_LLAMA_8B, llama=(14336, 8))


def _one_rank(shape: Shape) -> Case:
    sides = {
        "megalite": Side(megalite),
        "compiled": Side(plain_peers.compiled),
        "compiled-masters": Side(plain_peers.compiled_with_master_weights),
    }
    return Case(Workload(shape=shape, steps=1, microbatches=8), sides)


def _one_node(shape: Shape, *, data_ranks: int, layout: str, zero3: bool) -> Case:
    sides = {
        "megalite": Side(megalite, f"{layout} {'--zero-stage 3' if zero3 else _ZERO1}"),
        "fsdp2": Side(plain_peers.fsdp2, layout),
    }
    if not zero3:
        sides["fsdp2-gathered"] = Side(plain_peers.fsdp2_gathered, layout)
    return Case(Workload(shape=shape, steps=1, ranks=8, data_ranks=data_ranks, microbatches=4), sides)


def _recipe(path: Path) -> Case:
    text = path.read_text()
    gpus = re.search(r"for (\d+) [AH]\d00s", text)
    assert gpus, f"{path} does not say for how many GPUs it is"
    words = tuple(re.sub(r"--rampup-batch-size( \d+){3}", "", " ".join(read_flag_file(path))).split())
    tokenizer = words[words.index("--tokenizer-type") + 1]
    config = parse_job([*words, "--tokenizer-type", "NullTokenizer", "--vocab-size", "1"], int(gpus[1]), own_data=True)
    model = config.model
    shape = Shape(
        layers=model.num_layers,
        hidden=model.hidden_size,
        heads=model.num_attention_heads,
        vocabulary=model.padded_vocab_size or _VOCABULARIES[tokenizer],
        sequence=config.data.seq_length,
        micro_batch=config.run.micro_batch_size,
    )
    workload = RecipeWorkload(
        words=words,
        shape=shape,
        steps=1,
        ranks=config.world_size,
        data_ranks=config.data_parallel_size,
        microbatches=config.microbatches,
    )
    return Case(workload, {"megalite": Side(megalite)}, "a recipe is measured against the planner's time")
