"""2D tensor parallelism in a custom training loop: torchrun --nproc-per-node 4 examples/mlp_2d/train.py"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megalite

INPUTS, HIDDEN, BATCH = 3072, 512, 64


class Classifier(nn.Module):
    def __init__(self, classes: int, mpu: megalite.MPU) -> None:
        super().__init__()
        self.hidden = megalite.ColumnParallelLinear(INPUTS, HIDDEN, mpu)
        self.output = megalite.ColumnParallelLinear(HIDDEN, classes, mpu, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.gelu(self.hidden(x)))  # in 2D each layer's output is sharded like its input


def batch(step: int, classes: int) -> tuple[Tensor, Tensor]:
    """Return noisy copies of a pattern for each class. Every rank of a TP group must see the same batch."""
    patterns = torch.randn(classes, INPUTS, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + step)
    labels = torch.randint(classes, (BATCH,), generator=generator)
    return 0.1 * patterns[labels] + torch.randn(BATCH, INPUTS, generator=generator), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, default=4, help="ranks of the grid; further ranks are data-parallel")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()

    with megalite.initialize(args.grid, tensor_parallel_mode="2d") as mpu:
        model = Classifier(args.classes, mpu)
        megalite.parallelize(model, mpu, seed=0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for step in range(1, args.steps + 1):
            inputs, labels = (mpu.dp.shard(x).to(mpu.device) for x in batch(step, args.classes))
            logits, labels = model(megalite.split_input(inputs, mpu)), megalite.split_labels(labels, mpu)
            loss = megalite.cross_entropy(logits, labels, mpu, classes=args.classes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            accuracy = megalite.accuracy(logits, labels, mpu, classes=args.classes)  # a collective: all ranks call it
            if mpu.rank == 0 and step % 10 == 0:
                print(f"step {step:3d} | loss {loss.item():.4f} | accuracy {accuracy.item():.1%}")


if __name__ == "__main__":
    main()
