"""Finds the fastest layouts that fit.

Running the units costs the most, and depends on a layer's *shape*: its tensor, context and expert sizes and the
micro-batch. So the search climbs from shape to neighbouring shape, and tries every pipeline and ZeRO stage at each.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megalite.config.flags import listed
from megalite.config.job import Config
from megalite.core.layout import layout_of
from megalite.errors import UserError
from megalite.planner.choices import Choice, Choices, apply, problems
from megalite.planner.cluster import GIB
from megalite.planner.predictor import Prediction, Predictor

_BEAM = 2  # the search ends when this many best shapes have no neighbour left to try
_PIPELINES, _HOPE = 3, 1.02  # after so many that fit a shape, another must promise to be this much faster
_MARGIN = 1.1  # a layout is dropped if by the rough time it is this much slower than the best

Shape = tuple[int, ...]  # a place on each of the layer's axes


class Plan(NamedTuple):
    choice: Choice
    prediction: Prediction


def search(config: Config, choices: Choices, predictor: Predictor, count: int) -> list[Plan]:
    """At most `count` plans, the fastest first."""
    climb = _Climb(config, choices, predictor)
    climb.run()
    distinct: dict[object, Plan] = {}
    for plan in sorted(climb.fitting, key=lambda plan: plan.prediction.rough_seconds):
        job = plan.prediction.config
        key = layout_of(job), job.pipeline_shape, job.run.micro_batch_size, job.parallel.sharding_stage
        distinct.setdefault(key, plan)
    finalists = list(distinct.values())[: count + 8]
    return sorted(finalists, key=lambda plan: plan.prediction.time.seconds)[:count]


class _Climb:
    def __init__(self, config: Config, choices: Choices, predictor: Predictor) -> None:
        self._config, self._choices, self._predict, self._axes = config, choices, predictor, choices.layer_axes()
        self._layouts = functools.cache(self._valid_layouts)
        self._scores: dict[Shape, tuple[float, float]] = {}  # the best time and, if nothing fits, the least fullness
        self._best = math.inf
        self._fewest_problems: list[str] = []
        self._leanest: Prediction | None = None
        self.fitting: list[Plan] = []

    def run(self) -> None:
        tensor_sizes, *others = (range(len(axis)) for axis in self._axes)
        for size in reversed(tensor_sizes):
            self._score_first((size, *rest) for rest in itertools.product(*others))
        if not self._scores:
            raise UserError(
                f"no layout of {self._config.world_size} ranks is valid with these flags. "
                f"The nearest has this: {listed(self._fewest_problems)}"
            )
        done: set[Shape] = set()
        while todo := [x for x in sorted(self._scores, key=self._scores.__getitem__)[:_BEAM] if x not in done]:
            done.add(shape := todo[0])
            for axis, place in enumerate(shape):
                for way in (range(place + 1, len(self._axes[axis])), range(place - 1, -1, -1)):
                    self._score_first((*shape[:axis], other, *shape[axis + 1 :]) for other in way)
        if not self.fitting and (lean := self._leanest):
            raise UserError(
                f"no layout fits: the leanest ({layout_of(lean.config)}) needs {lean.memory.total / GIB:,.1f} GiB on a "
                f"GPU, which has {lean.cluster.usable_memory / GIB:,.1f} usable, and {lean.memory.host / GIB:,.1f} on "
                f"the host, which has {lean.cluster.host_memory / GIB:,.1f} for each. Add GPUs, or fix fewer flags"
            )

    def _score_first(self, shapes: Iterator[Shape]) -> None:
        if (shape := next(filter(self._layouts, shapes), None)) and shape not in self._scores:
            self._scores[shape] = self._score(self._layouts(shape))

    def _valid_layouts(self, shape: Shape) -> list[Choice]:
        layer = {name: x for axis, place in zip(self._axes, shape, strict=True) for name, x in axis[place].items()}
        config, valid = apply(self._config, layer), []
        if layer.get("sequence_parallel") and config.parallel.tensor_model_parallel_size == 1:
            return []
        for pipeline in self._choices.pipelines(config):
            if not (found := problems(apply(config, pipeline))):
                valid.append(layer | pipeline)
            elif not self._fewest_problems or len(found) < len(self._fewest_problems):
                self._fewest_problems = found
        if not valid and not self._fewest_problems:
            self._fewest_problems = problems(config) or ["the pipeline's flags need more ranks or layers"]
        return valid

    def _score(self, layouts: Sequence[Choice]) -> tuple[float, float]:
        """Savings only cost time, so the layouts are tried in the order of their times without any."""
        jobs = {self._predict.pipeline_key(job := apply(self._config, x)): (x, job) for x in reversed(layouts)}
        starts = sorted((self._predict.least_seconds(job), -n, x, job) for n, (x, job) in enumerate(jobs.values()))
        best, leanest, found = math.inf, math.inf, 0
        for seconds, _, layout, job in starts:
            if seconds > self._best * _MARGIN or (found >= _PIPELINES and seconds * _HOPE > best):
                return best if found else seconds * _MARGIN, leanest
            recomputations, own_best = self._choices.recomputations(job), math.inf
            for ladder in self._choices.shardings(job):
                limit = min(own_best, best * _HOPE if found >= _PIPELINES else self._best * _MARGIN)
                for plan in self._save([layout | rung | recomputations[0] for rung in ladder], recomputations, limit):
                    if plan.prediction.fits:
                        self.fitting.append(plan)
                        own_best = min(own_best, plan.prediction.rough_seconds)
                    elif self._best == math.inf:
                        leanest = min(leanest, plan.prediction.fullness)
                        if self._leanest is None or leanest < self._leanest.fullness:
                            self._leanest = plan.prediction
            best, self._best, found = min(best, own_best), min(self._best, own_best), found + (own_best < math.inf)
        return best, leanest

    def _save(self, ladder: Sequence[Choice], recomputations: Sequence[Choice], limit: float) -> Iterator[Plan]:
        """The least offload that fits, the least recomputation, or both, if they may take less time than `limit`."""
        plain = self._plan(ladder[0])
        if plain.prediction.rough_seconds > limit:
            return
        if plain.prediction.fits:
            yield plain
            return
        yield from self._recompute(plain, recomputations, limit)
        memory = plain.prediction.first_memory
        movable = memory.optimizer + memory.weights * (plain.prediction.config.parallel.sharding_stage == 3)
        if len(ladder) > 1 and _seconds_with_recomputation(plain.prediction, movable) <= limit:
            if (offloaded := self._least(ladder[1:])).prediction.fits:
                yield offloaded
            else:
                yield from self._recompute(offloaded, recomputations, limit)

    def _recompute(self, plain: Plan, recomputations: Sequence[Choice], limit: float) -> Iterator[Plan]:
        if _seconds_with_recomputation(plain.prediction) <= limit:
            yield (least := self._least([plain.choice | each for each in recomputations]))
            if least.prediction.fits and (selective := self._choices.selective()):
                yield self._plan(plain.choice | selective)

    def _least(self, choices: Sequence[Choice]) -> Plan:
        """The first that fits, or else the last. Each takes less of the GPU's memory than the one before."""
        plan, last = functools.cache(lambda place: self._plan(choices[place])), len(choices) - 1

        def suffices(place: int) -> bool:
            return plan(place).prediction.fits_gpu

        return plan(bisect.bisect_left(range(last), True, key=suffices) if suffices(last) else last)

    def _plan(self, choice: Choice) -> Plan:
        return Plan(choice, self._predict(apply(self._config, choice)))


def _seconds_with_recomputation(plain: Prediction, offloaded: float = 0) -> float:
    """A low estimate: to drop a share of the activations, that share of the forward passes runs again."""
    memory = plain.first_memory
    share = max(memory.total - offloaded - plain.cluster.usable_memory, 0) / max(memory.activations, 1)
    return plain.rough_seconds * (1 + share / 4) if share <= 1 else math.inf
