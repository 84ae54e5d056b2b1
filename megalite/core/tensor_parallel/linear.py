"""Column- and row-parallel linear layers. Their wgrad goes to a sink, which accumulates it into `main_grad`.

In backward, a GEMM runs beside each collective of the TP group:

    collective                                   plain TP               sequence parallelism and 2D
    of a row-parallel layer's output gradient    the last column wgrad  the last row wgrad
    all-gather of a column-parallel input                               its dgrad
    reduce-scatter of that dgrad                                        its wgrad
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megalite.core.comm import Group
from megalite.core.kernels.fp8 import Fp8Tensor, Operand
from megalite.core.kernels.gemm import Gemm
from megalite.core.kernels.pointwise import add_bias
from megalite.core.mpu import MPU
from megalite.core.sharding import ParamSpec, ShardedModule
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.tensor_parallel.overlap import all_gather_matmul, matmul_reduce_scatter
from megalite.core.units import Context, GradientSink, needs_wgrad, weight_gradient
from megalite.errors import UserError


class WeightSharding2D(NamedTuple):
    """In 2D, a weight is all-gathered over "row" for each use, and never kept. In 1D the group has one rank."""

    group: Group
    dim: int

    def gather(self, weight: Tensor) -> Tensor:
        if weight.is_meta and weight.device != self.group.device:  # the planner runs on the meta device
            raise UserError("this layer has no weights yet; call megalite.parallelize(model, mpu) first")
        return self.group.all_gather(weight.detach(), self.dim).wait()

    @contextmanager
    def gathered_grad(self, main_grad: Tensor) -> Iterator[Tensor]:
        """Yield a buffer for the gathered weight's wgrad, which is then reduce-scattered into `main_grad`."""
        if self.group.size == 1:
            yield main_grad
            return
        shape = list(main_grad.shape)
        shape[self.dim] *= self.group.size
        gathered = main_grad.new_zeros(shape)
        yield gathered
        main_grad += self.group.reduce_scatter(gathered, self.dim).wait()


class _LinearCall(NamedTuple):
    weight_sharding: WeightSharding2D
    input_group: Group  # over which the input is all-gathered
    input_dim: int
    overlap: bool
    gemm: Gemm
    sink: GradientSink | None
    postpone_wgrad: bool  # until the next row-parallel layer's collective
    has_wgrad: bool
    bias: Tensor | None = None  # is added, and gets no gradient


def _save_input(ctx: Any, x: Operand) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Fp8Tensor) else (x,)))


def _saved_input(ctx: Any) -> Any:
    saved = ctx.saved_tensors
    return saved[0] if len(saved) == 1 else Fp8Tensor(*saved)


def _as_matrix(x: Operand) -> Any:
    return x.flatten(0, -2) if isinstance(x, Tensor) else x


