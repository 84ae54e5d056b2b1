"""The feed-forward half of a block."""

from torch import Tensor, nn

from megalite.core.kernels import pointwise
from megalite.core.tensor_parallel.linear import ColumnParallelLinear, RowParallelLinear
from megalite.core.units import GradientSink
from megalite.model.builder import Parts


class MLP(nn.Module):
    def __init__(self, parts: Parts, ffn: int, *, bias: bool) -> None:
        super().__init__()
        config, mpu, hidden = parts.config, parts.mpu, parts.config.hidden_size
        matrices = 2 if config.swiglu else 1  # the gate, then the values
        self.linear_fc1 = ColumnParallelLinear(
            hidden, ffn, mpu, std=config.init_method_std, bias=bias, parts=matrices, gemm=parts.kernels.gemm
        )
        self.linear_fc2 = RowParallelLinear(ffn, hidden, mpu, std=parts.output_std, bias=bias, gemm=parts.kernels.gemm)
        self._activation = config.activation
        self._activate = parts.kernels.compile(pointwise.bias_activation)

    def forward(self, x: Tensor, sink: GradientSink | None) -> Tensor:
        """The caller adds `linear_fc2.bias`."""
        x = self._activate(self.linear_fc1.without_bias(x, sink), self.linear_fc1.bias, self._activation)
        return self.linear_fc2.without_bias(x, sink)
