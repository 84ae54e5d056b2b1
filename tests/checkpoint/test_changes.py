"""A checkpoint is not used by another model, or resumed with other mathematics, in silence."""

import dataclasses
import shlex
from unittest import mock

import pytest
import torch

import megalite
from megalite.checkpoint.compatibility import check_config
from megalite.checkpoint.format import read_manifest
from megalite.checkpoint.modifications import modifications
from megalite.checkpoint.resume import find_resume_source, resolve_job
from megalite.commands import main
from megalite.config.flags import flag_name, on_resume, syntax_of
from megalite.config.job import SECTIONS, as_json
from megalite.config.parsing import parse_job
from megalite.core.layout import Layout
from megalite.core.mpu import MPU
from megalite.errors import UserError
from megalite.model.gpt import FinalNorm
from megalite.model.setup import Setup
from megalite.training.recipe import Recipe
from megalite.training.restore import check_optimizer
from megalite.training.scheduling import check_remaining_schedule
from tests.support.jobs import EXPERTS, GEMMA, MLA, MUON, MUP, PP2, TP2, logged


class Times(megalite.Unit):
    def forward(self, hidden, context):
        return 8 * hidden, None


class MeanSquare(megalite.Objective):
    spans_data_ranks = True

    def loss(self, hidden, context):
        return hidden.square().mean()


def scaled_gpt(setup):
    gpt = megalite.gpt(setup)
    gpt.units = [gpt.units[0], Times(), *gpt.units[1:]]
    return gpt


def mean_square(setup, model):
    return MeanSquare()


def own_flags(parser):
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--legacy-tokenizer", action="store_true")


def swap_blocks(gpt):
    gpt.units[1:3] = gpt.units[2:0:-1]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda gpt: None, []),
        (lambda gpt: setattr(gpt.units[1], "note", "stock code does not read it"), []),
        (lambda gpt: gpt.units.insert(2, Times()), ["unit 2 is Times"]),
        (lambda gpt: setattr(gpt.units[1], "mlp", torch.nn.Identity()), ["decoder.layers.0.mlp is Identity"]),
        (lambda gpt: setattr(gpt.units[2].mlp, "forward", abs), ["decoder.layers.1.mlp.forward is abs"]),
        (lambda gpt: gpt.units[-1].register_forward_hook(print), ["decoder has a forward hook"]),
        (lambda gpt: setattr(gpt, "prepare", print), ["model.prepare is print"]),
        (lambda gpt: setattr(gpt.units[1], "name", "first"), ["first.name is 'first'"]),
        (lambda gpt: gpt.units.pop(), ["GPT's units are embedding decoder.layers.0 decoder.layers.1 decoder.layers.2"]),
        (swap_blocks, ["GPT's units are embedding decoder.layers.1 decoder.layers.0 decoder.layers.2 decoder"]),
    ],
)
def test_each_way_to_change_the_gpt_is_seen(gpt2, change, expected):
    setup = Setup(gpt2.config, MPU(Layout(), 0, torch.device("cpu")), None, 97)
    gpt = megalite.gpt(setup)
    change(gpt)
    assert modifications(gpt, megalite.next_token_loss(setup, gpt)) == expected


def test_a_model_that_borrows_only_the_final_norm_is_not_a_gpt(gpt2):
    setup = Setup(gpt2.config, MPU(Layout(), 0, torch.device("cpu")), None, 97)
    model = megalite.Model([Times(), megalite.gpt(setup).units[-1]])
    assert modifications(model, MeanSquare()) == [
        "the model is Model",
        "unit 0 is Times",
        "the objective is MeanSquare",
    ]


@pytest.fixture(scope="module")
def own(gpt2, tmp_path_factory):
    """A job with a model and flags of its own, which has saved one step."""
    root = tmp_path_factory.mktemp("own")
    job = gpt2.plus(f"--load {root} --eval-iters 0", recipe=Recipe(model=scaled_gpt), extra_flags=own_flags)
    log = job.plus(f"--save {root} --exit-interval 1 --legacy-tokenizer --log-throughput").train()
    return job, root, log


def dry_run(capsys, job, flags="", **functions):
    megalite.pretrain(argv=job.plus(f"--dry-run {flags}").argv, extra_flags=job.extra_flags, **functions)
    return capsys.readouterr().out


def test_a_scripts_model_has_no_flops(own):
    _, _, log = own
    assert "TFLOP" not in log
    assert "--log-throughput has no effect" in log


def test_a_scripts_model_resumes_in_another_layout_and_its_flags_are_compared(own):
    job, root, _ = own
    log = job.plus(f"{TP2} {PP2} --legacy-tokenizer --temperature 2").train()
    assert list(logged(log, "lm loss")) == [2, 3]
    assert [line for line in log.splitlines() if "warning" in line] == [
        "warning: the script's --temperature is 1.0 in the checkpoint, but 2.0 here"
    ]
    run = read_manifest(root / "iter_0000001").run
    assert (run.flags["legacy_tokenizer"], run.script_flags["legacy_tokenizer"]) == (False, True)


