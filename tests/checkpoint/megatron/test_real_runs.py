"""Real runs of Megatron-LM, continued from their checkpoints."""

import io
import json
import pickle
import re
import shlex
import shutil

import pytest
import torch

from megalite.checkpoint.folder import TRACKER, find_checkpoint
from megalite.checkpoint.load import open_checkpoint
from megalite.checkpoint.megatron import dist_format
from megalite.checkpoint.megatron.args import stored_args
from megalite.core.sharding import Box
from megalite.errors import UserError
from tests.support.jobs import PP2, SHARDED, SP, TP2, Job, logged
from tests.support.megatron_writer import WORD_EMBEDDINGS, split_main_param

# The largest difference in loss.
RUNS = {
    "experts": 3e-5,
    "gpt2-blend": 3e-5,
    "llama-bf16": 3e-2,
    "llama-rampup": 3e-5,
    "packed-documents": 3e-5,
    "padded-vocabulary": 3e-5,
    "tied-distributed-optimizer": 3e-5,
}
LAYOUTS = [
    pytest.param("", 1, id="serial"),
    pytest.param(f"{TP2} {SP} {PP2}", 1, id="tp2-pp2", marks=pytest.mark.slow),
    pytest.param(SHARDED, 2, id="dp2", marks=pytest.mark.slow),
]


def job_of(run, checkpoint=None):
    words = json.loads((run / "run.json").read_text())["argv"]
    words = [str(run / word) if word.startswith("../") else word for word in words]
    return Job(shlex.join([*words, "--no-compile", "--load", str(checkpoint or run / "checkpoint")]), strict=False)


def validation_losses(log):
    found = re.findall(r"validation loss at iteration (\d+(?: on \w+ set)?) \| lm loss value: (\S+)", log)
    return {when: float(loss) for when, loss in found}


def assert_continues(log, run, first=5):
    expected = (run / "megatron.log").read_text()
    tolerance = RUNS[run.name]
    bounds = {
        "consumed samples": (0, 0),
        "learning rate": (0, 1e-5),
        "lm loss": (tolerance, 0),
        "grad norm": (1.1e-3, 10 * tolerance),
    }
    for field, (absolute, relative) in bounds.items():
        wanted = {iteration: value for iteration, value in logged(expected, field).items() if iteration >= first}
        assert len(wanted) > 10
        assert logged(log, field) == pytest.approx(wanted, abs=absolute, rel=relative), field
    assert validation_losses(log) == pytest.approx(validation_losses(expected), abs=tolerance, rel=0)


def writable_copy(run, destination):
    shutil.copytree(run / "checkpoint", destination)
    for path in [destination, *destination.rglob("*")]:
        path.chmod(0o755)
    return destination


def read_all(folder, states=None):
    checkpoint = open_checkpoint(find_checkpoint(folder))
    return {
        (state, name): checkpoint.read(state, name, Box((0,) * len(shape), shape))
        for state in states or checkpoint.states
        for name, shape in checkpoint.shapes.items()
    }


@pytest.mark.parametrize(("flags", "dp"), LAYOUTS)
@pytest.mark.parametrize("name", RUNS)
def test_a_run_continues_as_megatron_did(megatron_runs, name, flags, dp):
    run = megatron_runs / name
    # Few microbatches keep the test short. The ramp's batches are 4, 6 and 8, and the other runs' are 8.
    samples_at_once = 2 if name == "llama-rampup" else 4
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert_continues(job_of(run).plus(f"{flags} --micro-batch-size {samples_at_once // dp}", dp).train(), run)
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before  # root may write to read-only folders


def test_the_expert_run_continues_under_expert_parallelism(megatron_runs):
    run = megatron_runs / "experts"
    log = job_of(run).plus("--expert-model-parallel-size 2", dp=2).train()
    assert_continues(log, run)
    field = "seq_load_balancing_loss"
    expected = {step: loss for step, loss in logged((run / "megatron.log").read_text(), field).items() if step > 4}
    assert logged(log, field) == pytest.approx(expected, abs=3e-5)


def test_saving_beside_megatrons_files_changes_none_of_them(megatron_runs, tmp_path):
    run = megatron_runs / "gpt2-blend"
    root = writable_copy(run, tmp_path / "run")
    shutil.copytree(root / "iter_0000004", root / "iter_0000006")  # a later save, which the tracker does not name
    theirs = {path: path.read_bytes() for path in root.glob("*/*")}
    job = job_of(run, root).plus(f"--save {root} --save-interval 1")
    job.plus("--exit-interval 6").train()
    assert (root / TRACKER).read_text() == "6"
    assert_continues(job.plus("--save-interval 10").train(), run, first=7)
    for ours in root.glob("iter_*/rank_00000.safetensors"):
        ours.write_bytes(b"")
    assert_continues(job.plus("--save-interval 10 --keep-last-checkpoints 1").train(), run, first=5)
    assert {path: path.read_bytes() for path in root.glob("iter_000000[46]/*")} == theirs


