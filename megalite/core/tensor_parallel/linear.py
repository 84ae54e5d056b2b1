"""Column- and row-parallel linear layers."""

from typing import Any

import torch
from torch import Tensor

from megalite.core.comm import Group
from megalite.core.kernels.gemm import matmul, operand
from megalite.core.kernels.pointwise import add_bias
from megalite.core.mpu import MPU
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel import overlap
from megalite.core.tensor_parallel.activations import StreamCut, WeightCut
from megalite.core.units import GradientSink, add_product, weight_gradient
from megalite.errors import UserError


class _GatherAndMultiply(torch.autograd.Function):
    """gather(x) @ gather(weight).T. It saves only shards, and both collectives on x's side run beside a matmul."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        group: Group,
        dim: int,
        cut: WeightCut,
        sink: GradientSink | None,
        in_pieces: bool,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.rest = weight, group, dim, cut, sink  # the sink knows the weight by identity, which saving would not keep
        matrix, x = cut.gather(weight).flatten(0, -2), x if in_pieces else group.all_gather(x, dim).wait()
        if x.shape[-1] != matrix.shape[-1]:
            raise UserError(
                f"a linear layer that takes {matrix.shape[-1]} features on this rank got {x.shape[-1]}; "
                "a model's input goes through megalite.split_input, and a row-parallel layer follows a column-parallel"
            )
        return overlap.gather_and_multiply(x, matrix.t(), group)[0] if in_pieces else matmul(x, matrix.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, group, dim, cut, sink) = ctx.saved_tensors, ctx.rest
        matrix, grad = cut.gather(weight).flatten(0, -2), operand(grad)
        early = None if sink is not None and sink.delays_wgrad else group.all_gather(x, dim)
        input_grad = group.reduce_scatter(matmul(grad, matrix).to(x.dtype), dim) if ctx.needs_input_grad[0] else None

        def accumulate(total: Tensor) -> None:
            gathered = (early or group.all_gather(x, dim)).wait()
            add_product(total.flatten(0, -2), grad.flatten(0, -2).t(), gathered.flatten(0, -2), sink)

        weight_grad = weight_gradient(weight, cut.scattering(accumulate), sink)
        return input_grad and input_grad.wait(), weight_grad, None, None, None, None, None


class _MultiplyAndScatter(torch.autograd.Function):
    """reduce_scatter(x @ weight.T) over tokens, with the collective in pieces in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: Group, sink: GradientSink | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.rest = weight, group, sink
        return overlap.multiply_and_scatter(x, weight.t(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, group, sink) = ctx.saved_tensors, ctx.rest
        input_grad, pieces = overlap.gather_and_multiply(grad, weight, group)

        def accumulate(total: Tensor) -> None:
            add_product(total, torch.stack(pieces, dim=1).flatten(0, -2).t(), x.flatten(0, -2), sink)

        return input_grad, weight_gradient(weight, accumulate, sink), None, None


class _Linear(ShardedModule):
    bias: Tensor | None

    def product(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        """Without the bias, for callers that add it in a fused region."""
        raise NotImplementedError

    def forward(self, x: Tensor, sink: GradientSink | None = None) -> Tensor:
        return add_bias(self.product(x, sink), self.bias)


class ColumnParallelLinear(_Linear):
    """From the residual stream to this rank's share of the outputs, padded with zeros if "tp" does not divide them.

    With `parts`, the weight is that many matrices that are cut alike, and the output has their shards side by side.
    """

    def __init__(
        self, inputs: int, outputs: int, mpu: MPU, *, bias: bool = True, std: float = 0.02, parts: int = 1
    ) -> None:
        super().__init__(mpu)
        self._stream = StreamCut(mpu)
        self._stream.check_features("ColumnParallelLinear", inputs)
        rows = (outputs,) if parts == 1 else (parts, outputs)
        splits = {"tp": len(rows) - 1}
        weight = ParamSpec(shape=(*rows, inputs), sharding=splits | {"row": len(rows)}, std=std, kind="matrix")
        self.weight = self.declare("weight", weight)
        self.bias = self.declare("bias", ParamSpec(kind="vector", shape=rows, sharding=splits)) if bias else None

    def product(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        stream, cut = self._stream, WeightCut(self.mpu.row, -1)
        return _GatherAndMultiply.apply(x, self.weight, stream.group, stream.dim, cut, sink, self.mpu.layout.tp_overlap)


class RowParallelLinear(_Linear):
    """From this rank's share of the inputs back to the residual stream."""

    def __init__(self, inputs: int, outputs: int, mpu: MPU, *, bias: bool = True, std: float = 0.02) -> None:
        super().__init__(mpu)
        if inputs % mpu.tp.size:
            raise UserError(f"RowParallelLinear: {mpu.tp.size} tensor ranks do not divide {inputs} inputs")
        self._stream, self._outputs = StreamCut(mpu), outputs
        weight = ParamSpec(shape=(outputs, inputs), sharding={"row": 0, "tp": 1}, std=std, kind="matrix")
        self.weight = self.declare("weight", weight)
        splits = self._stream.feature_splits(0)
        self.bias = self.declare("bias", ParamSpec(kind="vector", shape=(outputs,), sharding=splits)) if bias else None

    def product(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        if self.mpu.layout.tp_overlap:
            return _MultiplyAndScatter.apply(x, self.weight, self.mpu.tp, sink)
        partial = _GatherAndMultiply.apply(x, self.weight, self.mpu.group(), 0, WeightCut(self.mpu.row, 0), sink, False)
        return self._stream.combine(partial, self._outputs)
