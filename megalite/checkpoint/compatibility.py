"""Whether the model that is about to use a checkpoint's weights is the model that was trained."""

from collections.abc import Sequence

from megalite.checkpoint.base import Checkpoint
from megalite.errors import Report, UserError, some_of

_MOST_SHOWN = 4
_OBJECTIVE = ("objective", "the objective")  # how modifications of the objective begin


def check_supported(source: Checkpoint, report: Report, *, allow_mismatch: bool) -> None:
    """Refuse a checkpoint with model settings that megalite lacks."""
    for warning in source.warnings:
        report(f"warning: {warning}")
    if source.unsupported:
        problem = f"{source.path} was trained with {', '.join(source.unsupported)}, which megalite does not have"
        _refuse_unless(allow_mismatch, problem, "", report)


def check_modifications(
    source: Checkpoint, ours: Sequence[str], report: Report, *, allow_mismatch: bool, finetunes: bool = False
) -> None:
    """Refuse a checkpoint of another model than this one, whose `modifications` of the stock GPT are `ours`.

    Fine-tuning may bring any objective, and gets only a warning for another model.
    """
    theirs = source.run.modifications
    if theirs is None:
        return
    if finetunes:
        theirs = [change for change in theirs if not change.startswith(_OBJECTIVE)]
        ours = [change for change in ours if not change.startswith(_OBJECTIVE)]
    only_theirs = [change for change in theirs if change not in ours]
    only_ours = [change for change in ours if change not in theirs]
    sides = []
    if only_theirs:
        sides.append(f"there, {some_of(only_theirs, _MOST_SHOWN)}")
    if only_ours:
        sides.append(f"here, {some_of(only_ours, _MOST_SHOWN)}")
    if sides:
        problem = f"{source.path} was trained with another model ({'; '.join(sides)})"
        advice = "use the script that trained it, or " if only_theirs else ""
        _refuse_unless(allow_mismatch or finetunes, problem, advice, report)


def check_stock_gpt(source: Checkpoint, report: Report, *, allow_mismatch: bool) -> None:
    """For commands that build the GPT of the checkpoint's flags."""
    check_supported(source, report, allow_mismatch=allow_mismatch)
    if changes := source.run.modifications:
        summary = some_of(changes, _MOST_SHOWN)
        problem = f"{source.path} was trained with a script's own model ({summary}), not with the stock GPT"
        _refuse_unless(allow_mismatch, problem, "", report)


def _refuse_unless(allowed: bool, problem: str, advice: str, report: Report) -> None:
    if not allowed:
        raise UserError(
            f"{problem}; {advice}add --allow-model-mismatch to use the weights although they compute otherwise"
        )
    report(f"warning: {problem}, so the weights compute otherwise")
