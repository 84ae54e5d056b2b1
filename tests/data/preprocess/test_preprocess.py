"""`megalite preprocess` on files as users have them, and on bad ones."""

import bz2
import codecs
import gzip
import io
import json
import sys
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from megalite.data.preprocess import readers
from megalite.data.preprocess.readers import zstd
from tests.support import megatron_oracle as oracle
from tests.support.data import NULL, failure, file_bytes, run, snapshot, stored
from tests.support.text import TEXTS, texts_of

CLEAN = b"".join(b'{"text": "%d %d", "note": "\xe2\x80\xa8 \xc2\x85"}\n' % (n, n * n % 997) for n in range(200))
CLEAN_TOKENS = [[n, n * n % 997] for n in range(200)]
RECORDS = [json.loads(line) for line in CLEAN.splitlines()]
ARRAY = json.dumps(RECORDS, indent=1).encode()  # four lines for each record
TEXT = "".join(record["text"] + "\n" for record in RECORDS)


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=70, write_page_checksum=True)
    return file.getvalue()


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(readers, "BATCH_CHARS", 100)


def command(*inputs):
    return ["preprocess", "--input", *inputs, "--output-prefix", "out", "--workers", 1, *NULL]


@pytest.mark.parametrize(("workers", "append_eod"), [(1, False), (1, True), (3, True)])
def test_awkward_records_give_megatrons_files(tmp_path, train_sentencepiece, workers, append_eod):
    values = [*TEXTS, " ", [], ["", "the fox", "", "a line", ""], "fox " * 3000] * 3
    records = [{"text": text, "title": title} for text, title in zip(values, reversed(values), strict=True)]
    (tmp_path / "in.jsonl").write_bytes("\n".join(json.dumps(r, ensure_ascii=False) for r in records).encode())
    model = train_sentencepiece()
    flags = ["--tokenizer-type", "GPTSentencePieceTokenizer", "--tokenizer-model", model, "--workers", workers]
    run(*command("in.jsonl"), *flags, "--json-keys", "text", "title", *["--append-eod"] * append_eod)

    tokenizer = oracle.tokenizer("sentencepiece", model)
    for key in ("text", "title"):
        documents = [[record[key]] if isinstance(record[key], str) else record[key] for record in records]
        documents = [[ids for text in texts if (ids := tokenizer.tokenize(text))] for texts in documents]
        if append_eod:
            documents = [[*ids[:-1], [*ids[-1], tokenizer.eod]] if ids else [] for ids in documents]
        oracle.write("megatron", documents, tokenizer.vocab_size)
        assert file_bytes(f"out_{key}_document") == file_bytes("megatron")


FORMS = {
    "bom.jsonl": codecs.BOM_UTF8 + CLEAN.replace(b'{"text": "7 ', codecs.BOM_UTF8 + b'{"text": "7 '),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
    "no final newline [1].jsonl": CLEAN[:-1],
    "members.jsonl.gz": gzip.compress(CLEAN[:999], mtime=0) + gzip.compress(CLEAN[999:], mtime=0),
    "frames.jsonl.zst": zstd.compress(CLEAN[:999]) + zstd.compress(b"") + zstd.compress(CLEAN[999:]),
    "unpacked.jsonl.gz": CLEAN,
    **{f"{name}.jsonl": CLEAN.decode().encode(name) for name in ("utf-16", "utf-16-be", "utf-32", "utf-32-le")},
    "array.json": ARRAY,
    "one line.json.gz": gzip.compress(json.dumps(RECORDS).encode("utf-16"), mtime=0),
    "joined arrays.json": f"{json.dumps(RECORDS[:9])}\n[]\ufeff{json.dumps(RECORDS[9:])}".encode(),
    "from pandas.json": json.dumps([record | {"score": float("nan")} for record in RECORDS]).encode(),
    "rows.parquet": parquet(RECORDS),
    "lines.txt": TEXT.encode(),
    "notepad.TXT.zst": zstd.compress(TEXT.replace("\n", "\r\n\r\n").encode("utf-16")),
    "json lines.txt": CLEAN,
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_users_have_them(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    run(*command(name))
    assert stored("out_text_document") == CLEAN_TOKENS


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("line", ["a", " b\u2028c", "d"]), ("paragraph", ["a\n b\u2028c", "d"]), ("file", ["a\n b\u2028c\n \n\nd"])],
)
@pytest.mark.parametrize("ending", ["", "\r\n", "\r\n\r\n"])
def test_plain_text_is_cut_into_documents(tmp_path, unit, documents, ending):
    (tmp_path / "in").write_bytes(f"\ufeff\r\na\r\n b\u2028c\r\n \r\n\r\nd{ending}".encode())
    assert texts_of("in", plain_text=unit) == [[text] for text in documents]


