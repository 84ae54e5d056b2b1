"""The readers on generated files: the right result or a UserError, in bounded memory."""

import contextlib
import gzip
import itertools
import json
import re
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalite.data.indexed_dataset import IndexedDataset, open_writers, token_type
from megalite.data.inspection import describe_dataset, document_text
from megalite.data.preprocess import readers
from megalite.data.preprocess.readers import zstd
from megalite.errors import UserError
from tests.support.text import texts_of

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)

TEXTS = st.text(st.sampled_from('a "\\{}[],\n\r\t\0\x0b\x0c\x1c\x85\u2028\u2029\ufeff\u0a0dé日🙂'), max_size=20)
VALUES = st.lists(st.one_of(TEXTS, st.none(), st.lists(TEXTS, max_size=3)), min_size=1, max_size=8)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
PACKINGS = st.sampled_from([bytes, lambda data: gzip.compress(data, mtime=0), zstd.compress])
SCRAPS = st.sampled_from([b"", b"\n", b"\r", b'"', b"\\", b"{", b"}", b",", b"]", b"\\ud800", b"\xff", b"1", b" "])
CHECKED_ZSTD = {zstd.CompressionParameter.checksum_flag: 1}
HUGE = st.sampled_from([2**31 - 1, 2**31, 2**32, 2**61, 2**63, 2**64 - 1]).map(lambda n: n.to_bytes(8, "little"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


@contextlib.contextmanager
def allocating_under(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def read(folder, content, chunk_chars):
    """Read in chunks so small that every character lies at some border."""
    (folder / "in").write_bytes(content)
    with mock.patch.object(readers, "BATCH_CHARS", chunk_chars):
        return texts_of(folder / "in")


def as_lists(values):
    return [[value] if isinstance(value, str) else value for value in values]


def serialized(draw, values, array):
    records = [{"id": -1.5e300, "text": value, "meta": {"ok": False}} for value in values]
    if array:
        return json.dumps(records, ensure_ascii=draw(st.booleans()), indent=draw(st.sampled_from([None, 1])))
    gaps = st.sampled_from(["\n", "\n\n", "\n \t\n", "\n\ufeff"])
    return "".join(json.dumps(record, ensure_ascii=draw(st.booleans())) + draw(gaps) for record in records)


def damaged(draw, content, scraps):
    """A few stretches are overwritten, removed or inserted, and perhaps the end is cut off."""
    for _ in range(draw(st.integers(1, 2))):
        at, scrap = draw(st.sampled_from(range(len(content) + 1))), draw(scraps)
        content = content[:at] + scrap + content[at + draw(st.sampled_from([len(scrap), len(scrap), 0, 1, 10**6])) :]
    return content


@seeded
@given(st.data(), VALUES, st.booleans(), ENCODINGS, PACKINGS, st.integers(1, 40))
def test_every_spelling_of_the_records_gives_them_back(folder, data, values, array, encoding, pack, chunk_chars):
    text = serialized(data.draw, values, array)
    text = text.rstrip("\n") if data.draw(st.booleans()) else text
    text = text.replace("\n", data.draw(st.sampled_from(["\n", "\r\n", "\r"])))
    assert read(folder, pack(text.encode(encoding)), chunk_chars) == as_lists(values)


def whole_file_reading(content):
    """Without streaming. None if the file is bad."""
    try:
        text = content.decode()
        if text.lstrip().startswith("["):
            records = json.loads(re.sub(r"(?<=}),\s*\]\s*\Z", "]", text))  # a last comma is harmless
        else:
            lines = [line.removeprefix("\ufeff") for line in re.split("[\r\n]", text)]
            records = [json.loads(line) for line in lines if line.strip()]
        values = as_lists(record["text"] for record in records)
        "".join(text for texts in values if texts is not None for text in texts).encode()
    except (ValueError, KeyError, TypeError):
        return None
    return None if any(isinstance(value, dict) for value in values) else values


@settings(seeded, max_examples=500)
@given(st.data(), VALUES, st.booleans(), st.integers(1, 40))
def test_damaged_json_is_read_as_a_whole_file_parser_reads_it(folder, data, values, array, chunk_chars):
    content = damaged(data.draw, serialized(data.draw, values, array).encode(), SCRAPS)
    try:
        result = read(folder, content, chunk_chars)
    except UserError:
        result = None
    assert result == whole_file_reading(content)


@seeded
@given(st.data(), VALUES, st.sampled_from(["gzip", "zstd"]))
def test_a_damaged_archive_is_refused_or_gives_the_same_records(folder, data, values, kind):
    content = serialized(data.draw, values, array=False).encode()
    packed = gzip.compress(content, mtime=0) if kind == "gzip" else zstd.compress(content, options=CHECKED_ZSTD)
    with contextlib.suppress(UserError):
        assert read(folder, packed[:4] + damaged(data.draw, packed[4:], st.binary(max_size=2)), 64) == as_lists(values)


@seeded
@given(st.sampled_from([b"", b"[", b"\xff\xfe", b"PAR1", b"\x1f\x8b", *readers.ZSTD_MAGIC]), st.binary(), SCRAPS)
def test_noise_gives_no_record_and_no_crash(folder, start, noise, end):
    with contextlib.suppress(UserError):
        assert read(folder, start + noise + end, 7) == []


@pytest.mark.parametrize(
    ("start", "filler", "flags"),
    [(b'{"text": "', b"a", {}), (b'[{"text": "', b"a", {}), (b"[[", b"1,", {}), (b"a", b"a\n", {"plain_text": "file"})],
)
def test_a_record_of_a_gigabyte_is_refused_in_little_memory(folder, start, filler, flags):
    frame = zstd.compress(filler.rjust(64) * 2**18)
    (folder / "in").write_bytes(zstd.compress(start) + frame * 64)
    with allocating_under(100 << 20), pytest.raises(UserError, match="line 1: the record is over 1 MiB"):
        texts_of(folder / "in", max_record_mib=1, **flags)


@settings(seeded, max_examples=300)
@given(
    st.data(), st.lists(st.lists(st.lists(st.integers(0, 32767), max_size=3), max_size=3), max_size=4), st.booleans()
)
def test_a_damaged_index_is_refused_or_gives_the_same_tokens(folder, data, documents, wide):
    sequences = list(itertools.chain(*documents))
    with mock.patch("os.fsync"), open_writers([folder / "a"], token_type(100_000 if wide else 100)) as (writer,):
        writer.add(list(itertools.chain(*sequences)), list(map(len, sequences)), list(map(len, documents)))
    assert list(map(list, map(IndexedDataset(folder / "a").__getitem__, range(len(sequences))))) == sequences
    index = (folder / "a.idx").read_bytes()
    (folder / "a.idx").write_bytes(index[:17] + damaged(data.draw, index[17:], st.binary(max_size=2) | HUGE))
    with allocating_under(8 << 20), contextlib.suppress(UserError):
        dataset = IndexedDataset(folder / "a")
        lines = [
            line
            for document in range(len(dataset.document_bounds) - 1)
            for line in document_text(dataset, document, {})
        ]
        # With no checksum in the format, a sequence can move to the next document. No token can change.
        assert lines == [" ".join(map(str, sequence)) for sequence in sequences]
        assert f"tokens: {sum(map(len, sequences))} " in "\n".join(describe_dataset(dataset))
