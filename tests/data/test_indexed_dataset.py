import gc
import struct
from pathlib import Path

import numpy as np
import pytest

from megalite.data import indexed_dataset, open_files
from megalite.data.indexed_dataset import IndexedDataset
from megalite.errors import UserError
from tests.support import megatron_oracle as oracle
from tests.support.data import failure, file_bytes, run, snapshot, stored, write_dataset

DOCUMENTS = [[5, 6, 7], [], [65498], [0, 1, 2, 3, 4]]


def test_a_dataset_written_by_megatron_opens():
    dataset = IndexedDataset(Path(__file__).with_name("sample_text_document"))
    assert [dataset[i].tolist() for i in range(len(dataset))] == [[1, 2, 3], [], [65000], [4, 5]]
    assert dataset.document_bounds.tolist() == [0, 2, 2, 4]


@pytest.mark.parametrize("vocab_size", [65499, 65500])
def test_files_are_megatrons_on_both_sides_of_the_width_limit(tmp_path, monkeypatch, vocab_size):
    for module in (indexed_dataset, open_files):
        monkeypatch.setattr(module, "CHUNK", 3)
    write_dataset(tmp_path / "ours", DOCUMENTS, vocab_size)
    oracle.write(tmp_path / "theirs", [[document] for document in DOCUMENTS], vocab_size)
    assert file_bytes(tmp_path / "ours") == file_bytes(tmp_path / "theirs")
    assert stored(tmp_path / "theirs") == DOCUMENTS


def test_wide_ids_survive_and_are_never_wrapped(tmp_path):
    write_dataset(tmp_path / "a", [[65535, 65536]], 65537)
    with pytest.raises(UserError, match="65536 does not fit in uint16"):
        write_dataset(tmp_path / "a", [[1], [65536]], 100)
    assert stored(tmp_path / "a") == [[65535, 65536]]
    assert sorted(snapshot(tmp_path)) == ["a.bin", "a.idx"]


def test_offsets_reach_past_four_gigabytes(tmp_path):
    lengths = [2**31 - 1, 2**30, 2]
    offsets = [0, 2 * lengths[0], 2 * (lengths[0] + lengths[1])]
    index = struct.pack("<9sQBQQ3i3q4q", b"MMIDIDX", 1, 8, 3, 4, *lengths, *offsets, 0, 1, 2, 3)
    (tmp_path / "big.idx").write_bytes(index)
    with open(tmp_path / "big.bin", "wb") as sparse:
        sparse.seek(offsets[2])
        sparse.write(struct.pack("<2H", 11, 12))
    assert IndexedDataset(tmp_path / "big")[2].tolist() == [11, 12]
    (tmp_path / "big.bin").unlink()


def test_a_file_name_serves_as_prefix_and_views_outlive_the_dataset(tmp_path):
    write_dataset(tmp_path / "a.v1", DOCUMENTS, 100_000)
    views = [IndexedDataset(tmp_path / f"a.v1{suffix}")[0] for suffix in ("", ".bin", ".idx")]
    gc.collect()
    assert [view.tolist() for view in views] == [DOCUMENTS[0]] * 3


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.bin", lambda data: data[:-1], "a.bin is truncated"),
        ("a.bin", lambda data: b"", "a.bin is truncated"),
        ("a.bin", lambda data: data + b"ab", "a.bin belongs to another index"),
        ("a.idx", lambda data: data[:-1], "a.idx is truncated"),
        ("a.idx", lambda data: data[:20], "a.idx is truncated"),
        ("a.idx", lambda data: b"", "a.idx is truncated"),
        ("a.idx", lambda data: b"TNTIDX\0\0" + data[8:], "old TNTIDX format"),
        ("a.idx", lambda data: b"<html>" + data, "not the index of a Megatron dataset"),
        ("a.idx", lambda data: data[:9] + b"\2" + data[10:], "version 2"),
        ("a.idx", lambda data: data[:17] + b"\7" + data[18:], "integer token ids"),
        ("a.idx", lambda data: data[:34] + b"\2" + data[35:], "lengths and offsets disagree"),
    ],
)
def test_damage_is_named(tmp_path, name, damage, message):
    write_dataset(tmp_path / "a", DOCUMENTS, 65499)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        IndexedDataset(tmp_path / "a")


def test_no_altered_index_byte_goes_unnoticed_by_a_merge(tmp_path, capsys):
    write_dataset(tmp_path / "in/a", DOCUMENTS, 65499)
    index = (tmp_path / "in/a.idx").read_bytes()
    for position in range(len(index)):
        altered = np.frombuffer(index, np.uint8).copy()
        altered[position] ^= 0x80
        altered.tofile(tmp_path / "in/a.idx")
        assert "in/a." in failure(capsys, "merge", "--input", tmp_path / "in", "--output-prefix", tmp_path / "out")


