"""Parsing and validating a training command."""

import subprocess
import sys

import pytest

from megalite.config.parsing import parse_job
from megalite.errors import UserError
from tests.support.command_lines import MINIMAL, parse, problems
from tests.support.jobs import GRID, PP2, SP, TP2


def test_defaults_are_megatrons():
    config = parse("--num-query-groups 4", world_size=3)
    assert (config.global_batch_size, config.model.ffn_size, config.model.kv_heads) == (3, 16384, 32)
    assert (config.model.hidden_dropout, config.model.activation, config.compute.precision) == (
        0.1,
        "gelu_tanh",
        "float32",
    )
    assert parse("--swiglu").model.ffn_size == 10880
    assert parse("--group-query-attention").model.kv_heads == 1


def test_command_lines_are_read_as_scripts_write_them():
    config = parse("--train-iters=220_000 --lr 1 --lr 3e-4 --eval-iters -1 --save a=b --override-opt_param-scheduler")
    assert (config.train_iters, config.schedule.lr, config.checkpoint.save) == (220000, 3e-4, "a=b")


@pytest.mark.parametrize(
    ("flags", "stage"),
    [
        ("", 0),
        ("--use-distributed-optimizer", 1),
        ("--use-distributed-optimizer --zero-stage 3", 3),
        ("--use-distributed-optimizer --data-parallel-sharding-strategy optim_grads", 2),
        ("--use-megatron-fsdp", 3),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy no_shard", 0),
    ],
)
def test_every_way_to_name_a_sharding_stage(flags, stage):
    assert parse(flags).parallel.sharding_stage == stage


def test_a_script_with_crlf_line_ends_gives_the_same_job(tmp_path):
    assert parse("--save 'runs\r/a\r' --seed '3\r' '--bf16\r'") == parse("--save runs/a --seed 3 --bf16")
    (tmp_path / "old\r").mkdir()  # where that script has saved before
    assert parse(f"--load '{tmp_path}/old\r'").checkpoint.load == f"{tmp_path}/old\r"


def test_a_named_attention_backend_wins_over_use_flash_attn():
    config = parse("--use-flash-attn --attention-backend fused")
    assert not config.compute.asks_for_flash_attn
    assert config.flags_without_effect == ("--use-flash-attn (needs --attention-backend auto or flash)",)


def test_flags_that_do_nothing_are_reported():
    config = parse("--no-rope-fusion --num-workers 4 --num-query-groups 4 --fim-rate 0")
    assert config.flags_without_effect == (
        "--no-rope-fusion",
        "--num-workers",
        "--num-query-groups (needs --group-query-attention)",
        "--fim-rate (needs --fim-data)",
    )


@pytest.mark.parametrize(
    ("flags", "needs", "remedy"),
    [
        ("--async-save", "--save", "--save folder"),
        ("--recompute-modules moe", "selective recomputation", "--recompute-activations --num-experts 2"),
        ("--recompute-modules moe --recompute-activations", "--num-experts", "--num-experts 2"),
        ("--moe-shared-expert-gate", "--num-experts", "--num-experts 2 --moe-shared-expert-intermediate-size 4"),
        ("--pipeline-schedule zb-h1", "a pipeline", PP2),
    ],
)
def test_a_flag_reports_the_first_thing_that_it_needs(flags, needs, remedy):
    assert parse(flags, 2).flags_without_effect == (f"{flags.split()[0]} (needs {needs})",)
    assert parse(f"{flags} {remedy}", 2).flags_without_effect == ()


