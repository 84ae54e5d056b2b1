"""Checkpoints of --use-precision-aware-optimizer, whose master weights are int16 remainders."""

import io
import pickle

import pytest
import torch

from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.megatron import dist_format, remainders
from megalite.checkpoint.megatron.args import stored_args
from megalite.errors import UserError
from tests.checkpoint.test_megatron_layouts import MODELS, assert_only_weights_load, assert_reads_back, whole
from tests.checkpoint.test_megatron_runs import read_all, writable_copy
from tests.support.megatron_writer import WORDS, Writer, split_master

AWARE = {"distributed": True, "dtype": torch.bfloat16, "remainders": True}


def test_every_remainder_gives_back_its_master_weight():
    low_bits = torch.arange(1 << 16, dtype=torch.int32)
    for number in (1.0, -1.0, 1.9921875, -1.9921875, 0.0):  # the third and fourth round up into the next exponent
        master = (torch.tensor(number).view(torch.int32) + low_bits).view(torch.float32)
        weight, remainder = split_master(master)
        assert torch.equal(remainders.master(remainder, weight).view(torch.int32), master.view(torch.int32))


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
@pytest.mark.parametrize("model", ["tp2-interleaved", "engine-uneven", "grouped-ep2", "sequential", "fused"])
def test_every_element_is_found(tmp_path, model, form):
    assert_reads_back(Writer(format=form, **MODELS[model] | AWARE), tmp_path)


def test_whole_master_weights_are_still_checked(tmp_path):
    """CPU offload keeps them."""
    options = AWARE | {"remainders": False, "extra_args": {"use_precision_aware_optimizer": True}}
    assert_reads_back(Writer(**options), tmp_path / "sound")
    checkpoint = open_checkpoint(Writer(shuffle=True, **options).write(tmp_path / "shuffled"))
    with pytest.raises(UserError, match="no known order"):
        whole(checkpoint, "exp_avg", WORDS)


def test_fp16_master_weights_are_refused_by_name(tmp_path):
    writer = Writer(
        distributed=True, extra_args={"use_precision_aware_optimizer": True, "main_params_dtype": torch.half}
    )
    assert_only_weights_load(writer, writer.write(tmp_path), "--main-params-dtype fp16")


def store_remainders(folder):
    """Turn the master weights of a real checkpoint into remainders, chunk by chunk."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    with (folder / "remainders.distcp").open("wb") as file:
        for index, place in metadata.storage_data.items():
            if index.fqn.endswith(".param"):
                stored = (folder / place.relative_path).read_bytes()[place.offset : place.offset + place.length]
                chunk = io.BytesIO()
                torch.save(split_master(torch.load(io.BytesIO(stored)))[1], chunk)
                place.relative_path, place.offset = "remainders.distcp", file.tell()
                place.length = file.write(chunk.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_real_checkpoint_gives_the_same_state_from_remainders(megatron_runs, tmp_path, monkeypatch):
    changed = {"use_precision_aware_optimizer": True}
    monkeypatch.setattr(dist_format, "stored_args", lambda *found: stored_args(*found) | changed)
    run = megatron_runs / "llama-bf16"
    root = writable_copy(run, tmp_path / "run")
    store_remainders(root / "iter_0000004")
    tensors, expected = read_all(root), read_all(run / "checkpoint")
    assert [key for key in expected if not torch.equal(tensors[key], expected[key])] == []

    # Transformer Engine's order fills the buffer too, but its parameters do not begin where the chunks do.
    changed["transformer_impl"] = "transformer_engine"
    with pytest.raises(UserError, match=r"--use-precision-aware-optimizer.*fit 0 known orders.*--no-load-optim"):
        read_all(root)
