"""muP's coordinate check (Yang et al., arXiv 2203.03466): python -m benchmarks.coordinate_check

After a few large steps, each activation has about the same size at every width with muP, and grows without it.
"""

import contextlib
from collections.abc import Sequence

import torch

from megalite.config.parsing import parse_job
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.core.units import Context
from megalite.training.recipe import Recipe
from megalite.training.startup import start
from megalite.verify.shrink import SMALL_VOCABULARY, generated_data

WIDTHS = (64, 256, 1024)
STEPS = 4
MODEL = f"""--num-layers 2 --kv-channels 16 --seq-length 32 --vocab-size {SMALL_VOCABULARY} --micro-batch-size 8
    --position-embedding-type rope --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
    --init-method-std 0.1 --lr 0.01 --lr-decay-style constant --train-iters {STEPS + 1} --eval-iters 0 --no-compile"""
MUP = f"--use-mup --mup-base-hidden-size {WIDTHS[0]}"
CASES = {
    "AdamW": "",
    "AdamW with muP": MUP,
    "Muon with muP": f"{MUP} --optimizer muon --muon-scale-mode unit_rms_norm --muon-fp32-matmul-prec highest",
}


@torch.no_grad()
def activation_sizes(width: int, flags: str) -> dict[str, float]:
    """Return the RMS of the residual stream after the embedding and each block, and that of the logits."""
    words = f"{MODEL} --hidden-size {width} --num-attention-heads {width // 16} {flags}".split()
    mpu = MPU(Layout(), 0, torch.device("cpu"))
    session = start(parse_job(words, 1, own_data=True), mpu, Recipe(dataset=generated_data), quiet=True)
    with contextlib.closing(session):
        trainer = session.trainer
        for _ in range(STEPS):
            trainer.train_step(session.data.train.load)
        [microbatch] = session.data.train.load(trainer.progress.consumed_train_samples)
        context = Context(batch=microbatch.tensors)
        outputs = {}
        hidden = None
        for unit in trainer.model.units:
            hidden, _ = unit(hidden, context)
            outputs[str(unit.name)] = hidden
        outputs["logits"] = trainer.objective.get_submodule("output_layer").logits(outputs.pop("decoder"))  # type: ignore[operator]
    return {name: x.square().mean().sqrt().item() for name, x in outputs.items() if x is not None}


def main(widths: Sequence[int] = WIDTHS) -> dict[str, dict[str, list[float]]]:
    results = {}
    for case, flags in CASES.items():
        by_width = [activation_sizes(width, flags) for width in widths]
        results[case] = {name: [sizes[name] for sizes in by_width] for name in by_width[0]}
        print(f"{case:<20}" + "".join(f"{width:>10}" for width in widths))
        for name, sizes in results[case].items():
            print(f"  {name:<18}" + "".join(f"{size:>10.3g}" for size in sizes))
    return results


if __name__ == "__main__":
    main()
