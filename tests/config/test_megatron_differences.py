"""The lines that say where a job would be another run in Megatron."""

import re

import pytest

from megalite.config.megatron_flags import megatron_differences
from megalite.config.parsing import parse_job
from megalite.core.optimizer.lr_scheduler import LRScheduler

BASE = """--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 16 --max-position-embeddings 16 --lr 0.01
    --micro-batch-size 2 --mock-data --tokenizer-type NullTokenizer --vocab-size 127"""
STEPS = "--train-iters 8"
ROPE = f"{STEPS} --position-embedding-type rope"
EXPERTS = f"{STEPS} --num-experts 4 --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001"
TP2_CP2 = "--tensor-model-parallel-size 2 --context-parallel-size 2"
PIECES = f"{STEPS} --tokenizer-model sp.model --tokenizer-type"
SCHEDULE = "--step-batch-size-schedule 0:8,512:16"


def config_of(flags):
    return parse_job(f"{BASE} {flags}".split(), 4 if TP2_CP2 in flags else 1)


def said(flags):
    config = config_of(flags)
    pad_id = config.tokenizer.null_tokenizer_pad_id
    job = {"vocab_size": 128, "pad_id": None if pad_id < 0 else pad_id, "checkpoint_origin": None, "resumed": False}
    return "\n".join(megatron_differences(config, **job))


@pytest.mark.parametrize(
    ("agreeing", "cause", "advice"),
    [
        (
            f"{EXPERTS} {TP2_CP2}",
            "--calculate-per-token-loss",
            "--moe-aux-loss-coeff 0.0025 --moe-z-loss-coeff 0.00025",
        ),
        (f"{EXPERTS} --calculate-per-token-loss", TP2_CP2, "TP x CP"),
        (f"{ROPE} --use-rope-scaling", "--rope-scaling-factor 32", "always uses 8"),
        (ROPE, "--rotary-seq-len-interpolation-factor 2", "as since Megatron 0.19"),
        (f"{STEPS} --embedding-init-method-std 1 --weight-decay 0", "--weight-decay 0.1", "0.14 and 0.15"),
        (f"{STEPS} --null-tokenizer-pad-id 0", "--null-tokenizer-pad-id 5", "reads the pad token"),
        (f"{STEPS} --onnx-safe True", "--use-legacy-models", "--no-bias-gelu-fusion"),
        (f"{STEPS} --use-transformer-engine-op-fuser", "--disable-bias-linear", "GELU stays exact"),
        (f"{STEPS} --reset-attention-mask", "--no-create-attention-mask-in-dataloader", "drop it"),
        (f"{STEPS} --eval-micro-batch-size 1", "--dataloader-type cyclic", "--eval-micro-batch-size"),
        (f"{PIECES} GPTSentencePieceTokenizer", "--tokenizer-type SentencePieceTokenizer", "--legacy-tokenizer"),
        (f"{PIECES} GPTSentencePieceTokenizer", "--tokenizer-type Llama2Tokenizer", "--legacy-tokenizer"),
        (f"{STEPS} --eval-iters 16", SCHEDULE, "--eval-iters 2"),
        (f"{SCHEDULE} --train-samples 64", "--train-samples 70", "--train-samples 80"),
    ],
)
def test_a_line_is_said_only_where_the_runs_differ(agreeing, cause, advice):
    assert advice not in said(agreeing)
    assert advice in said(f"{agreeing} {cause}")


def test_the_legacy_tokenizer_needs_no_line():
    assert "--legacy-tokenizer" not in said(f"{PIECES} Llama2Tokenizer --legacy-tokenizer")


def test_the_advice_for_a_batch_size_schedule_gives_megatrons_rates():
    flags = f"{STEPS} {SCHEDULE} --min-lr 0.001"
    (advice,) = re.findall(r"for Megatron's rates, give (.*) and no", said(f"{flags} --lr-warmup-iters 2"))
    scheduler = LRScheduler.of(config_of(f"{flags} {advice}"))
    rates = [scheduler.at(samples).lr for samples in (8, 16, 24)]
    assert rates == pytest.approx([7e-3, 1e-3, 1e-3])  # as Megatron logs them
