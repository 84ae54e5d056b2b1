"""A mixture of experts, in place of a block's MLP."""

from torch import Tensor, nn

from megalite.core.expert_parallel import GroupedLinear, TokenDispatcher
from megalite.core.kernels import pointwise
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.units import Context, GradientSink, WithStats
from megalite.model.builder import Parts
from megalite.model.mlp import MLP
from megalite.model.router import Gate, Router


def _activate_and_weigh(x: Tensor, biases: Tensor | None, experts: Tensor, weights: Tensor, kind: str) -> Tensor:
    """The router's weight goes in before the second matmul, whose wide result then need not be saved."""
    biased = x if biases is None else x + biases.flatten(1).to(weights.dtype)[experts]
    return (pointwise.bias_activation(biased, None, kind) * weights[:, None]).to(x.dtype)


def _add_weighed_biases(x: Tensor, biases: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    return (x + biases.to(weights.dtype)[experts] * weights[:, None]).to(x.dtype)


class Experts(nn.Module):
    def __init__(self, count: int, parts: Parts) -> None:
        super().__init__()
        config, mpu, bias = parts.config, parts.mpu, not parts.config.disable_bias_linear
        hidden, width, matrices = config.hidden_size, config.expert_size, 2 if config.swiglu else 1
        matmuls, std = parts.kernels.gemm, config.init_method_std
        self.up = GroupedLinear(count, (matrices, width, hidden), mpu, matmuls, row_parallel=False, bias=bias, std=std)
        self.down = GroupedLinear(
            count, (hidden, width), mpu, matmuls, row_parallel=True, bias=bias, std=parts.output_std
        )
        self._activation, self._slices = config.activation, mpu.layout.etp
        self._activate_and_weigh = parts.kernels.compile(_activate_and_weigh, dynamic=True)
        self._add_weighed_biases = parts.kernels.compile(_add_weighed_biases, dynamic=True)

    def forward(self, x: Tensor, weights: Tensor, dispatch: TokenDispatcher, sink: GradientSink | None) -> Tensor:
        x, weights = self.up(dispatch.dispatch(x), dispatch, sink), dispatch.dispatch_probs(weights)
        compiled = len(x) > 1  # 0 and 1 rows would each compile anew, in the middle of a run
        x = (self._activate_and_weigh if compiled else _activate_and_weigh)(
            x, self.up.bias, dispatch.expert_of_row, weights, self._activation
        )
        x = self.down(x, dispatch, sink)
        if self.down.bias is not None:  # each slice of an expert adds its share
            x = (self._add_weighed_biases if compiled else _add_weighed_biases)(
                x, self.down.bias, dispatch.expert_of_row, weights / self._slices
            )
        return dispatch.combine(x)


class MixtureOfExperts(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        shared_width = parts.config.moe_shared_expert_intermediate_size
        self.router = Router(parts)
        self.experts = Experts(self.router.experts, parts)
        self.shared = MLP(parts, shared_width, bias=False) if shared_width else None
        self.shared_gate = Gate(1, parts, bias=False) if shared_width and parts.config.moe_shared_expert_gate else None
        self._mpu, self._stream = parts.mpu, ActivationSharding(parts.mpu)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, WithStats | None]:
        tokens, sink = self._stream.to_token_shards(x), context.sink
        logits = self.router(tokens, sink)
        chosen, weights = self.router.choose(logits)
        tallied = self.router.measure(logits, chosen, context.inputs.batch_size) if context.training else None
        dispatch = TokenDispatcher(chosen, self.router.experts, self._mpu)
        out = self._stream.from_token_shards(self.experts(tokens, weights, dispatch, sink))
        if self.shared is None:
            return out, tallied
        shared = self.shared(x, sink)
        if self.shared_gate is not None:
            shared = shared * self._stream.from_token_shards(
                self.shared_gate(tokens, sink).sigmoid(), per_token=True
            ).to(x.dtype)
        return out + shared, tallied
