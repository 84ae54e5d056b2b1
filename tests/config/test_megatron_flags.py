"""The table of Megatron's flags that have no field, and the reference page."""

import dataclasses
import re
from pathlib import Path

import pytest

from megalite.config.flags import FlagParser
from megalite.config.job import SECTIONS
from megalite.config.megatron_flags import flag_table
from megalite.config.reference import reference
from tests.support.command_lines import MINIMAL, parse, problems

ROOT = Path(__file__).parents[2]
HONOURED = set(FlagParser("", "", list(SECTIONS.values())).fields)
LISTED = [
    *(flag.name for group in flag_table().groups for flag in (*group.flags, *group.options)),
    *flag_table().spellings,
    *flag_table().forks,
]


def example(flag):
    value = flag.syntax.choices[-1] if flag.syntax.choices else "7"
    return f"{flag.name} {value}" if flag.syntax.count else flag.name


def test_a_flag_is_in_one_class_only():
    assert not HONOURED.intersection(LISTED), "these have a field now: delete them from megatron_flags.toml"
    assert len(set(LISTED)) == len(LISTED)


def test_advice_names_only_flags_that_work():
    known = flag_table()
    advice = [*(group.instead or group.reason for group in known.groups), *known.spellings.values()]
    advice += known.value_spellings.values()
    advice += [flag.name for group in known.groups for flag in group.unless]
    advice += [*known.forks.values(), *known.values.values(), *known.values]
    of_other_programs = {"--max-restarts", "--to-hf", "--chat"}
    assert set(re.findall(r"--[\w-]+", " ".join(advice))) - HONOURED == of_other_programs


def test_flags_of_no_effect_are_listed_once_and_change_nothing():
    flags = [flag for group in flag_table().groups for flag in (group.options if group.instead else group.flags)]
    config = parse(" ".join(map(example, flags * 2)))
    assert [entry.split()[0] for entry in config.flags_without_effect] == [flag.name for flag in flags]
    assert config.flags() == parse("").flags()


def test_refused_flags_come_in_one_message_with_their_alternatives():
    groups = [group for group in flag_table().groups if group.instead]
    found = problems(" ".join(example(flag) for group in groups for flag in group.flags))
    for group, line in zip(groups, found, strict=True):
        assert {flag.name for flag in group.flags} <= set(re.findall(r"--[\w-]+", line))
        assert line.endswith(f"{group.reason}; {group.instead}")


def test_no_default_of_megatron_core_is_refused():
    # Imported here, because it takes longer than all the other tests of this package.
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    defaults = {
        "--" + field.name.replace("_", "-"): field.default
        for config in (TransformerConfig, OptimizerConfig, DistributedDataParallelConfig)
        for field in dataclasses.fields(config)
        if type(field.default) in (int, float, str) and field.default != ""
    }
    words = [f"{name} {value}" for name, value in defaults.items() if name in flag_table().rows]
    assert len(parse(" ".join(words)).flags_without_effect) == len(words) > 30


@pytest.mark.parametrize(
    "flags",
    [
        "--error-injection-rate 0e0 --error-injection-rate=.00",
        "--error-injection-rate 5 --error-injection-rate 0",
        "--main-grads-dtype fp32 --transformer-impl local --data-impl mmap --spec local",
        "--moe-token-drop-policy position --cp-comm-type a2a p2p",
        "--local_rank=0 --DDP-impl local --no-query-key-layer-scaling --overlap-p2p-communication",
        "--openai-gelu",
        "--use-legacy-models --rotary-base 1e4",
    ],
)
def test_harmless_values_pass(flags):
    assert parse(flags).flags() == parse("").flags()


@pytest.mark.parametrize(
    "flags",
    [
        "--apply-residual-connection-post-layernorm",
        "--init-method-xavier-uniform",
        "--no-weight-decay-cond-type other",
        "--main-params-dtype fp16",
        "--main-grads-dtype bf16 --accumulate-allreduce-grads-in-fp32",
        "--exp-avg-dtype fp8",
        "--exp-avg-sq-dtype fp16",
        "--fim-rate 0.9",
        "--fim-rate 0.5",
        "--use-legacy-models --position-embedding-type rope --rotary-base 500000",
        "--use-legacy-models --position-embedding-type rope --use-rope-scaling",
        "--use-legacy-models --window-size 4,0",
        "--use-legacy-models --qk-layernorm",
        "--use-legacy-models --num-experts 4",
        "--check-for-spiky-loss",
        "--phase-transition-iterations 10",
        "--non-persistent-save-interval 5",
        "--data-impl lazy",
        "--spec local my.module",
        "--distributed-backend mpi",
        "--openai-gelu --disable-bias-linear",
        "--encoder-num-layers 3",
        "--checkpoint-activations --recompute-granularity selective",
    ],
)
def test_what_would_be_another_run_is_refused(flags):
    (problem,) = problems(flags)
    assert problem.startswith(flags.split()[0])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--layernorm-epsilon=1e-6", "--norm-epsilon 1e-6"),
        ("--layernorm-epsilon 1e-6 --norm-epsilon 0.000001", "--norm-epsilon 1e-6"),
        ("--persistent-save-interval 4 --persistent-save-interval 5", "--save-interval 5"),
        ("--disable-jit-fuser", "--no-compile"),
        ("--disable-log-loss-scale-to-tensorboard", "--no-log-loss-scale-to-tensorboard"),
        ("--activations-checkpoint-method block", "--recompute-granularity full --recompute-method block"),
    ],
)
def test_other_spellings_are_honoured(theirs, ours):
    assert parse(theirs) == parse(ours) != parse("")


def test_spellings_of_required_flags_and_of_zero_3():
    base = MINIMAL.replace("--num-layers", "--encoder-num-layers").replace("--seq-length", "--encoder-seq-length")
    assert problems("--sede 1", base=base) == problems("--sede 1")
    assert parse("--use-torch-fsdp2").parallel.sharding_stage == 3


def test_the_reference_page_is_up_to_date():
    fresh = (ROOT / "docs" / "flags.md").read_text() == reference()
    assert fresh, "run: python -m megalite.config.reference > docs/flags.md"
