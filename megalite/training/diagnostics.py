"""A look inside one step: the norms of each layer, and the loss of each sample and corpus.

It is computed only for the steps of --log-layer-stats-interval and for spikes, and changes no bit of the run.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from megalite.core.mpu import MPU
from megalite.core.sharding import LocalShard
from megalite.core.units import Measurements, Unit, unit_names
from megalite.core.zero.buckets import sum_of_squares
from megalite.core.zero.store import ParameterStore

_LAYER_NAMES = {"decoder": "decoder.final_layernorm", "": "output_layer"}  # of the units with Megatron's odd prefixes
_MOST_NAMED = 3
_MIN_NAMED_SHARE = 0.05

Key = TypeVar("Key")
CorpusOf = Callable[[int], str | None]  # the corpus of a training sample, given its number in the run


@dataclass(frozen=True)
class StepDiagnostics:
    """The same on every rank."""

    layers: Mapping[str, Mapping[str, float]]  # by quantity, and then by layer
    sample_losses: Mapping[int, tuple[float, float]]  # by number in the run: the weighted sum of losses, and of weights

    def loss_by_corpus(self, corpus_of: CorpusOf) -> dict[str, float]:
        """Return the token mean of each corpus that the step has read."""
        losses: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for sample, (loss, weight) in self.sample_losses.items():
            corpus = corpus_of(sample)
            if corpus is not None:
                losses[corpus] += loss
                weights[corpus] += weight
        return {corpus: losses[corpus] / weights[corpus] for corpus in losses}

    def values(self, corpus_of: CorpusOf) -> dict[str, float]:
        """Return everything under its tag in the dashboards."""
        values = {f"lm loss by corpus/{corpus}": loss for corpus, loss in self.loss_by_corpus(corpus_of).items()}
        for quantity, by_layer in self.layers.items():
            values |= {f"layer-{quantity}/{layer}": value for layer, value in by_layer.items()}
        return values

    def describe_outliers(self, corpus_of: CorpusOf) -> Iterator[str]:
        """Name the layers with most of the gradient, and the corpora and the sample with the highest loss."""
        squares = {layer: norm**2 for layer, norm in self.layers["grad-norm"].items()}
        shares = {layer: square / sum(squares.values()) for layer, square in _largest(squares)}
        least = min(_MIN_NAMED_SHARE, max(shares.values()))
        layers = ", ".join(f"{layer} ({share:.0%})" for layer, share in shares.items() if share >= least)
        yield f"the squared norm is largest in {layers}"
        if not self.sample_losses:
            return
        losses, weights = zip(*self.sample_losses.values(), strict=True)
        yield f"the loss is {sum(losses) / sum(weights):.4g}"
        by_corpus = self.loss_by_corpus(corpus_of)
        if len(by_corpus) > 1:
            corpora = ", ".join(f"{corpus} ({loss:.4g})" for corpus, loss in _largest(by_corpus))
            yield f"the corpora with the highest are {corpora}"
        sample, loss = _largest({sample: loss / weight for sample, (loss, weight) in self.sample_losses.items()})[0]
        source = f" of {corpus_of(sample)}" if by_corpus else ""
        yield f"the worst sample is {sample:,}{source} ({loss:.4g})"


def _largest(values: Mapping[Key, float]) -> list[tuple[Key, float]]:
    return sorted(values.items(), key=lambda item: -item[1])[:_MOST_NAMED]


def layer_names(units: Sequence[Unit]) -> dict[Unit, str]:
    return {unit: _LAYER_NAMES.get(name, name) for unit, name in zip(units, unit_names(units), strict=True)}


class StepProbe:
    """Measures around one update. All ranks make one before it, and call `finish` after it.

    A layer is a unit, and a tied weight belongs to the first that has it.
    """

    def __init__(
        self, units: Sequence[Unit], store: ParameterStore, mpu: MPU, loss_scale: float, *, updates: bool
    ) -> None:
        self._store = store
        self._mpu = mpu
        self._names = layer_names(units)
        self._layers = list(dict.fromkeys(self._names.values()))
        self._layer_of = {spec: self._names[unit] for unit in reversed(units) for spec in store.specs_of(unit)}
        # The optimizer may overwrite the gradients.
        self._grad_squares = self._squares_by_layer(self._owned("gradient")) / loss_scale**2
        # On the host, since the device may have no room for another copy.
        self._weights = [shard.values.to("cpu", copy=True) for shard in self._owned("weight")] if updates else None

    def finish(self, measurements: Measurements, samples: range) -> StepDiagnostics:
        """`samples` are the step's, by their numbers in the run."""
        squares = {"grad-norm": self._grad_squares, "weight-norm": self._squares_by_layer(self._owned("weight"))}
        if self._weights is not None:
            squares["update-norm"] = self._squares_by_layer(self._updates(self._weights))
        local = [
            torch.stack(list(squares.values())),
            self._activations(measurements),
            self._losses(measurements, samples),
        ]
        norms, activations, losses = (self._mpu.world.all_reduce(x).wait().tolist() for x in local)

        has_weights = {layer for spec, layer in self._layer_of.items() if spec.kind != "statistic"}
        layers = {}
        for quantity, row in zip(squares, norms, strict=True):
            by_layer = zip(self._layers, row, strict=True)
            layers[quantity] = {layer: math.sqrt(square) for layer, square in by_layer if layer in has_weights}
        outputs = zip(self._layers, activations, strict=True)
        layers["activation-rms"] = {layer: math.sqrt(square / count) for layer, (square, count) in outputs if count}
        sample_losses = {
            sample: (loss, weight) for sample, (loss, weight) in zip(samples, losses, strict=True) if weight
        }
        return StepDiagnostics(layers, sample_losses)

    def _owned(self, state: str) -> Iterator[LocalShard]:
        shards = self._store.local_shards(state, owned_only=True)
        return (shard for shard in shards if shard.spec.kind != "statistic")

    def _updates(self, before: Sequence[Tensor]) -> Iterator[LocalShard]:
        for shard, old in zip(self._owned("weight"), before, strict=True):
            yield LocalShard(shard.spec, shard.box, old.to(shard.values.device).sub_(shard.values))

    def _squares_by_layer(self, shards: Iterable[LocalShard]) -> Tensor:
        squares = self._zeros(len(self._layers))
        for shard in shards:
            squares[self._layers.index(self._layer_of[shard.spec])] += sum_of_squares(shard.values).to(squares.device)
        return squares

    def _activations(self, measurements: Measurements) -> Tensor:
        """Return [layers, 2]: the squares of the output, and their number. Replicas count alike in both."""
        sums = self._zeros(len(self._layers), 2)
        for unit, squares, count in measurements.activations or ():
            row = sums[self._layers.index(self._names[unit])]
            row[0] += squares
            row[1] += count
        return sums

    def _losses(self, measurements: Measurements, samples: range) -> Tensor:
        """Return [samples, 2]: the weighted sum of each one's token losses, and of their weights."""
        sums = self._zeros(len(samples), 2)
        for own_samples, losses, weights in measurements.token_losses:
            if len(losses) % len(own_samples) == 0:  # a script's objective may give the head other tokens
                by_token = torch.stack([losses.double() * weights, weights.double()], dim=-1)
                rows = slice(own_samples.start - samples.start, own_samples.stop - samples.start)
                sums[rows] += by_token.view(len(own_samples), -1, 2).sum(1)
        return sums

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self._mpu.device)
