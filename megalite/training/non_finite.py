"""Finds where a step first went wrong. It runs only after a step that was not finite."""

from collections.abc import Iterator, Sequence

from megalite.core.comm import Group
from megalite.core.pipeline.schedules import ActionType
from megalite.core.pipeline.stage import Probe
from megalite.core.units import Unit, unit_names
from megalite.core.zero.store import ParameterStore

_Finding = tuple[list[int], str]  # its place in the order of causes, and what it is


def locate_non_finite(probes: Sequence[Probe], units: Sequence[Unit], store: ParameterStore, world: Group) -> str:
    """All ranks get the same answer."""
    findings = world.gather_json(min(_findings(probes, units, store), default=None))
    if not any(findings):
        return "the gradient norm overflowed"
    first = min(filter(None, findings))
    ranks = [str(rank) for rank, finding in enumerate(findings) if finding == first]
    listed = ", ".join(ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"first in {first[1]}, on rank{'s' * (len(ranks) > 1)} {listed}"


def _findings(probes: Sequence[Probe], units: Sequence[Unit], store: ParameterStore) -> Iterator[_Finding]:
    """A bad weight spoils activations, which spoil what follows in their microbatch, which spoils weight gradients."""
    order = {name: index for index, name in enumerate(store.specs)}
    for state, precedence, sign in (("weight", 0, 1), ("gradient", 2, -1)):
        for piece in store.local_shards(state):
            if not piece.values.isfinite().all():
                yield [precedence, sign * order[piece.spec.name]], f"the {state} of {piece.spec.name}"
    names = unit_names(units)
    for probe in probes:
        if not probe.total.isfinite():
            index, forward = units.index(probe.unit), probe.direction is ActionType.FORWARD
            unit = f"{type(probe.unit).__name__} {names[index]}".strip()
            what = f"the {'forward' if forward else 'backward'} pass of {unit}, microbatch {probe.microbatch}"
            yield [1, probe.microbatch, int(not forward), index if forward else -index], what
