"""Streaming readers for JSON Lines, JSON arrays, Parquet and plain text. Each yields batches of numbered records."""

import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from megalite.config.data import PreprocessConfig
from megalite.data.preprocess.workers import JSON_TOO_COMPLEX, Batch, missing_key_message
from megalite.data.tokenizer.base import error_summary
from megalite.errors import Report, UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BATCH_CHARS = 1 << 18  # at most 1 MiB of UTF-8, so a line within one read is under any --max-record-mib
BATCH_RECORDS = 1 << 12
PARQUET_ROWS = 64  # decoded at a time; few, since each may be a book

PARQUET_MAGIC = b"PAR1"
GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGIC = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, or the skippable frame that pzstd starts with
_UNSUPPORTED_MAGIC = {
    rb"PK\x03\x04": "a zip archive",
    rb"BZh\d1AY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive",
}
_TEXT_SUFFIX = re.compile(r"(?i)\.(txt|text|md)(\.gz|\.zstd?)?$")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_NOT_JSON_SPACE = re.compile(r"[^ \t\n\ufeff]")

_Record = tuple[int, Any, int]  # line or row number, record, size


def read_batches(file: io.BufferedReader, path: str, config: PreprocessConfig, report: Report) -> Iterator[Batch]:
    """Choose the reader for a file, from its first bytes, its name and --plain-text."""
    keys = config.json_keys
    limit = config.max_record_mib << 20
    if file.peek(4).startswith(PARQUET_MAGIC):
        return _batched(_read_parquet(file, path, keys, ["tools"] if config.chat else []), f"{path}, row", limit)

    location = f"{path}, line"
    chunks = _read_text(file, path)
    start = next(chunks, b"")
    chunks = itertools.chain([start], chunks)
    if config.plain_text or (_TEXT_SUFFIX.search(path) and not (config.chat or _JSON_START.match(start))):
        if len(keys) > 1:
            raise UserError(f"{path} is plain text, which has one field; give --json-keys one name for the output")
        if not config.plain_text:
            report("reading plain text as one document a line; --plain-text paragraph or file keeps lines together")
        lines = itertools.chain.from_iterable(_read_lines(chunks, location, limit))
        documents = _read_plain_text(lines, config.plain_text or "line", keys[0], location, limit)
        return _batched(documents, location, limit)
    if start.lstrip().startswith(b"["):
        return _batched(_JsonArrayReader(chunks, location, limit), location, limit)
    return _read_lines(chunks, location, limit)


