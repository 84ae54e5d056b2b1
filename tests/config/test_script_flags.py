"""The flags that a script adds with `extra_flags`."""

import zlib

import pytest

import megalite
from megalite.config.flags import RELEASE_0_1_FIELDS, flag_name, option_strings
from megalite.config.job import FIELDS
from tests.support.command_lines import MINIMAL, parse, problems


def adding(*names, **options):
    return lambda parser: parser.add_argument(*names, **options)


def overridden(name):
    return f"megalite's {name} (the script's own flag overrides it)"


def test_a_script_overrides_every_flag_that_has_a_default():
    required = {"num_layers", "hidden_size", "num_attention_heads", "seq_length", "micro_batch_size", "lr"}
    needed_by_the_rules = {"train_iters", "max_position_embeddings", "mock_data", "tokenizer_type", "vocab_size"}
    fields = [field for name, field in FIELDS.items() if name not in required | needed_by_the_rules]
    names = [name for field in fields for name in option_strings(field)]

    def add(parser):
        for field in fields:
            parser.add_argument(*option_strings(field))

    config = parse(" ".join(f"{name} theirs" for name in names), extra_flags=add)
    assert {config.flags()[field.name] for field in fields} == {"theirs"}
    assert config.builtin_flags() == parse("").builtin_flags() | {"tf32": None}  # the script decides about TF32
    assert config.flags_without_effect == tuple(overridden(flag_name(field.name)) for field in fields)


def test_start_up_says_which_flag_is_overridden(capsys):
    argv = f"{MINIMAL} --hidden-size 32 --dry-run --seed 7".split()
    megalite.pretrain(argv=argv, extra_flags=adding("--seed", type=int))
    assert f"flags with no effect here: {overridden('--seed')}\n" in capsys.readouterr().out


def test_a_checkpoint_stores_both_values():
    config = parse("--seed 7", extra_flags=adding("--seed", type=int))
    assert (config.stored_flags()["seed"], config.stored_script_flags()) == (1234, {"seed": 7})


def test_a_required_flag_cannot_be_overridden():
    assert problems("", extra_flags=adding("--lr")) == [
        "the script's --lr overrides megalite's, which is required; rename the script's"
    ]


def test_overriding_an_alias_leaves_the_other_name():
    add = adding("--record-shapes", action="store_true")
    config = parse("--profile --profile-step-start 1 --record-shapes", extra_flags=add)
    assert (config.flags()["record_shapes"], config.profiling.pytorch_profiler_collect_shapes) == (True, False)
    assert config.flags_without_effect == (overridden("--record-shapes"),)
    assert parse("--pytorch-profiler-collect-shapes", extra_flags=add).profiling.pytorch_profiler_collect_shapes


def test_a_script_overrides_a_flag_by_its_dest():
    add = adding("--backend", dest="distributed_backend")
    config = parse("--backend mpi", extra_flags=add)
    assert (config.flags()["distributed_backend"], config.parallel.distributed_backend) == ("mpi", None)
    assert config.flags_without_effect == (overridden("--distributed-backend"),)

    config = parse("--backend mpi --distributed-backend nccl", extra_flags=add)
    assert (config.flags()["distributed_backend"], config.parallel.distributed_backend) == ("mpi", "nccl")
    assert config.flags_without_effect == ()


def test_a_script_still_sets_the_flags_of_release_0_1_by_dest_and_by_set_defaults():
    def add(parser):
        parser.add_argument("--learning-rate", dest="lr", type=float)
        parser.set_defaults(seed=5, clip_grad=0.5)

    config = parse("--learning-rate 0.25 --clip-grad 2", base=MINIMAL.replace("--lr .1", ""), extra_flags=add)
    assert (config.schedule.lr, config.flags()["lr"], config.run.seed, config.optimizer.clip_grad) == (0.25, 0.25, 5, 2)
    assert config.flags_without_effect == ()


def test_the_fields_of_release_0_1_are_frozen_and_still_exist():
    names = " ".join(sorted(RELEASE_0_1_FIELDS))
    assert zlib.crc32(names.encode()) == 1025430502, "a new flag does not go in that file"
    assert FIELDS.keys() >= RELEASE_0_1_FIELDS


def test_a_script_overrides_megatrons_other_flags_without_a_notice():
    def add(parser):
        parser.add_argument("--mask-prob", type=float, default=0.15)
        parser.add_argument("--mamba-num-heads", type=int, required=True)
        parser.add_argument("--encoder-num-layers", "-e", nargs=2)
        parser.add_argument("--deepspeed", action="store_true")

    config = parse("--mamba-num-heads 4 -e 5 6 --deepspeed", extra_flags=add)
    expected = {"mask_prob": 0.15, "mamba_num_heads": 4, "encoder_num_layers": ["5", "6"], "deepspeed": True}
    assert dict(config.script_flags) == expected
    assert (config.model.num_layers, config.flags_without_effect) == (2, ())
    assert len(problems("--mamba-num-heads x --sede 1 --lr x", extra_flags=add)) == 3


@pytest.mark.parametrize(("name", "rest"), [("--optimizer", "soap"), ("--window-size", "4,0 --use-legacy-models")])
def test_what_we_refuse_is_left_to_the_script_that_overrides_the_flag(name, rest):
    assert len(problems(f"{name} {rest}")) == 1
    assert [value for _, value in parse(f"{name} {rest}", extra_flags=adding(name)).script_flags] == rest.split()[:1]


def test_with_flags_changes_ours_and_the_scripts():
    def add(parser):
        parser.add_argument("--width", type=int, default=2)
        parser.add_argument("--seed", type=int, default=7)

    config = parse("", extra_flags=add).with_flags(width=3, seed=9, data_path=["a"], world_size=4)
    assert dict(config.script_flags) == {"width": 3, "seed": 7}
    assert (config.run.seed, config.data.data_path, config.data_parallel_size) == (9, ("a",), 4)
    with pytest.raises(KeyError, match="height"):
        config.with_flags(height=1)


def test_a_script_finds_our_flags_in_the_parser():
    def add(parser):
        known, _ = parser.parse_known_args(["--hidden-size", "6"])
        parser.add_argument("--width", type=int, default=4 * int(known.hidden_size))
        next(action for action in parser._actions if action.dest == "weight_decay").default = 0.5

    config = parse("", extra_flags=add)
    assert (config.flags()["width"], config.optimizer.weight_decay) == (24, 0.5)
