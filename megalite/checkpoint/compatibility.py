"""Whether a job may use a checkpoint: a different model is refused, and changed flags get a warning.

The table "What may change" in docs/checkpoints.md lists the rules.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megalite.checkpoint.format import Checkpoint, RunMetadata
from megalite.config.flags import REQUIRED, build, flag_name, on_resume, refuse
from megalite.config.job import SECTIONS, Config, as_json
from megalite.config.layer_spec import differences
from megalite.config.model import ModelConfig
from megalite.config.parallel import ParallelConfig
from megalite.config.rules import unmet_requirements
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import Report, UserError, some_of

_MAX_SHOWN = 4
# The field of a layer spec that a setting decides, so that its change is reported once.
_SPEC_FIELDS = {
    "--rotary-base": "base",
    "--rotary-seq-len-interpolation-factor": "interpolation_factor",
    "--window-size": "window",
    "the list of layers that --window-attn-skip-freq exempts": "window",
    "--moe-router-topk": "top_k",
}
_OBJECTIVE_PREFIXES = ("objective", "the objective")  # how the stored modifications of the objective begin


def check_supported(source: Checkpoint, report: Report, *, allow_mismatch: bool) -> None:
    """Refuse a checkpoint with model settings that megalite lacks."""
    for warning in source.warnings:
        report(f"warning: {warning}")
    if source.unsupported:
        problem = f"{source.path} was trained with {', '.join(source.unsupported)}, which megalite does not have"
        _refuse_or_warn(problem, report, allowed=allow_mismatch)


def check_stock_gpt(source: Checkpoint, report: Report, *, allow_mismatch: bool) -> None:
    """Refuse a checkpoint whose model is not the GPT that its flags describe, for commands that build that GPT."""
    check_supported(source, report, allow_mismatch=allow_mismatch)
    if source.run.modifications:
        summary = some_of(source.run.modifications, _MAX_SHOWN)
        problem = f"{source.path} was trained with a script's own model ({summary}), not with the stock GPT"
        _refuse_or_warn(problem, report, allowed=allow_mismatch)


def check_modifications(
    source: Checkpoint, modifications: Sequence[str], report: Report, *, allow_mismatch: bool, finetunes: bool = False
) -> None:
    """Refuse a checkpoint whose script modified the stock GPT in other ways than this job's `modifications`.

    Fine-tuning may bring any objective, and gets only a warning for another model.
    """
    stored = source.run.modifications
    if stored is None:
        return
    ignored = _OBJECTIVE_PREFIXES if finetunes else ()
    only_stored = [change for change in stored if change not in modifications and not change.startswith(ignored)]
    only_here = [change for change in modifications if change not in stored and not change.startswith(ignored)]
    sides = []
    if only_stored:
        sides.append(f"there, {some_of(only_stored, _MAX_SHOWN)}")
    if only_here:
        sides.append(f"here, {some_of(only_here, _MAX_SHOWN)}")
    if sides:
        problem = f"{source.path} was trained with another model ({'; '.join(sides)})"
        advice = "use the script that trained it, or " if only_stored else ""
        _refuse_or_warn(problem, report, allowed=allow_mismatch or finetunes, advice=advice)


def check_update_rules(source: Checkpoint, rules: Mapping[str, str], report: Report, *, allow_mismatch: bool) -> None:
    """Refuse to resume the optimizer with other rules of the script's than those that wrote its state."""
    stored = source.run.update_rules
    name = next((name for name in sorted({*stored, *rules}) if stored.get(name) != rules.get(name)), None)
    if name is None:
        return
    before, now = (each.get(name, "--optimizer") for each in (stored, rules))
    problem = f"{name} was updated by {before} in the checkpoint, but is by {now} here"
    if not allow_mismatch:
        raise UserError(f"{problem}; add --no-load-optim or --finetune, or --allow-model-mismatch for a renamed class")
    report(f"warning: {problem}")


def _refuse_or_warn(problem: str, report: Report, *, allowed: bool, advice: str = "") -> None:
    if not allowed:
        advice += "add --allow-model-mismatch to use the weights although they compute otherwise"
        raise UserError(f"{problem}; {advice}")
    report(f"warning: {problem}, so the weights compute otherwise")


def check_config(config: Config, vocab_size: int, run: RunMetadata, report: Report, *, resumes: bool) -> None:
    """Compare a job with the run that wrote its checkpoint. Unless it `resumes`, only the model has to fit."""
    stored_model = build(ModelConfig, run.flags)
    stored = stored_model.architecture() | {"the vocabulary": run.vocab_size}
    given = config.model.architecture() | {"the vocabulary": vocab_size}
    differing = [name for name in given if stored[name] != given[name]]
    refuse([f"{name} is {stored[name]} in the checkpoint, but {given[name]} here" for name in differing])
    for name, before, now in _changed_settings(stored_model, config.model):
        report(f"warning: {name} is {before} in the checkpoint, but {now} here, so the model computes otherwise")

    if resumes:
        _check_mtp_layers(stored_model, config.model)
        for change in (*_changed_flags(config, run), *_changed_script_flags(config, run)):
            report(f"warning: {change}")

    batch = run.flags.get("global_batch_size")
    if run.origin == "megatron" and run.flags.get("step_batch_size_schedule") and config.run.step_batch_size_schedule:
        return  # beside a schedule, Megatron stores micro-batch x DP as its global batch
    if resumes and batch and batch != config.global_batch_size:
        if config.run.global_batch_size is None and config.run.step_batch_size_schedule is None:
            raise UserError(  # no flag asks for the change: it comes from the layout
                f"the checkpoint's global batch is {batch}, but these ranks make it "
                f"{config.global_batch_size}; add --global-batch-size {batch}"
            )
        report(f"warning: --global-batch-size was {batch} in the checkpoint")