def test_the_stock_gpt_does_not_resume_a_scripts_model(own, capsys):
    job = own[0].plus(recipe=Recipe())
    with pytest.raises(UserError, match=r"another model \(there, unit 1 is Times\).*--allow-model-mismatch"):
        job.train()
    with pytest.raises(SystemExit):
        dry_run(capsys, job, model=scaled_gpt, objective=mean_square)
    assert "(here, the objective is MeanSquare)" in capsys.readouterr().err
    for flag in ("--allow-model-mismatch", "--finetune"):
        assert "so the weights compute otherwise" in dry_run(capsys, job, flag)
    assert "compute otherwise" not in dry_run(capsys, job, "--finetune", model=scaled_gpt, objective=mean_square)


@pytest.mark.parametrize("command", ["convert --no-tokenizer --to-hf {folder}/hf", "generate --tokens-to-generate 2"])
def test_a_scripts_model_is_not_exported_or_sampled_as_the_stock_gpt(gpt2, tmp_path, capsys, command):
    job = gpt2.without("--qk-layernorm").plus(f"--hidden-size 24 --save {tmp_path} --train-iters 1 --eval-iters 0")
    job.plus(recipe=Recipe(model=scaled_gpt)).train()
    argv = [*shlex.split(command.format(folder=tmp_path)), "--load", str(tmp_path)]
    with pytest.raises(SystemExit):
        main(argv)
    assert "unit 1 is Times" in capsys.readouterr().err
    assert not (tmp_path / "hf").exists()
    main([*argv, "--allow-model-mismatch"])
    assert "so the weights compute otherwise" in "".join(capsys.readouterr())


def test_a_patched_class_is_seen(gpt2, monkeypatch):
    setup = Setup(gpt2.config, MPU(Layout(), 0, torch.device("cpu"), detached=True), None, 97)
    monkeypatch.setattr(FinalNorm, "forward", lambda self, hidden, context: (hidden, None))
    gpt = megalite.gpt(setup)
    assert modifications(gpt, megalite.next_token_loss(setup, gpt)) == ["decoder.forward is patched in its class"]


def test_a_scripts_sets_and_functions_are_stored_alike_at_each_start():
    assert as_json([set("dcba"), lambda: 0]) == as_json([set("abcd"), lambda: 1]) == [list("abcd"), mock.ANY]


def gpt_with_a_hook_on_the_last_stage(setup):
    gpt = megalite.gpt(setup)
    if setup.mpu.pp.index == setup.mpu.pp.size - 1:
        gpt.units[-1].register_forward_hook(lambda module, inputs, output: None)
    return gpt


def test_a_change_on_one_rank_is_recorded_and_resumes(gpt2, tmp_path, capsys):
    recipe = Recipe(model=gpt_with_a_hook_on_the_last_stage)
    job = gpt2.plus(f"{PP2} --load {tmp_path} --save {tmp_path} --eval-iters 0", recipe=recipe)
    job.plus("--exit-interval 1").train()
    (change,) = read_manifest(tmp_path / "iter_0000001").run.modifications
    assert change.endswith("has a forward hook")
    assert "warning" not in dry_run(capsys, job, "--world-size 2", model=recipe.model)
    assert list(logged(job.train(), "lm loss")) == [2, 3]


def test_an_objective_over_all_data_ranks_is_told_when_they_join_other_samples(gpt2, tmp_path, capsys):
    job = gpt2.plus(f"--load {tmp_path} --save {tmp_path} --eval-iters 0", recipe=Recipe(objective=mean_square))
    job.plus("--exit-interval 1").train()
    assert "joined 2 samples in the checkpoint, but 4 here" in dry_run(
        capsys, job, "--world-size 2", objective=mean_square
    )
    assert "warning" not in dry_run(capsys, job, "--world-size 2 --micro-batch-size 1", objective=mean_square)


# Every flag of the model and the optimizer has an effect in one of these.
FEATURES = {
    "dense": "--fp16 --lr-decay-style WSD --lr-wsd-decay-iters 1 --decoupled-lr 0.02",
    "experts": f"""{EXPERTS} --position-embedding-type rope --use-rope-scaling --window-size 3,0 --disable-bias-linear
        --group-query-attention --num-query-groups 2 --moe-shared-expert-intermediate-size 4 --moe-router-num-groups 3
        --moe-router-group-topk 2 --moe-router-score-function sigmoid --moe-router-enable-expert-bias
        --optimizer sgd --bf16 --weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 0.1""",
    "softmax": f"{EXPERTS} {MUP} --fp8-format hybrid --first-last-layers-bf16 --num-layers-at-end-in-bf16 0",
    "gemma": f"{GEMMA} {MUON} --mtp-num-layers 2 --normalization RMSNorm --activation-func-clamp-value 2",
    "latent": f"{MLA} {EXPERTS} --moe-router-score-function sigmoid",
}
OTHER_TEXT = {
    "window_size": "5,0",
    "window_attn_skip_freq": "2",
    "no_rope_freq": "2",
    "moe_layer_freq": "3",
    "step_batch_size_schedule": "0:2 20:12",
}


