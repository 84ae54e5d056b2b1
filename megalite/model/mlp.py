"""The MLP: an activation, gated or not, between a column-parallel and a row-parallel layer."""

from torch import Tensor, nn

from megalite.config.layer_spec import MLPSpec
from megalite.core.kernels import pointwise
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megalite.core.units import Context
from megalite.model.setup import ModelSetup
from megalite.model.sublayer import Unbiased, call_linear


class MLP(nn.Module):
    cuts_sequences = True

    def __init__(self, name: str, spec: MLPSpec, setup: ModelSetup) -> None:
        super().__init__()
        hidden_size = setup.model_config.hidden_size
        std = setup.hidden_std
        gemm = setup.kernels.gemm
        self.linear_fc1 = ColumnParallelLinear(
            hidden_size, spec.width, setup.mpu, std=std, bias=spec.bias, parts=spec.input_matrices, gemm=gemm
        )
        self.linear_fc2 = RowParallelLinear(
            spec.width, hidden_size, setup.mpu, std=setup.output_std, bias=spec.bias, gemm=gemm
        )
        self._spec = spec
        self._bias_activation = setup.kernels.compile(pointwise.bias_activation)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return pointwise.add_bias(*self.without_bias(x, context))

    def without_bias(self, x: Tensor, context: Context) -> Unbiased:
        x, bias = call_linear(self.linear_fc1, x, context)
        x = self._bias_activation(x, bias, self._spec)
        return call_linear(self.linear_fc2, x, context)
