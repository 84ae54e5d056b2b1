"""Runs one PP rank's program: its F, B and W actions, and the sends and receives between them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from megalite.core.comm import AsyncHandle
from megalite.core.mpu import MPU
from megalite.core.pipeline.program import Program, Receive, Send, has_consumer, producer_of
from megalite.core.pipeline.schedules import Action, B, F, W
from megalite.core.pipeline.stage import Stage, UnitLosses
from megalite.core.pipeline.unit_runner import Grads
from megalite.core.units import Context, Hidden, tensors_of
from megalite.core.zero.param_gather import ParamGatherer
from megalite.errors import UserError

_TIMER_NAMES = {F: "forward", B: "backward", W: "weight gradients"}

MessageType = Sequence[tuple[torch.dtype, tuple[int, ...]]]  # the dtype and shape of each tensor


class PipelineExecutor:
    """`message_types` says what passes between each stage and the next, so no shapes are exchanged."""

    def __init__(
        self,
        stages: Mapping[int, Stage],  # this rank's, by their number in the pipeline
        num_stages: int,
        gatherer: ParamGatherer,
        mpu: MPU,
        message_types: Sequence[MessageType],
    ) -> None:
        self.stages = stages
        self._num_stages = num_stages
        self._gatherer = gatherer
        self._mpu = mpu
        self._message_types = message_types

    def run(self, program: Program, make_context: Callable[[int], Context]) -> list[UnitLosses]:
        actions = [op for op in program if isinstance(op, Action)]
        self._begin(actions)
        final_action = {action.stage: action for action in actions}
        messages: dict[Action, list[AsyncHandle]] = {}  # by the action that produced them
        sends: dict[int, list[AsyncHandle]] = {}  # by peer
        results = []
        for op in program:
            if isinstance(op, Receive):
                messages[op.source] = self._start(op, self._empty_message(op.source))
                continue
            if isinstance(op, Send):
                _wait(sends.get(op.peer, []))  # bounds the tensors that sends keep alive
                sends[op.peer] = self._start(op, _wait(messages.pop(op.source)))
                continue

            stage = self.stages[op.stage]
            final = op == final_action[op.stage]
            producer = producer_of(op, self._num_stages)
            tensors: Grads = _wait(messages.pop(producer)) if producer else ()
            with self._mpu.timer.range(_TIMER_NAMES[op.type], f"of stage {op.stage}, microbatch {op.microbatch}"):
                if op.type is F:
                    hidden, losses = stage.forward(op.microbatch, _as_hidden(tensors), make_context(op.microbatch))
                    tensors = tensors_of(hidden)
                    results += losses
                    del hidden
                elif op.type is B:
                    tensors = stage.backward(op.microbatch, tensors, last_microbatch=final)
                else:
                    stage.wgrad(op.microbatch, last_microbatch=final)
            if has_consumer(op, self._num_stages):
                messages[op] = [AsyncHandle(x) for x in self._as_message(op, tensors)]
        for handles in sends.values():
            _wait(handles)
        self._end()
        return results

    def warm_up_p2p(self, program: Program) -> None:
        """NCCL allocates a pair's buffers at their first message, which would be when memory is fullest."""
        for op in program:
            if not isinstance(op, Action):
                _wait(self._start(op, [torch.zeros(1, device=self._mpu.device)]))

    def warm_up_compile(self, context: Context) -> None:
        """Run a forward and a backward pass with noise in place of messages. This leaves meaningless gradients.

        Zeros would send every token to the same experts, whose rank might not have the memory.
        """
        generator = torch.Generator(self._mpu.device).manual_seed(self._mpu.rank)
        actions = [Action(action_type, stage, 0) for stage in self.stages for action_type in (F, B)]
        self._begin(actions)
        for action in actions:
            stage = self.stages[action.stage]
            noise = []
            producer = producer_of(action, self._num_stages)
            if producer:
                noise = [x.normal_(generator=generator) for x in self._empty_message(producer)]
            if action.type is F:
                stage.forward(0, _as_hidden(noise), context)
            else:
                stage.backward(0, noise, last_microbatch=True)
                if stage.delay_wgrad:
                    stage.wgrad(0, last_microbatch=True)
        self._end()

    def _begin(self, actions: Sequence[Action]) -> None:
        training = any(action.type is B for action in actions)
        for stage in self.stages.values():
            stage.begin(training=training)
        self._gatherer.begin(unit for action in actions for unit in self.stages[action.stage].weight_uses(action.type))

    def _end(self) -> None:
        assert not any(stage.unfinished for stage in self.stages.values())
        self._gatherer.end()

    def _start(self, op: Send | Receive, message: Sequence[Tensor]) -> list[AsyncHandle]:
        pp_rank = self._mpu.pp.index
        if isinstance(op, Send):
            return [self._mpu.p2p_group(pp_rank, op.peer).send(x, op.peer) for x in message]
        return [self._mpu.p2p_group(op.peer, pp_rank).receive(x, op.peer) for x in message]

    def _type_of(self, producer: Action) -> MessageType:
        return self._message_types[producer.stage if producer.type is F else producer.stage - 1]

    def _empty_message(self, producer: Action) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype, device=self._mpu.device) for dtype, shape in self._type_of(producer)]

    def _as_message(self, producer: Action, tensors: Grads) -> list[Tensor]:
        expected = list(self._type_of(producer))
        present = [x for x in tensors if x is not None]
        if 0 < len(present) < len(tensors):  # a stage that did not use one of its inputs gives it no gradient
            pairs = zip(tensors, expected, strict=True)
            present = [present[0].new_zeros(shape) if x is None else x for x, (_, shape) in pairs]
        found = [(x.dtype, tuple(x.shape)) for x in present]
        if found != expected:
            raise UserError(
                f"a stage must pass on {_describe(expected)}, not {_describe(found)}; see Model's hidden_shape"
            )
        return [x.contiguous() for x in present]


def _as_hidden(message: Grads) -> Hidden:
    tensors = tuple(x for x in message if x is not None)
    if len(tensors) > 1:
        return tensors
    return tensors[0] if tensors else None


def _wait(handles: Sequence[AsyncHandle]) -> list[Tensor]:
    return [handle.wait() for handle in handles]


def _describe(tensors: MessageType) -> str:
    return " and ".join(f"{dtype} {shape}" for dtype, shape in tensors) or "nothing"