@pytest.mark.parametrize(
    ("flags", "world_size", "message"),
    [
        ("--num-layer 3", 1, "--num-layer is not supported; did you mean --num-layers?"),
        ("--fp4-format e2m1", 1, "--fp4-format is not supported"),
        ("--fp4-recipe custom", 2, "--fp4-recipe custom is not supported"),
        ("--fp8-format e4m3 --fp8-recipe mxfp8", 1, "--fp8-recipe mxfp8 is not supported; use tensorwise"),
        ("--fp8-format e4m3 --fp8-recipe blockwise", 1, "--fp8-recipe blockwise is not supported; use tensorwise"),
        ("--fp8-hybrid --fp64", 1, "--fp8-format and --fp64 exclude each other"),
        ("--context-parallel-size 2", 2, "makes 4 zigzag chunks"),
        ("--tensor-model 2", 1, "did you mean --tensor-model-parallel-size?"),
        ("--num_layers=3", 1, "did you mean --num-layers?"),
        ("-num-layers 3", 1, "did you mean --num-layers?"),
        ("--no-rope-fussion", 1, "did you mean --no-rope-fusion?"),
        ("--normalization rmsnorm", 1, "did you mean RMSNorm?"),
        ("--normalization Batch", 1, "choose from LayerNorm, RMSNorm"),
        ("--save --bf16", 1, "--save needs a value"),
        ("--lr -1e-4", 1, "--lr must be at least 0"),
        ("--bf16=1", 1, "--bf16 takes no value"),
        ("--bf16 true", 1, "'true' belongs to no flag"),
        ("--num-layers 0", 1, "--num-layers must be at least 1, not 0"),
        ("--num-layers two", 1, "--num-layers: invalid int value"),
        ("--hidden-dropout 1", 1, "--hidden-dropout must be below 1"),
        ("--moe-aux-loss-coeff 1 nan", 1, "--moe-aux-loss-coeff must be finite"),
        ("--iterations-to-skip 3 0", 1, "--iterations-to-skip must be at least 1, not 0"),
        ("--lr-decay-style WSD", 1, "needs one of --lr-wsd-decay-iters"),
        ("--bf16 '\r'", 1, "save the script with LF line ends"),
        ("--adam-eps 0", 1, "--adam-eps must be above 0, not 0"),
        ("--zero-stage 4", 1, "--zero-stage must be at most 3, not 4"),
        ("--lr nan", 1, "--lr must be finite"),
        ("--num-attention-heads 7", 1, "--num-attention-heads 7 does not divide --hidden-size 4096"),
        (TP2, 3, "does not divide the number of ranks, 3"),
        (f"{TP2} --ffn-hidden-size 7", 2, "does not divide --ffn-hidden-size 7"),
        (f"{TP2} {SP}", 2, "--seq-length = 9"),
        (f"{PP2} --global-batch-size 4", 6, "--global-batch-size 4 is not a multiple of --micro-batch-size 1 x 3"),
        ("--pipeline-model-parallel-size 5", 5, "leaves a stage empty"),
        ("--seq-length 10", 1, "above --max-position-embeddings 9"),
        ("--position-embedding-type rope --kv-channels 7", 1, "even number of channels"),
        ("--train-samples 9", 1, "one of --train-iters and --train-samples"),
        ("--zero-stage 0 --use-distributed-optimizer", 1, "contradicts --use-distributed-optimizer"),
        ("--zero-stage 2 --data-parallel-sharding-strategy optim", 1, "contradicts --data-parallel-sharding"),
        ("--zero-stage 2 --param-offload-fraction 0.5", 1, "needs --zero-stage 3"),
        ("--zero-stage 1 --num-distributed-optimizer-instances 2", 3, "does not divide the 3 DP ranks"),
        (GRID, 4, "is a 2 x 2 grid, and 2 does not divide --micro-batch-size 1"),
        ("--world-size 4", 2, "--world-size is 4, but 2 ranks were started"),
        ("--bf16 --fp16 --swiglu --squared-relu", 1, "2 problems"),
    ],
)
def test_bad_flags_are_named(flags, world_size, message):
    with pytest.raises(UserError) as error:
        parse(flags, world_size)
    assert message in str(error.value)