def _read_text(file: io.BufferedReader, path: str) -> Iterator[bytes]:
    """Yield a file's text as chunks of valid UTF-8 with LF line ends, whatever its compression and encoding."""
    try:
        stream = _decompress(file, path)
        start = stream.peek(512)
        for magic, kind in _UNSUPPORTED_MAGIC.items():
            if re.match(magic, start):
                raise UserError(f"{path} is {kind}; unpack it, or compress it with gzip or zstd")
        encoding = json.detect_encoding(start)
        # Invalid input is decoded to surrogates and refused below, where its line is known.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        text = io.TextIOWrapper(stream, encoding, errors)
        line = 1
        for chunk in iter(lambda: text.read(BATCH_CHARS), ""):
            data = chunk.encode()  # fails on a surrogate
            line += data.count(b"\n")
            yield data
        text.detach()  # or it would close the file
    except UnicodeEncodeError as error:
        line += chunk.count("\n", 0, error.start)
        if errors == "surrogatepass":
            raise UserError(f"{path}, line {line}: a lone surrogate, which is no character") from None
        byte = chunk[error.start].encode(errors=errors).hex()
        fix = "convert the file, as with `iconv -f WINDOWS-1252 -t UTF-8`"
        raise UserError(f"{path}, line {line}: not UTF-8 (the byte 0x{byte}); {fix}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{path} begins like {encoding.upper()} text, but is damaged: {error.reason}") from None
    except EOFError:
        raise UserError(f"{path} is truncated: its compressed data stops before the end") from None
    except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def _decompress(file: io.BufferedReader, path: str) -> Any:
    """Return the decompressed stream. The content decides, since unpacked downloads often keep their suffix."""
    start = file.peek(4)
    if not start and path.endswith((".gz", ".zst", ".zstd")):
        raise EOFError
    if start.startswith(ZSTD_MAGIC):
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long=31`
    if start.startswith(GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file)
    return file


def _read_lines(chunks: Iterator[bytes], location: str, limit: int) -> Iterator[Batch]:
    """Yield the complete lines of each chunk as a batch. The workers split and parse them."""
    number = 1
    open_line = bytearray()  # the line that no chunk has ended yet
    for chunk in chunks:
        lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            _check_size(len(open_line) + chunk.index(b"\n"), limit, location, number)
            numbers = range(number, number + chunk.count(b"\n"))
            yield Batch(location, numbers, b"".join([open_line, lines]))
            number = numbers.stop
            open_line.clear()
        open_line += rest
        _check_size(len(open_line), limit, location, number)
    if open_line:
        yield Batch(location, [number], bytes(open_line))


def _read_plain_text(
    lines: Iterable[tuple[int, str]], unit: str, key: str, location: str, limit: int
) -> Iterator[_Record]:
    """Yield each line, each paragraph or the whole file. No document begins or ends with a blank line."""
    document: list[str] = []
    first_number = size = 0
    for number, line in lines:
        if "\0" in line:
            raise UserError(f"{location} {number}: a zero byte, so this is not plain text in UTF-8")
        line = line.removeprefix("\ufeff")
        blank = not line or line.isspace()
        if document and (unit == "line" or (blank and unit == "paragraph")):
            yield first_number, {key: "\n".join(document)}, size
            document = []
        if document:
            size += 1 + len(line.encode())
        elif blank:
            continue
        else:
            first_number = number
            size = len(line.encode())
        _check_size(size, limit, location, first_number)
        document.append(line)
    while document and not document[-1].strip():
        document.pop()
    if document:
        yield first_number, {key: "\n".join(document)}, size


class _JsonArrayReader:
    """Streams the items of a JSON array, or of several that `cat` has joined, through `JSONDecoder.raw_decode`.

    ijson would not read the same files: it refuses NaN, and its fast backend turns a lone surrogate into "?".
    """

    def __init__(self, chunks: Iterator[bytes], location: str, limit: int) -> None:
        self._chunks = chunks
        self._location = location
        self._limit = limit
        self._decoder = json.JSONDecoder()
        self._text = ""  # a window on the file
        self._position = 0
        self._line = 1  # of `_text[_position]`

    def __iter__(self) -> Iterator[_Record]:
        while self._peek():
            self._expect("[")
            while self._peek() != "]":
                yield self._read_item()
                if self._peek() != "]":
                    self._expect(",")
            self._expect("]")

    def _peek(self) -> str:
        """Skip white space. Return the next character, or "" at the end of the file."""
        while not (match := _NOT_JSON_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def _expect(self, character: str) -> None:
        found = self._peek()
        if found != character:
            raise self._error(
                f"broken JSON array (expected {character!r}, found {repr(found) if found else 'the end'})"
            )
        self._position += 1

    def _read_item(self) -> _Record:
        while True:
            try:
                item, end = self._decoder.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                # The item may go on past the window: in a string, or in another token, which has at most 12 characters.
                at_window_end = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 12
                if not (at_window_end and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(f"broken JSON array ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError):
                raise self._error(JSON_TOO_COMPLEX) from None
        record = (self._line, item, end - self._position)
        self._advance(end)
        return record

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop what is parsed and double the rest, which keeps retries linear. Return False at the end of the file."""
        rest = self._text[self._position :]
        _check_size(len(rest), self._limit, self._location, self._line)
        wanted = min(len(rest), self._limit - len(rest))
        more = b"".join(itertools.islice(self._chunks, 1 + wanted // BATCH_CHARS))
        if more:
            self._text = rest + more.decode()
            self._position = 0
        return bool(more)

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._location} {self._line}: {problem}")


def _read_parquet(
    file: io.BufferedReader, path: str, keys: Sequence[str], optional: Sequence[str]
) -> Iterator[_Record]:
    """Yield the columns `keys` of each row, and those of `optional` that there are. Rows are counted from 1."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} is a Parquet file, which needs pyarrow: pip install 'megalite[parquet]'") from None
    if not file.seekable():
        raise UserError(f"{path} is Parquet, which cannot be read from a pipe; give the file itself")
    try:
        # With a buffer it streams a column. Without one it would load the column of a whole row group.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        for key in keys:
            if key not in table.schema_arrow.names:
                raise UserError(f"{path}: {missing_key_message(key, table.schema_arrow.names)}")
        columns = [*keys, *(name for name in optional if name in table.schema_arrow.names)]
        batches = table.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield number, row, _text_length(list(row.values()))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is a damaged or truncated Parquet file: {error_summary(error)}") from None


def _text_length(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_text_length, value))
    return len(value) if isinstance(value, str) else 1


def _batched(records: Iterable[_Record], location: str, limit: int) -> Iterator[Batch]:
    numbers, batch = [], []
    batch_size = 0
    for number, record, size in records:
        _check_size(size, limit, location, number)
        numbers.append(number)
        batch.append(record)
        batch_size += size
        if batch_size >= BATCH_CHARS or len(batch) >= BATCH_RECORDS:
            yield Batch(location, numbers, batch)
            numbers, batch = [], []
            batch_size = 0
    if batch:
        yield Batch(location, numbers, batch)


def _check_size(size: int, limit: int, location: str, number: int) -> None:
    if size > limit:
        fix = "split it, or raise --max-record-mib"
        raise UserError(f"{location} {number}: the record is over {limit >> 20} MiB; {fix}")