def other_value(field, value):
    syntax = syntax_of(field)
    if syntax.count == 0:
        return not value
    if field.name in OTHER_TEXT:
        return OTHER_TEXT[field.name]
    if field.name.endswith("_params"):
        return ("*=2",)
    if syntax.kind is str and field.name.startswith("fim_"):
        return "<other>"
    if field.name == "rampup_batch_size":
        return (2, 2, 30)
    first = (value[0] if value else None) if isinstance(value, tuple) else value
    if syntax.choices:
        other = next(choice for choice in syntax.choices if choice != first)
    else:
        other = (first or 1) + 1 if syntax.kind is int else (first or 0.004) / 2
    return other if syntax.count == 1 else (other,)


def said_on_resume(config):
    """The warnings and the refusal, before any data or weights are read."""
    lines = []
    try:
        job = resolve_job(config, find_resume_source(config.checkpoint), lines.append, own_data=False)
        check_optimizer(job, lines.append)
        check_remaining_schedule(job, lines.append)
    except UserError as error:
        lines.append(f"warning: {error}")
    return [line for line in lines if line.startswith("warning")]


@pytest.fixture(scope="module")
def resumable(gpt2, tmp_path_factory):
    jobs = []
    for name, flags in FEATURES.items():
        root = tmp_path_factory.mktemp(name)
        jobs.append(gpt2.plus(f"{flags} --load {root} --eval-iters 0 --train-iters 9 --initial-loss-scale 1"))
        jobs[-1].plus(f"--save {root} --exit-interval 1").train()
    return jobs


def test_no_flag_that_is_not_declared_free_changes_unnoticed(resumable):
    assert [said_on_resume(job.config) for job in resumable] == [[]] * len(FEATURES)
    with_fim = {"fim_data": True, "fim_split_sample": "<file>"}
    unnoticed = []
    for section_name, section in SECTIONS.items():
        for field in dataclasses.fields(section):
            kind = on_resume(section, field)
            if field.name == "cooldown_iters":  # start-up describes it, and test_branch.py changes it
                continue
            if kind == "free" or (kind == "checked" and section_name in ("data", "tokenizer")):  # these go by content
                continue
            values = [other_value(field, job.config.flags()[field.name]) for job in resumable]
            configs = [
                job.config.with_flags(**{field.name: value}) for job, value in zip(resumable, values, strict=True)
            ]
            if section_name == "fim":  # these count only beside others, so the warning must name them
                said = said_on_resume(resumable[0].config.with_flags(**with_fim | {field.name: values[0]}))
                is_noticed = any(f"{flag_name(field.name)} is" in line for line in said)
            else:
                is_noticed = any(map(said_on_resume, configs))
            if not is_noticed:
                unnoticed.append(flag_name(field.name))
    assert unnoticed == []


def test_a_resume_lists_what_changed_and_nothing_else(resumable):
    same = "--log-interval 7 --recompute-granularity full --sgd-momentum 0.5 --init-method-std 1 --micro-batch-size 1"
    job = resumable[0].plus(f"{same} --adam-beta2 0.9 --clip-grad 0 --hidden-dropout 0.1 --reset-attention-mask")
    assert said_on_resume(parse_job(job.without("--eod-mask-loss").argv, 1)) == [
        "warning: --hidden-dropout is 0.2 in the checkpoint, but 0.1 here",
        "warning: --adam-beta2 is 0.95 in the checkpoint, but 0.9 here",
        "warning: --clip-grad is 0.3 in the checkpoint, but 0.0 here",
        "warning: --eod-mask-loss is on in the checkpoint, but off here",
        "warning: --reset-attention-mask is off in the checkpoint, but on here",
    ]
    assert said_on_resume(job.plus("--finetune").config) == []


def test_the_global_batch_that_megatron_stores_beside_a_schedule_is_not_compared(resumable):
    config = resumable[0].without("--global-batch-size 12").plus("--step-batch-size-schedule '0:2 20:12'").config
    run = find_resume_source(config.checkpoint).checkpoint.run
    flags = config.stored_flags() | {"global_batch_size": config.run.micro_batch_size}
    for origin, expected in [("megatron", []), ("megalite", ["warning: --global-batch-size was 2 in the checkpoint"])]:
        lines = []
        stored = dataclasses.replace(run, origin=origin, flags=flags)
        check_config(config, run.vocab_size, stored, lines.append, resumes=True)
        assert lines == expected
