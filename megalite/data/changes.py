"""Putting into words how a resumed job's data differs from its checkpoint's."""

import math
from collections.abc import Sequence

from megalite.data.plan import Cycle, Plan
from megalite.data.sources import Part
from megalite.errors import UserError, some_of

REPEATS = "text that was read before may come again"


def differences(
    plan: Plan, parts: Sequence[Part], members: Sequence[int | None], shares: Sequence[float], seq_length: int
) -> tuple[list[str], bool]:
    """The changes since the plan's last phase, and whether they may bring back text that was read."""
    last, changes = plan.phases[-1], []
    before = [plan.streams[member] for member in last.members]
    arrivals: dict[str, list[str]] = {}
    repeating = False
    for member, part in zip(members, parts, strict=True):
        if member not in last.members:
            change, repeats = ("brought back {}", False) if member is not None else _arrival(plan, part, seq_length)
            arrivals.setdefault(change, []).append(part.corpus.prefix)
            repeating |= repeats
    changes += [change.format(some_of(names)) for change, names in arrivals.items()]

    remaining = {part.corpus.fingerprint for part in parts} | {part.place for part in parts}
    if dropped := [stream.prefix for stream in before if not {stream.content, stream.prefix} & remaining]:
        changes.append(f"dropped {some_of(dropped)}")
    was, now = dict(zip(last.members, last.shares, strict=True)), dict(zip(members, shares, strict=True))
    if not changes and not all(math.isclose(share, now.get(member, 0)) for member, share in was.items()):
        changes.append("the blend's weights changed")
    return changes, repeating


def _arrival(plan: Plan, part: Part, seq_length: int) -> tuple[str, bool]:
    """Why a part has no stream yet, and whether it may hold text that another stream has given."""
    same = [stream for stream in plan.streams if stream.content == part.corpus.fingerprint]
    if not same:
        rewritten = any(stream.prefix == part.place for stream in plan.streams)  # perhaps with documents added
        return "the content of {} changed" if rewritten else "added {}", rewritten
    now = part.documents
    overlaps = any(max(stream.documents[0], now.start) < min(stream.documents[1], now.stop) for stream in same)
    if same[-1].seq_length != seq_length:
        return f"--seq-length was {same[-1].seq_length} for {{}}", overlaps
    if range(*same[-1].documents) != now:
        return "the split gives other documents of {}", overlaps
    return "a second copy of {} was added", True


def changed_cycle(before: Cycle | None, now: Cycle | None) -> str:
    return f"the order was that of {cycle_flags(before)}, and is that of {cycle_flags(now)}"


def cycle_flags(cycle: Cycle | None) -> str:
    if cycle is None:
        return "--dataloader-type single"
    sharding = "" if cycle.sharded else " --no-data-sharding"
    return f"--dataloader-type cyclic{sharding} --cyclic-layout {cycle.ranks} {cycle.micro_batch}"


def refuse_repeats(changes: Sequence[str], refused: bool) -> None:
    if refused:
        raise UserError(
            f"the data cannot carry on from the checkpoint without repeating text: {'; '.join(changes)}. "
            "Undo that, add --allow-data-repeats to go on with fresh epochs, or add --finetune to start a new run"
        )
