"""The update of buckets that keep something in 16 bits: gradients, master weights with remainders, or moments.

The arithmetic is always in at least fp32. One compiled kernel widens, updates and rounds a whole bucket. Without it,
chunks are widened for the rule's own `update_many`, so that any elementwise rule works and the temporaries stay small.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megalite.core.kernels.backends import Kernels
from megalite.core.optimizer.bf16_state import chunk_size, dither_of, join_main, round_dithered, split_main
from megalite.core.optimizer.update_rules import CompilableRule, StepSettings, UpdateTensors
from megalite.core.units import accumulation_dtype
from megalite.core.zero.buckets import ALIGNMENT, REMAINDER, Bucket


class NarrowUpdate:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._compiles = kernels.compiled and not kernels.config.no_fused_adam
        self._compiled_pass: Callable[..., None] | None = None

    def __call__(self, buckets: Sequence[Bucket], settings: StepSettings) -> None:
        """Update buckets that have one rule and one device, and that all have 16-bit state or all lack it."""
        rule = self.compiled_rule(buckets[0])
        if rule:
            numbers = self._device_vector([*rule.coefficients(settings), dither_of(settings.step)])
            for bucket in buckets:
                self._in_one_pass(bucket, rule, numbers)
        else:
            for bucket in buckets:
                self._in_chunks(bucket, settings)

    def compiled_rule(self, bucket: Bucket) -> CompilableRule | None:
        """Return the bucket's rule, if the compiled kernel updates it."""
        rule = bucket.param_group.rule
        compiles = self._compiles and bucket.has_16_bit_state and not bucket.policy.offload_optimizer
        return rule if compiles and isinstance(rule, CompilableRule) else None

    def _in_one_pass(self, bucket: Bucket, rule: CompilableRule, numbers: Tensor) -> None:
        if self._compiled_pass is None:
            self._compiled_pass = self._kernels.compile(_update_pass, dynamic=True)
            self._kernels.ran.add("compiled update")
        group = bucket.param_group
        dithered = tuple(name in group.dithered_states for name in group.rule.states)
        grad = bucket.grads.shard.view(-1, ALIGNMENT)
        kept = {name: flat.view(-1, ALIGNMENT) for name, flat in bucket.state.items()}
        states = [kept[name] for name in group.rule.states]
        self._compiled_pass(rule.formula, dithered, numbers, grad, kept["weight"], kept.get(REMAINDER), *states)

    def _in_chunks(self, bucket: Bucket, settings: StepSettings) -> None:
        group = bucket.param_group
        grad = bucket.grads.for_update
        size = chunk_size(grad.device)
        for begin in range(0, len(grad), size):
            chunk = slice(begin, begin + size)
            kept = {name: flat[chunk] for name, flat in bucket.state.items()}
            main = join_main(kept["weight"], kept[REMAINDER]) if REMAINDER in kept else kept["weight"]
            states = {name: [kept[name].to(main.dtype)] for name in group.rule.states}  # copies, if they are bf16
            tensors = UpdateTensors([main], [grad[chunk].to(main.dtype)], states)
            group.rule.update_many(tensors, settings, self._kernels)
            del tensors  # or the next chunk would be widened beside it
            if REMAINDER in kept:
                split_main(main, kept["weight"], kept[REMAINDER])
            for name, [state] in states.items():
                if name in group.dithered_states:
                    kept[name].copy_(round_dithered(state, dither_of(settings.step)))
                elif name in group.bf16_states:
                    kept[name].copy_(state)

    def _device_vector(self, numbers: Sequence[float]) -> Tensor:
        """The numbers travel as a kernel's arguments, because a copy from the host would block."""
        vector = torch.zeros(len(numbers), dtype=accumulation_dtype(self._kernels.dtype), device=self._kernels.device)
        torch._foreach_add_(vector.unbind(), [float(number) for number in numbers])
        return vector


def _update_pass(
    formula: Callable[..., Sequence[Tensor]],
    dithered: Sequence[bool],  # for each state
    numbers: Tensor,  # the formula's coefficients, and then the dither
    grad: Tensor,  # [rows, ALIGNMENT], like those that follow
    weight: Tensor,
    remainder: Tensor | None,
    *states: Tensor,
) -> None:
    torch._check(weight.shape[1] == ALIGNMENT)  # if both sizes were dynamic, a GPU would load 2 bytes at a time
    main = weight if remainder is None else join_main(weight, remainder)
    main, *new_states = formula(main, grad.to(main.dtype), [x.to(main.dtype) for x in states], numbers[:-1])
    if remainder is None:
        weight.copy_(main)
    else:
        split_main(main, weight, remainder)
    for state, new_state, is_dithered in zip(states, new_states, dithered, strict=True):
        state.copy_(round_dithered(new_state, numbers[-1].int()) if is_dithered else new_state)
