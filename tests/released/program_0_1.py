"""A program written against release 0.1. It may never be edited: later releases must run it as that one did.

It declares flags that megalite has added since, or may add, and attributes with names that a unit could gain.
"""

import sys

import torch
from torch import nn

import megalite


class Adapter(megalite.Unit):
    name = "adapter"
    is_layer = True
    cuts_sequences = True
    loss_name = "penalty"

    def __init__(self, setup):
        super().__init__()
        width = setup.flags.hidden_size
        self.norm = megalite.Norm(features=width, mpu=setup.mpu, rms=True, epsilon=1e-6)
        self.up = megalite.ColumnParallelLinear(inputs=width, outputs=10, mpu=setup.mpu, bias=True, std=0.3)
        self.down = megalite.RowParallelLinear(10, width, setup.mpu, bias=False, std=0.3)
        self.metrics = nn.Linear(1, 1)
        self.factor = 2 if setup.flags.use_mup else 1

    def forward(self, hidden, context):
        inner = self.up(self.norm(hidden), sink=context.sink).tanh()
        gain = self.metrics(hidden.new_ones(1)) * (self.factor if context.training else 1)
        return hidden + gain * self.down(inner, context.sink), 0.1 * inner.square().mean()


def model(setup):
    gpt = megalite.gpt(setup)
    block = gpt.units[1]
    block.register_forward_hook(lambda unit, inputs, output: (output[0] * 0.5, output[1]))
    gpt.units = [*gpt.units[:2], Adapter(setup), *gpt.units[2:]]
    return gpt


def dataset(setup, sizes):
    generator = torch.Generator().manual_seed(setup.flags.seed)
    ids = torch.randint(setup.vocab_size, (sizes[0], setup.flags.seq_length + 1), generator=generator).numpy()
    return ids, ids, None


def extra_flags(parser):
    parser.add_argument("--use-mup", action="store_true")
    parser.add_argument("--tf32", default="maybe")
    parser.add_argument("--learning-rate", dest="lr", type=float)


def own_loop():
    with megalite.initialize(1, tensor_parallel_mode="1d", sequence_parallel=False) as mpu:
        layers = nn.Sequential(
            megalite.VocabParallelEmbedding(11, 6, mpu, std=0.5),
            megalite.Norm(6, mpu),
            megalite.ColumnParallelLinear(6, 5, mpu),
        )
        parameters = megalite.parallelize(layers, mpu, seed=3, dtype=torch.float64)
        ids = megalite.split_labels(torch.arange(11), mpu)
        logits = layers(ids)
        loss = megalite.cross_entropy(logits, ids % 5, mpu, classes=5, reduction="sum", ignore_index=2)
        loss.backward()
        norm = parameters.clip_grad_norm_(1.0)
        accuracy = megalite.accuracy(logits, ids % 5, mpu, classes=5)
        total = sum(x.sum() for x in parameters.whole(gradients=True).values())
        print(f"own loop: {loss:.6E} {norm:.6E} {accuracy:.6E} {total:.6E}")


FLAGS = """
    --num-layers 2 --hidden-size 12 --num-attention-heads 2 --seq-length 6 --max-position-embeddings 6 --vocab-size 31
    --num-experts 3 --moe-layer-freq 2 --moe-aux-loss-coeff 0.1 --micro-batch-size 2 --global-batch-size 4 --fp64
    --train-iters 4 --eval-iters 1 --log-interval 1 --learning-rate 0.01 --use-mup --tf32 yes --no-compile
"""

if __name__ == "__main__":
    argv = [*FLAGS.split(), *sys.argv[1:]]
    megalite.pretrain(
        model=model, objective=megalite.next_token_loss, dataset=dataset, extra_flags=extra_flags, argv=argv
    )
    own_loop()
