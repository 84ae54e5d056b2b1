"""InfoNCE on a GPT: the two halves of a sample should be closer to each other than to those of other samples.

It takes the flags of pretrain_gpt.py. run.sh checks it at DP 2 x TP 2 x PP 2, and then trains it.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megalite


class InfoNCE(megalite.Objective):
    loss_name = "contrastive loss"
    spans_data_ranks = True  # the negatives are the microbatches of all DP ranks

    def __init__(self, setup: megalite.Setup, model: megalite.Model) -> None:
        super().__init__()
        self.mpu, self.flags = setup.mpu, setup.flags
        self.projection = nn.Linear(setup.flags.hidden_size, setup.flags.embedding_size, bias=False)

    def loss(self, hidden: Tensor, context: megalite.Context) -> Tensor:
        states = megalite.gather_stream(hidden, self.mpu).unflatten(0, (-1, self.flags.seq_length))
        anchors, positives = (F.normalize(self.projection(half.mean(1)), dim=-1) for half in states.chunk(2, dim=1))
        # All-gather over the DP group, not the world: TP ranks hold copies of a sample, which are not negatives.
        candidates = megalite.all_gather(positives, self.mpu.data)
        own_columns = self.mpu.data.shard(torch.arange(len(candidates), device=hidden.device))
        return F.cross_entropy(anchors @ candidates.T / self.flags.temperature, own_columns)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, default=0.1, help="divides the cosine similarities")
    parser.add_argument("--embedding-size", type=int, default=32, help="width in which halves are compared")


if __name__ == "__main__":
    megalite.pretrain(model=megalite.gpt, objective=InfoNCE, extra_flags=add_flags)