@pytest.mark.parametrize("given", ["web", "."])
def test_a_missing_dataset_points_to_the_likely_one(tmp_path, given):
    write_dataset(tmp_path / "web_text_document", DOCUMENTS, 65499)
    with pytest.raises(UserError, match=r"cannot find .* did you mean .*/web_text_document\?"):
        IndexedDataset(tmp_path / given)


@pytest.mark.parametrize("multimodal", [False, True])
def test_merged_files_are_megatrons(tmp_path, capsys, multimodal):
    folder, names = tmp_path / "in", ["a", "a-b", "a10", "a2"]  # "a" sorts after "a-b" once it has a suffix
    folder.mkdir()
    (folder / "README.txt").write_text("not a dataset")
    for number, name in enumerate(names):
        oracle.write(folder / name, [[[number] * 3, [9, 9]], [], [[], [number]]], 100, multimodal)
    oracle.merge(tmp_path / "theirs", [folder / name for name in names], multimodal)
    command = ["merge", "--input", folder, "--output-prefix", tmp_path / "ours"]
    right, wrong = (["--multimodal"], []) if multimodal else ([], ["--multimodal"])
    run(*command, *right)
    assert file_bytes(tmp_path / "ours") == file_bytes(tmp_path / "theirs")
    assert "--multimodal" in failure(capsys, *command, *wrong)


def test_merging_widens_and_never_reads_its_own_output(tmp_path, capsys):
    write_dataset(tmp_path / "a", [[65000, 1]], 65499)
    write_dataset(tmp_path / "b", [[70000]], 80000)
    command = ["merge", "--input", tmp_path, "--output-prefix", tmp_path / "all"]
    run(*command)
    assert "is among the datasets" in failure(capsys, *command)
    assert stored(tmp_path / "all") == [[65000, 1], [70000]]


def test_merging_refuses_half_a_dataset_or_none(tmp_path, capsys):
    command = ["merge", "--input", tmp_path, "--output-prefix", tmp_path / "all"]
    assert "holds no .bin and .idx" in failure(capsys, *command)
    (tmp_path / "a.bin").write_bytes(b"ab")
    assert f"cannot find {tmp_path}/a.idx" in failure(capsys, *command)
    assert list(snapshot(tmp_path)) == ["a.bin"]


def with_document_table(prefix, table):
    """Five sequences, of which sequence n is all n."""
    write_dataset(prefix, [[number] * 2 for number in range(5)], 100)
    index = Path(f"{prefix}.idx").read_bytes()
    Path(f"{prefix}.idx").write_bytes(index[:26] + struct.pack(f"<Q60s{len(table)}q", len(table), index[34:], *table))


@pytest.mark.parametrize(
    ("table", "documents"),
    [
        pytest.param([0], [[0], [1], [2], [3], [4]], id="as GPT-NeoX and NeMo merge"),
        pytest.param([], [[0], [1], [2], [3], [4]], id="empty"),
        pytest.param([0, 2, 3], [[0, 1], [2], [3], [4]], id="of the first part only"),
        pytest.param([0, 1, 2, 1, 2, 3], [[0], [1], [2], [3], [4]], id="joined unshifted"),
    ],
)
def test_a_stale_document_table_is_completed(tmp_path, capsys, table, documents):
    with_document_table(tmp_path / "in/a", table)
    write_dataset(tmp_path / "in/b", [[9]], 100)
    dataset = IndexedDataset(tmp_path / "in/a")
    for number, sequences in enumerate(documents):
        run("inspect", tmp_path / "in/a", "--document", number)
        assert capsys.readouterr().out == "".join(f"{sequence} {sequence}\n" for sequence in sequences)
        assert dataset.locate(sequences[-1]).endswith(f"document {number}")
    run("inspect", tmp_path / "in/a")
    run("merge", "--input", tmp_path / "in", "--output-prefix", tmp_path / "ours")
    output = capsys.readouterr().out
    assert f"documents: {len(documents)}, in 5 sequences" in output and output.count("a.idx is stale") == 2
    oracle.write(tmp_path / "sound", [*([[sequence] * 2 for sequence in own] for own in documents), [[9]]], 100)
    assert file_bytes(tmp_path / "ours") == file_bytes(tmp_path / "sound")


def test_a_damaged_document_table_names_no_document(tmp_path):
    with_document_table(tmp_path / "a", [0, 1, 77])
    assert IndexedDataset(tmp_path / "a").locate(3).endswith("a.bin, sequence 3")
