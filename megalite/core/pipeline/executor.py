"""Runs one rank's program."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from megalite.core.comm import AsyncHandle
from megalite.core.mpu import MPU
from megalite.core.pipeline.program import Program, Receive, Send, producer_of
from megalite.core.pipeline.schedules import Action, ActionType
from megalite.core.pipeline.stage import Outcome, Stage
from megalite.core.units import Context
from megalite.core.zero.param_gather import ParamGatherer
from megalite.errors import UserError

_RANGES = {ActionType.FORWARD: "forward", ActionType.BACKWARD: "backward", ActionType.WGRAD: "weight gradients"}


class Executor:
    """Every message has the same shape and dtype, so none is announced."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        stage_count: int,
        gatherer: ParamGatherer,
        mpu: MPU,
        hidden_shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> None:
        self.stages, self._count, self._gatherer = stages, stage_count, gatherer
        self._mpu, self._shape, self._dtype = mpu, hidden_shape, dtype

    def run(self, program: Program, make_context: Callable[[int], Context]) -> list[Outcome]:
        computes = [action for action in program if isinstance(action, Action)]
        self._begin(computes)
        defers = any(action.type is ActionType.WGRAD for action in computes)
        finals = set({action.stage: action for action in computes}.values())
        inputs: dict[Action, AsyncHandle] = {}  # by the action that gave them
        sending: dict[int, AsyncHandle] = {}
        outcomes = []
        for action in program:
            if isinstance(action, Receive):
                inputs[action.source] = self._start(action, self._new_message())
            elif isinstance(action, Send):
                if action.peer in sending:
                    sending[action.peer].wait()  # bounds the tensors that sends keep alive
                sending[action.peer] = self._start(action, inputs.pop(action.source).wait())
            else:
                (direction, number, microbatch), last = action, action in finals
                stage, source = self.stages[number], producer_of(action, self._count)
                x = inputs.pop(source).wait() if source else None
                with self._mpu.timer.range(_RANGES[direction], f"of stage {number}, microbatch {microbatch}"):
                    if direction is ActionType.FORWARD:
                        x, own = stage.forward(microbatch, x, make_context(microbatch))
                        outcomes += own
                    elif direction is ActionType.BACKWARD:
                        x = stage.backward(microbatch, x, defer=defers, last=last)
                    else:
                        stage.weight_gradients(microbatch, last=last)
                if (
                    number
                    != {ActionType.FORWARD: self._count - 1, ActionType.BACKWARD: 0, ActionType.WGRAD: number}[
                        direction
                    ]
                ):
                    inputs[action] = AsyncHandle(self._checked(x))
        for pending in sending.values():
            pending.wait()
        self._end()
        return outcomes

    def connect(self, program: Program) -> None:
        """NCCL gives a pair its buffers at their first message, which would be when memory is fullest."""
        for action in program:
            if not isinstance(action, Action):
                self._start(action, torch.zeros(1, device=self._mpu.device)).wait()

    def rehearse(self, context: Context) -> None:
        """Run a forward and a backward pass with noise in place of messages. It leaves meaningless gradients.

        Zeros would send every token to the same experts, whose rank might not have the memory.
        """
        noise = torch.Generator(self._mpu.device).manual_seed(self._mpu.rank)
        actions = [
            Action(direction, number, 0)
            for number in self.stages
            for direction in (ActionType.FORWARD, ActionType.BACKWARD)
        ]
        self._begin(actions)
        for action in actions:
            x = self._new_message().normal_(generator=noise) if producer_of(action, self._count) else None
            if action.type is ActionType.FORWARD:
                self.stages[action.stage].forward(0, x, context)
            else:
                self.stages[action.stage].backward(0, x, defer=False, last=True)
        self._end()

    def _begin(self, actions: Sequence[Action]) -> None:
        training = any(action.type is ActionType.BACKWARD for action in actions)
        for stage in self.stages.values():
            stage.begin(training=training)
        self._gatherer.begin(unit for action in actions for unit in self.stages[action.stage].uses(action.type))

    def _end(self) -> None:
        assert not any(stage.unfinished for stage in self.stages.values())
        self._gatherer.end()

    def _start(self, action: Send | Receive, message: Tensor) -> AsyncHandle:
        place = self._mpu.pp.index
        if isinstance(action, Send):
            return self._mpu.p2p_group(place, action.peer).send(message, action.peer)
        return self._mpu.p2p_group(action.peer, place).receive(message, action.peer)

    def _new_message(self) -> Tensor:
        return torch.empty(self._shape, dtype=self._dtype, device=self._mpu.device)

    def _checked(self, message: Tensor | None) -> Tensor:
        if message is None or (message.shape, message.dtype) != (self._shape, self._dtype):
            found = "nothing" if message is None else f"{message.dtype} {tuple(message.shape)}"
            raise UserError(f"a stage must pass on {self._dtype} {self._shape}, not {found}; see Model's hidden_shape")
        return message.contiguous()
