"""A GPT with another attention: each head has a learned temperature, and a sigmoid gate scales the output.

It takes the flags of pretrain_gpt.py. run.sh checks it at TP 2 x CP 2 x PP 2, and then trains it.
"""

from torch import Tensor

import megalite


class GatedAttention(megalite.ShardedModule):
    cuts_sequences = True  # all mixing of tokens is left to DotProductAttention, so context parallelism works

    def __init__(self, name: str, setup: megalite.Setup) -> None:
        super().__init__(setup.mpu)
        flags = setup.flags
        heads = flags.num_attention_heads
        self.head_size = flags.kv_channels or flags.hidden_size // heads
        width = heads * self.head_size
        self.qkv_and_gate = megalite.ColumnParallelLinear(flags.hidden_size, width, setup.mpu, parts=4)
        # One number for each head, sharded over the TP group as the heads are.
        spec = megalite.ParamSpec(shape=(heads,), kind="vector", sharding={"tp": 0}, mean=1.0)
        self.temperature = self.declare("temperature", spec)
        self.rope = megalite.RotaryEmbedding(setup)
        self.attention = megalite.DotProductAttention(name, setup, heads=heads, dropout=flags.attention_dropout)
        self.dropout = megalite.Dropout(f"{name}.gated", flags.hidden_dropout, setup, column_features=width)
        self.output = megalite.RowParallelLinear(width, flags.hidden_size, setup.mpu)

    def forward(self, x: Tensor, context: megalite.Context) -> Tensor:
        projected = self.qkv_and_gate(x, context.sink)
        q, k, v, gate = projected.unflatten(-1, (4, -1, self.head_size)).unbind(1)  # each [tokens, local heads, d]
        q = self.rope(q * self.temperature[:, None], context)
        k = self.rope(k, context)
        gated = self.attention(q, k, v, context) * gate.flatten(1).sigmoid()
        return self.output(self.dropout(gated, context), context.sink)


def gated_gpt(setup: megalite.Setup) -> megalite.Model:
    units = megalite.gpt(setup).units
    for unit in units:
        if unit.is_layer:
            unit.self_attention = GatedAttention(f"{unit.name}.self_attention", setup)
    return megalite.Model(units)


if __name__ == "__main__":
    megalite.pretrain(model=gated_gpt)