def test_a_guess_about_plain_text_is_announced_once(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXT)
    run(*command("a.txt", "a.txt"))
    assert capsys.readouterr().out.count("one document a line") == 1
    assert "one field" in failure(capsys, *command("a.txt"), "--json-keys", "a", "b")
    (tmp_path / "a.txt").write_bytes(b"1\n2\n\0")
    assert "a.txt, line 3: a zero byte" in failure(capsys, *command("a.txt"))


def test_parquet_has_lists_and_nulls_and_asks_for_its_extra(tmp_path, capsys, monkeypatch):
    (tmp_path / "in").write_bytes(parquet([{"text": ["1", "2 3"]}, {"text": None}, {"text": []}]))
    assert texts_of("in") == [["1", "2 3"], None, []]
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'megalite[parquet]'" in failure(capsys, *command("in"))


@pytest.mark.parametrize(
    ("write", "flags", "place"),
    [
        (lambda text: f'{{"text": "1"}}\n{{"text": "{text}"}}\n'.encode(), [], "line 2"),
        (lambda text: f'[{{"text": "1"}},\n{{"text": "{text}"}}]'.encode(), [], "line 2"),
        (lambda text: f"1\n\n{text}".replace(" ", "\n1", 9).encode(), ["--plain-text", "paragraph"], "line 3"),
        (lambda text: parquet([{"text": "1"}, {"text": text}]), [], "row 2"),
    ],
    ids=["lines", "array", "text", "parquet"],
)
def test_the_size_limit_holds_in_every_format(tmp_path, capsys, write, flags, place):
    flags = [*command("in"), *flags, "--max-record-mib", 1]
    (tmp_path / "in").write_bytes(write("1" + " " * (2**20 - 30) + "2"))
    run(*flags)
    (tmp_path / "in").write_bytes(write("1" + " " * 2**20 + "2"))
    assert f"in, {place}: the record is over 1 MiB" in failure(capsys, *flags)


def test_a_pattern_is_read_in_the_order_of_names(tmp_path):
    for number in (3, 1, 4, 2):
        (tmp_path / f"part{number}.jsonl").write_text(f'{{"text": "{number}"}}')
    run(*command("part4.jsonl", "part[1-3].*"))
    assert stored("out_text_document") == [[4], [1], [2], [3]]


def test_an_empty_file_among_others_is_named(tmp_path, capsys):
    (tmp_path / "a").write_bytes(CLEAN)
    (tmp_path / "b").touch()
    run(*command("a", "b"))
    assert "warning: b is empty" in capsys.readouterr().out


def test_empty_and_null_texts_are_counted(tmp_path, capsys):
    (tmp_path / "in").write_text('{"text": ""}\n{"text": null}\n{"text": null}\n{"text": "1"}')
    run(*command("in"), "--append-eod")
    assert "2 documents, 2 tokens; 1 empty; skipped 2 with null text" in capsys.readouterr().out


def test_partitions_deal_documents_as_megatron_does(tmp_path):
    texts = ["0", ["1", "1 1"], "", "3", "4 4", "5", ""]
    (tmp_path / "in").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    run(*command("in"), "--partitions", 3)
    oracle.write("megatron", [[[0]], [[3]], [], [[1], [1, 1]], [[4, 4]], [], [[5]]], 1000)
    assert file_bytes("out_text_document") == file_bytes("megatron")
    run(*command("in"), "--partitions", 3, "--keep-sequential-samples")
    assert stored("out_text_document") == [[0], [1], [1, 1], [3], [4, 4], [5]]
    assert len(snapshot(tmp_path)) == 6