def check_tokenizer(tokenizer: Tokenizer, run: RunMetadata, report: Report, *, resumes: bool) -> None:
    if run.tokenizer and run.tokenizer != tokenizer.identity:
        if resumes:
            raise UserError(
                f"the checkpoint was trained with another tokenizer than {tokenizer.name}; "
                "give that one, or add --finetune to start a new run from its weights"
            )
        report("warning: the checkpoint was trained with another tokenizer")


def check_same_model(one: Checkpoint, other: Checkpoint, report: Report) -> None:
    """Refuse two checkpoints whose weights do not mean the same, and warn if they compute otherwise."""

    def meaning(checkpoint: Checkpoint) -> dict[str, Any]:
        run = checkpoint.run
        return build(ModelConfig, run.flags).architecture() | {"the vocabulary": run.vocab_size, **checkpoint.shapes}

    ours = meaning(one)
    theirs = meaning(other)
    for name in ours | theirs:
        values = [each.get(name, "absent") for each in (ours, theirs)]
        if values[0] != values[1]:
            raise UserError(f"{name} is {values[0]} in {one.path}, but {values[1]} in {other.path}")
    if one.run.tokenizer and other.run.tokenizer and one.run.tokenizer != other.run.tokenizer:
        raise UserError(f"{one.path} and {other.path} were trained with different tokenizers")
    if (one.run.modifications or []) != (other.run.modifications or []):
        raise UserError(f"{one.path} and {other.path} were trained with different models of a script's own")
    models = [build(ModelConfig, checkpoint.run.flags) for checkpoint in (one, other)]
    for name, before, now in _changed_settings(*models):
        report(f"warning: {name} is {before} in {one.path}, but {now} in {other.path}, whose value is kept")


def _changed_settings(stored: ModelConfig, given: ModelConfig) -> Iterator[tuple[str, Any, Any]]:
    """Yield the changed `settings`, and then every other field of the layer specs, so that no variant passes unseen."""
    given_settings = given.settings()
    reported = {"dropout"}  # with the other flags of training
    for name, before in stored.settings().items():
        if before != given_settings[name]:
            reported.add(_SPEC_FIELDS.get(name, ""))
            yield name, before, given_settings[name]
    for path, (layer, before, now) in differences(stored.layer_specs, given.layer_specs).items():
        if path.split(".")[-1] not in reported:
            yield f"{path} of layer {layer}", before, now


def _check_mtp_layers(stored: ModelConfig, given: ModelConfig) -> None:
    """They are no part of the trunk, so a new run may add or drop them."""
    for name in ("mtp_num_layers", "mtp_use_repeated_layer"):
        before = getattr(stored, name)
        now = getattr(given, name)
        if before != now and (stored.mtp_num_layers or given.mtp_num_layers):
            raise UserError(f"{_describe_change(name, before, now)}; add --finetune to start a new run with that")


def _changed_flags(config: Config, run: RunMetadata) -> Iterator[str]:
    """Describe each changed flag that has an effect, unless it is declared free on resume or is checked elsewhere."""
    flags = config.stored_flags()
    ignored = unmet_requirements(config, flags)
    for section in SECTIONS.values():
        for field in dataclasses.fields(section):
            if on_resume(section, field) != "listed" or field.name in ignored:
                continue
            # An import records only its model, and a flag without a default has no value to assume.
            if field.name not in run.flags and (run.origin == "huggingface" or field.default is REQUIRED):
                continue
            before = as_json(run.flags.get(field.name, field.default))  # a release that lacked a flag had its default
            now = flags[field.name]
            if before != now and (before or now):  # None, False, 0 and [] all mean "off"
                yield _describe_change(field.name, before, now)

    if config.model.num_experts and "load_balancing_loss" in config.model.router_losses:  # a loss of each microbatch
        now = config.run.micro_batch_size
        before = run.flags.get("micro_batch_size", now)
        if before != now:
            yield _describe_change("micro_batch_size", before, now) + ", which aux_loss balances over"


def _changed_script_flags(config: Config, run: RunMetadata) -> Iterator[str]:
    if run.origin != "megalite":
        return
    flags = config.stored_script_flags()
    for name in run.script_flags | flags:
        before = run.script_flags.get(name)
        now = flags.get(name)
        in_both = name in run.script_flags and name in flags
        if before != now and (in_both or before or now):  # a flag may be added or dropped while it is off
            yield "the script's " + _describe_change(name, before, now)


def changed_joined_samples(config: Config, run: RunMetadata) -> str | None:
    """Describe a change of micro-batch x DP, which changes the loss of an objective that spans the DP group."""
    if run.origin != "megalite":
        return None
    stored_dp_size = run.flags["world_size"] // build(ParallelConfig, run.flags).model_parallel_size
    before = run.flags["micro_batch_size"] * stored_dp_size
    now = config.run.micro_batch_size * config.data_parallel_size
    if before == now:
        return None
    return f"the objective joined {before} samples in the checkpoint, but {now} here (micro-batch x DP)"


def _describe_change(name: str, before: Any, now: Any) -> str:
    return f"{flag_name(name)} is {_describe_value(before)} in the checkpoint, but {_describe_value(now)} here"


def _describe_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == []:
        return "not given"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
