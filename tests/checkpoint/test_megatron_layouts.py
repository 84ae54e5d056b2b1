"""The layouts that the real runs lack, and checkpoints that must be refused."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.megatron import saved
from megalite.checkpoint.megatron.pickles import Placeholder, Unpickler
from megalite.core.sharding import Box
from megalite.core.train_state import LossScale
from megalite.errors import UserError
from tests.support.jobs import PP2, SHARDED, TP2, assemble, snapshot
from tests.support.megatron_writer import WORDS, Writer

STATES = ("weight", "exp_avg", "exp_avg_sq")
INTERLEAVED = {"pp": 2, "stages": ((0,), (1,), (2,), (3,))}
UNEVEN = {"pp": 3, "stages": ((0,), (1, 2, 3), ())}
LLAMA = {"gated": True, "bias": False, "tied": False, "dtype": torch.bfloat16}
MODELS = {
    "serial": {},
    "tp2-interleaved": {"tp": 2, **INTERLEAVED, "gated": True, "bucket_size": 3000},
    "engine-uneven": {"tp": 2, **UNEVEN, "keys": "engine", **LLAMA},
    "decoupled": {"pp": 2, "stages": ((0, 1), (2, 3)), "tied": False, "extra_args": {"decoupled_lr": 0.1}},
    "sequential": {"experts": "sequential", "tp": 2},
    "sequential-ep2": {"experts": "sequential", "tp": 2, "ep": 2, **LLAMA, **INTERLEAVED, "expert_layers": (1, 2)},
    "grouped-ep2": {"experts": "engine", "keys": "engine", "tp": 2, "ep": 2, "gated": True, "bucket_size": 500},
    "grouped-folded": {"experts": "engine", "keys": "engine", "tp": 2, "etp": 1, "ep": 4, **LLAMA},
    "fused": {"experts": "fused", "tp": 2, **LLAMA, **UNEVEN},
    "fused-ep2": {"experts": "fused", "ep": 2, "bias": False, **INTERLEAVED},
}


def whole(checkpoint, state, name):
    return checkpoint.read(state, name, Box((0,) * len(checkpoint.shapes[name]), checkpoint.shapes[name]))


def assert_reads_back(writer, root):
    checkpoint = open_checkpoint(writer.write(root))
    assert checkpoint.shapes == {name: x.shape for name, x in writer.whole.items()}
    for name, shape in checkpoint.shapes.items():
        for state in STATES:
            assert torch.equal(whole(checkpoint, state, name), writer.expected(state, name)), (state, name)
        box = Box(tuple(size // 3 for size in shape), tuple(size - size // 3 - size // 4 for size in shape))
        inner = writer.expected("exp_avg", name)[box.within(Box((0,) * len(shape), shape))]
        assert torch.equal(checkpoint.read("exp_avg", name, box), inner), name
    return checkpoint


@pytest.mark.parametrize("distributed", [False, True], ids=["plain", "distributed"])
@pytest.mark.parametrize("form", ["torch", pytest.param("torch_dist", marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS)
def test_every_element_is_found(tmp_path, model, form, distributed):
    assert_reads_back(Writer(format=form, distributed=distributed, **MODELS[model]), tmp_path)


@pytest.mark.parametrize("distributed", [False, True])
def test_legacy_keys_and_the_loss_scale(tmp_path, distributed):
    writer = Writer(keys="legacy", tp=2, dtype=torch.float16, distributed=distributed, **INTERLEAVED)
    progress = assert_reads_back(writer, tmp_path).run.progress
    assert (progress.iteration, progress.updates, progress.consumed_train_samples) == (4, 3, 48)
    assert progress.loss_scale == LossScale(512.0, 1, 2)


@pytest.mark.parametrize(("version", "order"), [(0, (1, 0, 2)), (1.0, (0, 2, 1))])
def test_old_qkv_orders_in_the_old_file_format(tmp_path, version, order):
    writer = Writer(keys="legacy", tp=2)
    path = writer.write(tmp_path)
    for file in path.glob("*/model_optim_rng.pt"):
        content = torch.load(file, weights_only=False) | {"checkpoint_version": version, "optimizer": None}
        for key, x in content["model"]["language_model"]["encoder"].items():
            if "query_key_value" in key:
                x.copy_(x.view(3, 3, 4, -1).permute(*order, 3).reshape(x.shape))  # from heads, q k v, channels
        torch.save(content, file, _use_new_zipfile_serialization=False)
    checkpoint = open_checkpoint(path)
    assert checkpoint.states == ["weight"]
    assert all(torch.equal(whole(checkpoint, "weight", name), x) for name, x in writer.whole.items())


def load_and_save(mpu, job):
    session = job.start(mpu)
    states = {state: snapshot(session.trainer.store.local_shards(state)) for state in STATES}
    session.save()
    session.close()
    return states


def test_every_element_keeps_its_place_from_megatron_through_any_layout(gpt2, tmp_path):
    writer = Writer(tp=2, gated=True, distributed=True, **INTERLEAVED)
    writer.write(tmp_path / "0")
    for stop, (flags, dp) in enumerate([(TP2, 1), (PP2, 1), (SHARDED, 3), ("", 1)]):
        folders = f"--load {tmp_path / str(stop)} --save {tmp_path / str(stop + 1)}"
        ranks = gpt2.plus(f"--num-layers 4 --swiglu --train-iters 5 {flags} {folders}", dp).run(load_and_save)
        for state in STATES:
            tensors = assemble(states[state] for states in ranks)
            assert all(torch.equal(tensors[name].float(), writer.expected(state, name)) for name in writer.whole)


def assert_only_weights_load(writer, path, message):
    checkpoint = open_checkpoint(path)
    assert all(torch.equal(whole(checkpoint, "weight", name), x) for name, x in writer.whole.items())
    with pytest.raises(UserError, match=f"{message}.*--no-load-optim"):
        whole(checkpoint, "exp_avg", WORDS)


@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_an_unknown_flat_order_is_refused_and_the_weights_still_load(tmp_path, form):
    writer = Writer(format=form, distributed=True, shuffle=True)
    assert_only_weights_load(writer, writer.write(tmp_path), "no known order")


def test_one_misplaced_master_weight_is_refused(tmp_path):
    writer = Writer(distributed=True)
    file = writer.write(tmp_path) / "mp_rank_00" / "distrib_optim.pt"
    content = torch.load(file)
    content[0][torch.float32, torch.float32]["param"][-1000] += 1
    torch.save(content, file)
    assert_only_weights_load(writer, file.parents[1], "differs from the model's")


def test_a_job_takes_the_weights_without_the_optimizers_file(gpt2, tmp_path):
    writer = Writer(distributed=True)
    (writer.write(tmp_path) / "mp_rank_00" / "distrib_optim.pt").unlink()
    job = gpt2.plus(f"--num-layers 4 --train-iters 5 --load {tmp_path} --save {tmp_path / 'new'}")
    with pytest.raises(UserError, match=r"distrib_optim\.pt is missing; --no-load-optim"):
        job.run(load_and_save)
    for flag in ("--no-load-optim", "--finetune"):
        weights = assemble(states["weight"] for states in job.plus(flag).run(load_and_save))
        assert all(torch.equal(weights[name].float(), x) for name, x in writer.whole.items())


def test_only_the_box_is_read(tmp_path, monkeypatch):
    writer, read, sizes = Writer(tp=2, distributed=True), saved._Saved._read, []
    path = writer.write(tmp_path)
    monkeypatch.setattr(saved._Saved, "_read", lambda *args: sizes.append(args[-1].numel) or read(*args))
    checkpoint = open_checkpoint(path)
    assert sizes == []
    shutil.rmtree(path / "mp_rank_01")
    assert torch.equal(checkpoint.read("exp_avg", WORDS, Box((3, 0), (2, 20))), writer.expected("exp_avg", WORDS)[3:5])
    assert max(sizes) == 40


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("file", ["mp_rank_00/model_optim_rng.pt", "common.pt", ".metadata"])
@pytest.mark.parametrize("function", [os.mkdir, shutil.copyfile, torch.save, Path.touch], ids=lambda x: x.__name__)
def test_a_checkpoint_cannot_run_code(tmp_path, file, function):
    path, mark = Writer(format="torch" if "/" in file else "torch_dist").write(tmp_path), tmp_path / "mark"
    arguments = {shutil.copyfile: (__file__, str(mark)), torch.save: (1, str(mark))}.get(function, (mark,))
    payload = {"args": Call(function, arguments)}
    pickle.loads(pickle.dumps(payload))
    mark.rmdir() if mark.is_dir() else mark.unlink()  # so an ordinary reader does run it
    (path / file).write_bytes(pickle.dumps(payload)) if file == ".metadata" else torch.save(payload, path / file)
    with pytest.raises(UserError):
        open_checkpoint(path)
    assert not mark.exists()


def test_a_pickle_imports_nothing(tmp_path):
    (path := tmp_path / "pickle").write_bytes(b"cthis\ns\n.")
    with path.open("rb") as file:
        assert issubclass(Unpickler(file, path).load(), Placeholder)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"multi_latent_attention": True}, "--multi-latent-attention, which megalite does not have"),
        ({"attention_output_gate": True}, "--attention-output-gate, which megalite does not have"),
        ({"num_layers": 5}, "holds 4 layers"),
        ({"pipeline_model_parallel_size": 2}, "mp_rank_00_000/model_optim_rng.pt is missing"),
    ],
)
def test_what_cannot_be_continued_is_refused(tmp_path, args, message):
    with pytest.raises(UserError, match=message):
        open_checkpoint(Writer(extra_args=args).write(tmp_path))