def test_flags_of_no_effect_are_listed(tmp_path, capsys):
    (tmp_path / "in").write_bytes(CLEAN)
    run(*command("in"), "--chunk-size=25", "--dataset-impl", "mmap", "--log-interval", 5, "--keep-newlines")
    assert "no effect here: --chunk-size --log-interval --keep-newlines\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--split-sentences"], "--split-sentences is not supported: GPT trains on whole documents"),
        (["--dataset-impl", "lazy"], "--dataset-impl"),
        (["--json-keys", "text", "text"], "twice"),
        (["--vocab-size", 2**32], "ids below 2**31"),
        (["--append-eos"], "did you mean --append-eod?"),
        (["--input", "absent*"], "--input absent*: no such file"),
        (["--input", "."], "is a folder"),
        (["--output-prefix", "folder/"], "needs a file name"),
        (["--output-prefix", "in/out"], "in: "),
    ],
)
def test_bad_flags_are_refused(tmp_path, capsys, flags, message):
    (tmp_path / "in").write_bytes(CLEAN)
    assert message in failure(capsys, *command("in"), *flags)
    assert list(snapshot(tmp_path)) == ["in"]


BAD = {
    "in, line 201: broken JSON": CLEAN + b'{"text": "1\n' + CLEAN,
    "in, line 201: not UTF-8 (the byte 0xe9)": CLEAN + b'{"text": "\xe9"}',
    "in, line 202: no key 'text'; --json-keys can name 'id', 'body'": CLEAN + b'\n{"id": 1, "body": "2"}',
    "in, line 1: 'text' must be a string or a list of strings, not [1, 2]": b'{"text": [1, 2]}',
    "in, line 1: 'text' holds the lone surrogate '\\ud83d'": b'{"text": "\\ud83d"}',
    "in, line 201: a lone surrogate": (CLEAN.decode() + '{"text": "\ud83d"}').encode("utf-16", "surrogatepass"),
    "in, line 2: 'text' holds the lone surrogate": b'[\n{"text": "\\ud83d 1"}]',
    "in, line 201: each record must be one JSON object": CLEAN + b'[{"text": "1"}]',
    "in, line 1: broken JSON (Expecting value: column 1); for plain text, give --plain-text": b"Call me",
    "in, line 801: broken JSON array (expected ',', found the end)": ARRAY[:-2],
    "in, line 799: broken JSON array (Expecting value)": ARRAY.replace(b'"199 ', b"x"),
    "in, line 799: not UTF-8": ARRAY.replace(b'"199 ', b'"\xe9'),
    "in, line 802: broken JSON array (expected '[', found '{')": ARRAY + CLEAN,
    "in: no key 'text'; --json-keys can name 'id', 'body'": parquet([{"id": 1, "body": "2"}]),
    "in, row 1: 'text' must be a string or a list of strings, not b'1'": parquet([{"text": b"1"}]),
    "in is a damaged or truncated Parquet file": parquet(RECORDS)[:-1],
    "in, line 1: the JSON is nested too deeply": b"[" * 1_000_000,
    "in, line 1: NullTokenizer reads ids from 0 to 999, not '1000'": b'{"text": "1000"}',
    "in is truncated: its compressed": gzip.compress(CLEAN, mtime=0)[:-3],
    "in is truncated": zstd.compress(CLEAN) + zstd.compress(CLEAN)[:-1],
    "in is damaged: CRC": gzip.compress(CLEAN, mtime=0)[:-8] + bytes(8),
    "in is damaged": zstd.compress(CLEAN) + b"not a frame",
    "in begins like UTF-16 text, but is damaged": CLEAN.decode().encode("utf-16")[:-1],
    "in is a tar archive": gzip.compress(tarfile.TarInfo("a.jsonl").tobuf() + CLEAN, mtime=0),
    "in is compressed with bzip2": bz2.compress(CLEAN),
    "found no 'text' to tokenize in in": b"\n",
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_earlier_output_survives(tmp_path, capsys, message):
    (tmp_path / "in").write_bytes(CLEAN)
    run(*command("in"))
    (tmp_path / "in").write_bytes(BAD[message])
    before = snapshot(tmp_path)
    assert f"megalite: error: {message}" in failure(capsys, *command("in"))
    assert snapshot(tmp_path) == before


def test_workers_report_the_first_bad_line(tmp_path, capsys):
    (tmp_path / "in").write_bytes(CLEAN + b"oops\n" * 100)
    assert "in, line 201: broken JSON" in failure(capsys, *command("in"), "--workers", 2)
    assert list(snapshot(tmp_path)) == ["in"]