class _Linear(torch.autograd.Function):
    """x @ weight.T, after all-gathering whichever is sharded. It saves only the shards."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, call: _LinearCall) -> Tensor:
        ctx.save_for_backward(x if call.has_wgrad else None)
        ctx.weight = weight  # the sink knows the weight by identity, which saving would not keep
        ctx.call = call
        ctx.input_dtype = x.dtype
        matrix = call.weight_sharding.gather(weight).flatten(0, -2)
        if not call.overlap:
            x = call.input_group.all_gather(x, call.input_dim).wait()
        if x.shape[-1] != matrix.shape[-1]:
            raise UserError(
                f"a linear layer that takes {matrix.shape[-1]} features on this rank got {x.shape[-1]}; "
                "a model's input goes through megalite.split_input, and a row-parallel layer follows a column-parallel"
            )
        outputs = len(matrix)
        matrix = call.gemm.cast_weight(matrix, weight)
        if call.overlap:
            product, _ = all_gather_matmul(x, matrix, call.gemm.forward, outputs, call.input_group)
            return add_bias(product, call.bias)
        if call.has_wgrad and call.input_group.size == 1:  # a shard is gathered again in backward, and cast then
            x, wgrad_x = call.gemm.cast_input(x)
            _save_input(ctx, wgrad_x)
        if call.bias is not None:
            return call.gemm.forward_with_bias(x, matrix, call.bias.flatten())
        return call.gemm.forward(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x = _saved_input(ctx)
        call: _LinearCall = ctx.call
        weight_sharding = call.weight_sharding
        group = call.input_group
        dim = call.input_dim
        gemm = call.gemm
        matrix = weight_sharding.gather(ctx.weight).flatten(0, -2)

        delayed = call.sink is not None and call.sink.delays_wgrad
        input_handle = None if delayed or not call.has_wgrad else group.all_gather(x, dim)
        grad, wgrad_grad = gemm.cast_grad(grad)
        dgrad_handle = None
        if ctx.needs_input_grad[0]:
            matrix = gemm.cast_weight(matrix, ctx.weight, for_dgrad=True)
            dgrad_handle = group.reduce_scatter(gemm.dgrad(grad, matrix).to(ctx.input_dtype), dim)

        def wgrad(main_grad: Tensor) -> None:
            gathered_x = (input_handle or group.all_gather(x, dim)).wait()
            with weight_sharding.gathered_grad(main_grad) as total:
                gemm.accumulate_wgrad(total.flatten(0, -2), _as_matrix(wgrad_grad), _as_matrix(gathered_x))

        weight_grad = weight_gradient(ctx.weight, wgrad, call.sink, postpone=call.postpone_wgrad)
        return dgrad_handle.wait() if dgrad_handle else None, weight_grad, None


class _OverlappedRowLinear(torch.autograd.Function):
    """reduce_scatter(x @ weight.T) over tokens, with the collective in chunks in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: Group, gemm: Gemm, sink: GradientSink | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.args = weight, group, gemm, sink
        matrix = gemm.cast_weight(weight, weight)
        return matmul_reduce_scatter(x, matrix, gemm.forward, len(weight), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        weight, group, gemm, sink = ctx.args
        matrix = gemm.cast_weight(weight, weight, for_dgrad=True)
        dgrad, grad_chunks = all_gather_matmul(grad, matrix, gemm.dgrad, weight.shape[1], group)

        def wgrad(main_grad: Tensor) -> None:
            gathered_grad = torch.stack(grad_chunks, dim=1).flatten(0, -2)
            gemm.accumulate_wgrad(main_grad, gathered_grad, x.flatten(0, -2))

        return dgrad, weight_gradient(weight, wgrad, sink), None, None, None


class _ParallelLinear(ShardedModule):
    """A layer without a `gemm` of its own takes the sink's."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, mpu: MPU, gemm: Gemm | None) -> None:
        super().__init__(mpu)
        self._gemm = gemm
        self._activations = ActivationSharding(mpu)

    def forward(self, x: Tensor, sink: GradientSink | None = None) -> Tensor:
        if isinstance(sink, Context):
            raise UserError(f"{type(self).__name__} takes context.sink as its second argument, not the context")
        return add_bias(self.without_bias(x, sink), self.bias)

    def without_bias(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        """Leave the bias for the caller to fuse into its next kernel, like Megatron's `skip_bias_add`."""
        raise NotImplementedError

    def use_gemm(self, gemm: Gemm) -> None:
        self._gemm = gemm

    def _choose_gemm(self, sink: GradientSink | None) -> Gemm:
        return self._gemm or (sink.gemm if sink else Gemm())


class ColumnParallelLinear(_ParallelLinear):
    """Maps the residual stream to this rank's shard of the outputs, zero-padded if TP does not divide them.

    With `parts`, the weight is that many matrices that are sharded alike, and the output has their shards side by side.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        mpu: MPU,
        *,
        bias: bool = True,
        std: float = 0.02,
        parts: int = 1,
        row_split: tuple[int, ...] = (),
        gemm: Gemm | None = None,
    ) -> None:
        super().__init__(mpu, gemm)
        self._activations.check_features("ColumnParallelLinear", inputs)
        output_shape = (outputs,) if parts == 1 else (parts, outputs)
        output_dim = len(output_shape) - 1
        sharding = {"tp": output_dim, "row": output_dim + 1}
        weight_spec = ParamSpec(
            shape=(*output_shape, inputs), kind="matrix", sharding=sharding, std=std, row_split=row_split
        )
        bias_spec = ParamSpec(shape=output_shape, kind="vector", sharding={"tp": output_dim})
        self.weight = self.declare("weight", weight_spec)
        self.bias = self.declare("bias", bias_spec) if bias else None

    def without_bias(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        return self._linear(x, sink, None)

    def with_detached_bias(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        """Add the bias in the GEMM, and leave its gradient for the caller to fuse, with `attach_bias_grad`."""
        return self._linear(x, sink, self.bias)

    def _linear(self, x: Tensor, sink: GradientSink | None, bias: Tensor | None) -> Tensor:
        call = _LinearCall(
            weight_sharding=WeightSharding2D(self.mpu.row, -1),
            input_group=self._activations.group,
            input_dim=self._activations.dim,
            overlap=self.mpu.layout.tp_overlap,
            gemm=self._choose_gemm(sink),
            sink=sink,
            postpone_wgrad=self.mpu.tp.size > 1 and self._activations.group.size == 1,
            has_wgrad=torch.is_grad_enabled() and needs_wgrad(self.weight, sink),
            bias=bias,
        )
        return _Linear.apply(x, self.weight, call)


class RowParallelLinear(_ParallelLinear):
    """Maps this rank's shard of the inputs back to the residual stream."""

    def __init__(
        self, inputs: int, outputs: int, mpu: MPU, *, bias: bool = True, std: float = 0.02, gemm: Gemm | None = None
    ) -> None:
        super().__init__(mpu, gemm)
        if inputs % mpu.tp.size:
            raise UserError(f"RowParallelLinear: {mpu.tp.size} TP ranks do not divide {inputs} inputs")
        self._outputs = outputs
        weight_spec = ParamSpec(shape=(outputs, inputs), kind="matrix", sharding={"row": 0, "tp": 1}, std=std)
        bias_spec = ParamSpec(shape=(outputs,), kind="vector", sharding=self._activations.param_sharding(0))
        self.weight = self.declare("weight", weight_spec)
        self.bias = self.declare("bias", bias_spec) if bias else None

    def without_bias(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        gemm = self._choose_gemm(sink)
        if self.mpu.layout.tp_overlap:
            return _OverlappedRowLinear.apply(x, self.weight, self.mpu.tp, gemm, sink)
        call = _LinearCall(
            weight_sharding=WeightSharding2D(self.mpu.row, 0),
            input_group=self.mpu.group(),  # of this rank alone
            input_dim=0,
            overlap=False,
            gemm=gemm,
            sink=sink,
            postpone_wgrad=self._activations.group.size > 1,
            has_wgrad=torch.is_grad_enabled() and needs_wgrad(self.weight, sink),
        )
        partial = _Linear.apply(x, self.weight, call)
        return self._activations.reduce(partial, self._outputs, sink.run_postponed if sink else None)


class ReplicatedLinear(_ParallelLinear):
    """A layer that every rank holds whole, with no bias. It takes tokens with all of their features."""

    def __init__(self, inputs: int, outputs: int, mpu: MPU, *, std: float, gemm: Gemm) -> None:
        super().__init__(mpu, gemm)
        self.weight = self.declare("weight", ParamSpec(shape=(outputs, inputs), kind="matrix", std=std))
        self.bias = None

    def without_bias(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        alone = self.mpu.group()
        call = _LinearCall(
            weight_sharding=WeightSharding2D(alone, 0),
            input_group=alone,
            input_dim=0,
            overlap=False,
            gemm=self._choose_gemm(sink),
            sink=sink,
            postpone_wgrad=False,
            has_wgrad=torch.is_grad_enabled() and needs_wgrad(self.weight, sink),
        )
        return _Linear.apply(x, self.weight, call)


def parallel_linears(module: nn.Module) -> list[_ParallelLinear]:
    return [each for each in module.modules() if isinstance(each, _ParallelLinear)]
