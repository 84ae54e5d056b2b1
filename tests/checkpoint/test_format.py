"""Whatever a manifest and its index hold, a reader gives the saved values or a `UserError`."""

import json
import random
import shutil
import tracemalloc
import zlib
from pathlib import Path

import pytest
import torch

from megalite.checkpoint import load
from megalite.checkpoint.format import (
    FORMAT_VERSION,
    INDEX,
    RunMetadata,
    checksummed_json,
    read_index_page,
    read_manifest,
    write_manifest,
)
from megalite.checkpoint.shards import ShardReader, StateChunk, write_shard
from megalite.core.sharding import Box, boxes_of_range
from megalite.core.train_state import TrainState
from megalite.errors import CorruptCheckpointError, UserError
from tests.support.checkpoints import contents

VERSION_1 = Path(__file__).parent / "version_1" / "iter_0000002"
VERSION_2 = Path(__file__).parent / "version_2" / "iter_0000002"
ODD = [None, True, -1, 0, 1, 3, 2**40, 2**70, 0.5, "", "../x.safetensors", "rank_00001.safetensors", [], {}, [[]], [0]]


def write(root, tensors, ranks):
    """Each rank gets a run of each tensor's elements."""
    run = RunMetadata(
        flags={}, vocab_size=5, tokenizer="", schedule={}, train_samples=1, progress=TrainState(iteration=2)
    )
    folder = root / "iter_0000002"
    folder.mkdir()
    shards = []
    for rank in range(ranks):
        chunks = []
        for name, x in tensors.items():
            full = Box((0,) * x.dim(), tuple(x.shape))
            for box in boxes_of_range(full, x.numel() * rank // ranks, x.numel() * (rank + 1) // ranks):
                chunks.append(StateChunk(name, box, ["weight"], [x[box.within(full)]]))
        shards.append(write_shard(folder / f"rank_{rank:05d}.safetensors", chunks))
    write_manifest(folder, run, ["weight"], {name: tuple(x.shape) for name, x in tensors.items()}, shards)
    return folder


@pytest.fixture(params=[1, 2])
def folder(request, tmp_path):
    if request.param == 1:
        return shutil.copytree(VERSION_1, tmp_path / VERSION_1.name)
    return write(tmp_path, {"a": torch.arange(35.0).view(5, 7), "b": torch.arange(4.0), "c": torch.tensor(2.0)}, 3)


def outcome(folder):
    try:
        return contents(folder)
    except UserError:
        return None


def mutate_bytes(raw, generator):
    first = generator.randrange(len(raw))
    last = first + generator.choice([0, 1, 1, 1, 8, len(raw)])
    return raw[:first] + generator.choice([b"", generator.randbytes(1), b"7", b"[" * 10**4, raw[last:]]) + raw[last:]


def mutate_json(content, generator):
    """Replace, remove or repeat one value. Small containers, such as boxes, are as likely as the flags."""
    while True:
        key = generator.choice(list(content) if isinstance(content, dict) else range(len(content)))
        if not (content[key] and isinstance(content[key], dict | list) and generator.random() < 0.85):
            break
        content = content[key]
    if (draw := generator.random()) < 0.15:
        del content[key]
    else:
        siblings = list(content.values() if isinstance(content, dict) else content)
        content[key] = generator.choice(siblings if draw < 0.4 else ODD)


def test_changed_bytes_never_change_what_is_read(folder):
    generator, path, expected = random.Random(0), folder / "manifest.json", read_manifest(folder)
    raw = path.read_bytes()
    for _ in range(400):
        path.write_bytes(changed := mutate_bytes(raw, generator))
        try:
            assert read_manifest(folder) == expected
        except CorruptCheckpointError as error:
            assert "manifest.json" in str(error)
        else:
            assert changed == raw or expected.boxes  # version 1 leaves white space unchecked


def test_nonsense_under_a_right_checksum_is_never_misread(folder):
    generator, path, expected = random.Random(1), folder / "manifest.json", contents(folder)
    raw, refused = path.read_bytes(), 0
    for _ in range(300):
        content = json.loads(raw)
        version, _ = content.pop("version"), content.pop("checksum")
        mutate_json(content, generator)
        checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
        old = json.dumps({"version": 1, "checksum": checksum} | content).encode()
        path.write_bytes(old if version == 1 else checksummed_json({"version": version} | content))
        read = outcome(folder)
        refused += read is None
        # A smaller shape describes a corner of the tensor, which the model's own shape then refuses.
        assert read is None or read.items() <= expected.items() or content["shapes"] != json.loads(raw)["shapes"]
    assert refused > 150


def test_nonsense_in_the_index_is_never_misread(tmp_path):
    folder, generator = write(tmp_path, {"a": torch.arange(36.0).view(6, 6)}, 4), random.Random(2)
    expected, line = contents(folder), (folder / INDEX).read_bytes()
    content = json.loads((folder / "manifest.json").read_bytes())
    del content["checksum"]
    for _ in range(400):
        mutate_json(rows := json.loads(line), generator)
        (folder / INDEX).write_bytes(changed := json.dumps(rows).encode())
        content["pages"]["a"][0][3:] = len(changed), zlib.crc32(changed)
        (folder / "manifest.json").write_bytes(checksummed_json(content))
        assert outcome(folder) in (None, expected)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "manifest.json").open("wb") as file:
        file.truncate(2**31)
    tracemalloc.start()
    with pytest.raises(CorruptCheckpointError, match="2,147,483,648 bytes"):
        read_manifest(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    (tmp_path / "manifest.json").write_bytes(checksummed_json({"version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="a newer megalite") as error:
        read_manifest(tmp_path)
    assert not isinstance(error.value, CorruptCheckpointError)


def test_a_rank_reads_only_its_own_pages_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr("megalite.checkpoint.format.PAGE_ROWS", 4)
    values, pages, files = torch.arange(64.0 * 6).view(64, 6), [], []
    folder = write(tmp_path, {"a": values}, 32)
    monkeypatch.setattr(load, "read_index_page", lambda *args: pages.append(args) or read_index_page(*args))
    monkeypatch.setattr(load, "ShardReader", lambda path, *args: files.append(path.name) or ShardReader(path, *args))
    assert torch.equal(load.NativeCheckpoint(folder).read("weight", "a", Box((10, 0), (3, 6))), values[10:13])
    assert (len(pages), files) == (1, ["rank_00005.safetensors", "rank_00006.safetensors"])


def test_a_scripts_flags_are_told_from_megalites_in_format_2(tmp_path):
    content = json.loads((VERSION_2 / "manifest.json").read_bytes())
    del content["checksum"]
    released = content["run"]["flags"]

    def split(flags):
        content["run"]["flags"] = flags
        (tmp_path / "manifest.json").write_bytes(checksummed_json(content))
        run = read_manifest(tmp_path).run
        return run.flags, run.script_flags

    script_flags = {"temperature": 2.0, "tf32": True}  # megalite has since got a --tf32 of its own
    assert split(released) == (released, {})
    assert split(released | script_flags) == (released, script_flags)
    imported = {"num_layers": 2, "tokenizer_type": "NullTokenizer", "seq_length": 4}  # all that an import records
    assert split(imported) == (imported, {})
