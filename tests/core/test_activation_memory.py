"""What forward saves for backward, and how recomputation, sequence parallelism and the chunked loss reduce it."""

import weakref
from unittest import mock

import pytest
import torch

from megalite.core.kernels import gemm
from tests.support.jobs import SP, TP2, Job, saved_bytes
from tests.support.observe import OperatorObserver, warm_step

H, S, B = 128, 64, 4  # hidden size, sequence length, micro-batch size
MODEL = f"""--num-layers 4 --hidden-size {H} --num-attention-heads 4 --seq-length {S} --max-position-embeddings {S}
    --tokenizer-type NullTokenizer --vocab-size 255 --micro-batch-size {B} --train-iters 1 --eval-iters 0
    --lr 1e-3 --bf16 --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0"""


def peak_fp32_logits(mpu, job):
    _, step = warm_step(mpu, job)
    rows = [0]

    def observe(name, result):
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and result.shape[1:] == (97,):
            rows.append(len(result) if len(result) != job.config.model.hidden_size else 0)  # not the transposed table

    with OperatorObserver(observe):
        step()
    return max(rows)


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_fp32_logits_exist_for_part_of_a_microbatch_only(gpt2, precision):
    assert gpt2.plus(precision).run(peak_fp32_logits) == [9]  # of 18 tokens


def saved_for_backward(mpu, job):
    """Return the peak number of saved elements, and the shapes of all saved tensors."""
    _, step = warm_step(mpu, job)
    live, shapes, peak = weakref.WeakSet(), set(), [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            live.add(self)
            shapes.add(tuple(tensor.shape))
            peak.append(sum(saved.tensor.numel() for saved in live))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        step()
    return max(peak), shapes


@pytest.mark.parametrize("flags", ["", "--attention-dropout 0", "--attention-dropout 0 --attention-backend unfused"])
def test_attention_scores_are_never_kept(gpt2, flags):
    [(_, shapes)] = gpt2.plus(flags).run(saved_for_backward)
    assert shapes
    assert not [shape for shape in shapes if shape.count(9) > 1]


def test_recomputation_and_sequence_parallelism_keep_less(gpt2):
    def peak(flags):
        job = gpt2.plus(f"--num-layers 6 --ffn-hidden-size 80 --micro-batch-size 12 {flags}")
        elements, _ = job.run(saved_for_backward)[0]
        return elements

    everything, full = peak(""), "--recompute-granularity full"
    assert peak("--recompute-activations --recompute-modules mlp") < 0.75 * everything
    assert peak(full) < peak(f"{full} --recompute-num-layers 2") < 0.4 * everything
    assert 0.45 * everything < peak(f"{full} --recompute-method block --recompute-num-layers 3") < 0.7 * everything
    assert peak(f"{TP2} {SP}") < 0.52 * everything < peak(TP2)


def use_bf16_as_it_is(mpu, job):
    """As a GPU does. A CPU without the instructions would widen what attention saves."""
    mock.patch.object(gemm, "operand_dtype", lambda dtype, device: dtype).start()
    return saved_bytes(mpu, job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("--hidden-dropout 0.1 --attention-dropout 0.1", 34 * H),
        (
            "--hidden-dropout 0.1 --attention-backend fused --swiglu --ffn-hidden-size 320 --normalization RMSNorm",
            17 * H + 6 * 320,
        ),
    ],
)
def test_a_block_saves_no_more_than_the_published_bytes(corpus, flags, limit):
    job = Job(f"{MODEL} --data-path {corpus} {flags} {TP2} {SP} --global-batch-size {B}")
    assert 0.85 * limit / 2 < max(job.run(use_bf16_as_it_is)) / (B * S) <= limit / 2