def test_every_kind_of_problem_comes_in_one_message():
    expected = {
        "--sede 3": "did you mean --seed?",
        "--fp4-format e2m1 --fp4-recipe custom": "--fp4-format, --fp4-recipe custom are not supported: ",
        "--num-key-value-heads 4": "use --group-query-attention --num-query-groups N",
        "--position-embedding-type alibi": "the nearest is rope",
        "--train-iters many": "--train-iters: invalid int value",
        "--num-workers few": "--num-workers: invalid int value",
        "--normalization rmsnorm": "did you mean RMSNorm?",
        "--save": "--save needs a value",
        "--hidden-dropout 2": "must be below 1",
        "": "missing --lr",
        "--bf16 --fp16": "give at most one of --bf16",
        "--num-attention-heads 7": "does not divide --hidden-size",
        "--global-batch-size 3": "is not a multiple of --micro-batch-size 1 x 2",
    }
    found = problems(" ".join(expected), 2, base=MINIMAL.replace("--lr .1", ""))
    assert [sum(text in line for line in found) for text in expected.values()] == [1] * len(found)


@pytest.mark.parametrize(
    ("flags", "left_out"),
    [
        ("--position-embedding-type alibi", "--max-position-embeddings 9"),
        ("--tokenizer-type TokenizerFromFile", "--vocab-size 7"),
        ("--tensor-model-parallel-size two --global-batch-size 1", ""),
        ("--zero-stage three --param-offload-fraction 1", ""),
        ("--rampup-batch-size a b c", ""),
        ("--pipeline-model-parallel-layout Et| tL", ""),
        ("--train-iters many", ""),
        ("", "--hidden-size 4096"),
    ],
)
def test_no_rule_is_judged_on_a_value_that_is_unknown(flags, left_out):
    assert len(problems(flags, 2, base=MINIMAL.replace(left_out, ""))) == 1


def test_stored_flags_override_and_complete_the_command_line():
    def stored(given):
        return {"num_layers": given["num_layers"] + 1, "hidden_size": 64, "num_query_groups": 4, "adam_eps": 1.0}

    argv = f"{MINIMAL} --num-query-groups 2 --sgd-momentum 0.5".replace("--hidden-size 4096", "").split()
    config = parse_job(argv, 1, stored_flags=stored)
    assert (config.model.num_layers, config.model.hidden_size, config.optimizer.adam_eps) == (3, 64, 1.0)
    assert config.flags_without_effect == ("--sgd-momentum (needs --optimizer sgd)",)


def test_problems_of_stored_flags_join_the_others():
    def unreadable(given):
        raise UserError("no checkpoint")

    assert problems("--bf16 1", base="", stored_flags=unreadable)[1:] == ["no checkpoint"]
    (problem,) = problems("", stored_flags=lambda given: {"position_embedding_type": "mrope"})
    assert problem.startswith("the checkpoint's --position-embedding-type mrope is not supported")


def test_a_flag_error_does_not_wait_for_torch():
    script = "import sys, megalite.commands as c\ntry: c.main(['pretrain'])\nfinally: print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "False\n")
    assert "missing --num-layers, --hidden-size" in result.stderr


@pytest.mark.parametrize(
    "flags", ["--param-offload-fraction x", "--start-weight-decay x", "--finetune 0", "--swiglu 0"]
)
def test_a_malformed_value_brings_no_complaint_about_a_value_that_was_not_given(flags):
    assert len(problems(flags)) == 1


def test_overlap_is_on_by_default_and_the_last_of_a_flag_and_its_negation_counts():
    def overlaps(flags):
        parallel = parse(f"--use-distributed-optimizer {flags}").parallel
        return parallel.overlap_grad_reduce, parallel.overlap_param_gather

    assert overlaps("") == overlaps("--overlap-grad-reduce --overlap-param-gather") == (True, True)
    assert overlaps("--overlap-grad-reduce --no-overlap-grad-reduce") == (False, True)
    assert overlaps("--no-overlap-param-gather --no-overlap-grad-reduce --overlap-grad-reduce") == (True, False)
    assert parse("--overlap-param-gather").flags_without_effect == (
        "--overlap-param-gather (needs a --zero-stage above 0)",
    )