@pytest.mark.parametrize("name", RUNS)
def test_nothing_is_said_of_a_real_checkpoints_arguments(megatron_runs, name):
    checkpoint = open_checkpoint(find_checkpoint(megatron_runs / name / "checkpoint"))
    assert (checkpoint.unsupported, checkpoint.warnings) == ([], [])
    assert checkpoint.run.flags["legacy_tokenizer"] is False


def test_the_experts_run_is_read(megatron_runs):
    folder = megatron_runs / "experts" / "checkpoint"
    tensors = read_all(folder)
    run = open_checkpoint(find_checkpoint(folder)).run
    shapes = {"router.weight": (4, 32), "experts.up.weight": (4, 2, 24, 32), "experts.down.weight": (4, 32, 24)}
    for state in ("weight", "exp_avg", "exp_avg_sq"):
        mlp = {name: x for (kind, name), x in tensors.items() if kind == state and ".1.mlp." in name}
        assert {name.removeprefix("decoder.layers.1.mlp."): x.shape for name, x in mlp.items()} == shapes
    # After four steps Adam's moments bound each other, element by element (Cauchy-Schwarz).
    bound = sum((0.1 * 0.9**age) ** 2 / (0.001 * 0.999**age) for age in range(4))
    for name in (name for state, name in tensors if state == "weight"):
        assert torch.all(tensors["exp_avg", name] ** 2 <= 1.001 * bound * tensors["exp_avg_sq", name]), name
    wanted = {"num_experts": 4, "moe_router_topk": 2, "moe_layer_freq": "1", "moe_aux_loss_coeff": [0.01]}
    assert run.flags.items() >= (wanted | {"moe_router_load_balancing_type": ["seq_aux_loss"]}).items()
    assert run.progress.updates == 4


def store_remainders(folder):
    """Turn the main params of a real checkpoint into remainders, chunk by chunk."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    with (folder / "remainders.distcp").open("wb") as file:
        for index, info in metadata.storage_data.items():
            if index.fqn.endswith(".param"):
                stored = (folder / info.relative_path).read_bytes()[info.offset : info.offset + info.length]
                chunk = io.BytesIO()
                _, remainders = split_main_param(torch.load(io.BytesIO(stored)))
                torch.save(remainders, chunk)
                info.relative_path = "remainders.distcp"
                info.offset = file.tell()
                info.length = file.write(chunk.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_a_real_checkpoint_gives_the_same_state_from_remainders(megatron_runs, tmp_path, monkeypatch):
    changed = {"use_precision_aware_optimizer": True}
    monkeypatch.setattr(dist_format, "stored_args", lambda *found: stored_args(*found) | changed)
    run = megatron_runs / "llama-bf16"
    root = writable_copy(run, tmp_path / "run")
    store_remainders(root / "iter_0000004")
    tensors = read_all(root)
    expected = read_all(run / "checkpoint")
    assert [key for key in expected if not torch.equal(tensors[key], expected[key])] == []

    # Transformer Engine's order fills the buffer too, but its parameters do not begin where the chunks do.
    changed["transformer_impl"] = "transformer_engine"
    with pytest.raises(UserError, match=r"--use-precision-aware-optimizer.*fit 0 known orders.*--no-load-optim"):
        read_all(root)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def overwrite(path):
    path.write_bytes(b"\x80\x02garbage" * (path.stat().st_size // 9))


@pytest.mark.parametrize("damage", [halve, overwrite, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("llama-bf16", file) for file in (".metadata", "metadata.json", "common.pt", "__1_0.distcp")),
        *(("llama-rampup", f"mp_rank_00_00{stage}/model_optim_rng.pt") for stage in range(2)),
    ],
)
def test_a_damaged_file_is_named(megatron_runs, tmp_path, name, file, damage):
    root = writable_copy(megatron_runs / name, tmp_path / "run")
    damage(root / "iter_0000004" / file)
    with pytest.raises(UserError, match=re.escape(file)) as error:
        read_all(root)
    assert len(str(error.value).replace(str(root), "").splitlines()[0]) < 300


@pytest.mark.parametrize("name", ["gpt2-blend", "llama-rampup"])
def test_one_changed_bit_of_a_weight_is_noticed(megatron_runs, tmp_path, name):
    root = writable_copy(megatron_runs / name, tmp_path / "run")
    row = read_all(root, ["weight"])["weight", WORD_EMBEDDINGS][5].numpy().tobytes()
    (path,) = (path for path in root.rglob("*") if path.is_file() and row in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    with pytest.raises(UserError, match=f"{path.name} is damaged.*checksum"):
        read_all(root, ["weight"])
