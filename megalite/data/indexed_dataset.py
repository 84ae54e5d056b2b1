"""Megatron's dataset format: token ids back to back in PREFIX.bin, and where each sequence lies in PREFIX.idx.

After its header, the .idx holds these little-endian, unaligned tables:

    int32[sequences]      tokens in each sequence
    int64[sequences]      byte offset of each sequence in the .bin
    int64[documents + 1]  0, then the number of sequences up to the end of each document
    int8[sequences]       in multimodal datasets only, the mode of each sequence
"""

import errno
import hashlib
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megalite.data.open_files import CHUNK, DataFile, FileArray, OpenFiles, in_chunks
from megalite.errors import UserError
from megalite.fs import Staging

Prefix = str | os.PathLike[str]

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
TOKEN_TYPES = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
PROBES, PROBE_TOKENS = 16, 1 << 14  # the stretches of a .bin that enter its fingerprint


def token_type(vocab_size: int) -> np.dtype:
    """Megatron's choice of width, whose limit lies a little below 2**16."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class _DocumentTable(NamedTuple):
    bounds: np.ndarray
    unplaced: int  # sequences at the end that the stored table left out


class IndexedDataset:
    """A checked dataset, read from its files on demand. Item i is a read-only array of the tokens of sequence i."""

    def __init__(self, prefix: Prefix, files: OpenFiles | None = None) -> None:
        """Datasets that are open at the same time share `files`."""
        self.prefix = os.fspath(prefix)
        if self.prefix.endswith((".bin", ".idx")) and not os.path.exists(f"{self.prefix}.idx"):
            self.prefix = self.prefix[: -len(".bin")]
        self.idx_path, self.bin_path = Path(f"{self.prefix}.idx"), Path(f"{self.prefix}.bin")
        self._require_files()
        files = files or OpenFiles()
        self.idx_file = DataFile(self.idx_path, files)
        self.bin_file = DataFile(self.bin_path, files)
        self._open_index()
        self._open_tokens()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        if not 0 <= sequence < len(self):
            raise IndexError(sequence)
        return self.read([sequence])[0]

    def read(self, sequences: Sequence[int], start: int = 0, stop: int | None = None) -> list[np.ndarray]:
        """The tokens of some sequences: of the first from `start` on, and of the last up to `stop`."""
        count, width = len(self), self.dtype.itemsize
        spans = []
        # The sequences lie back to back, so each ends where the next begins.
        for offsets in self.offsets.gather([(sequence, min(sequence + 2, count)) for sequence in sequences]):
            begin, *following = offsets.tolist()
            end = following[0] if following else self.bin_file.size
            spans.append((begin // width, end // width))
        if stop is not None:  # first, since both cuts may fall in the same sequence
            spans[-1] = (spans[-1][0], min(spans[-1][0] + stop, spans[-1][1]))
        spans[0] = (spans[0][0] + start, spans[0][1])
        return self.tokens.gather(spans)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every length and of evenly spread tokens. Checkpoints store it, so its definition cannot change."""
        digest = hashlib.sha256()
        for lengths in in_chunks(self.lengths):
            digest.update(lengths.data)
        step = max(len(self.tokens) // PROBES, PROBE_TOKENS)
        for start in range(0, len(self.tokens), step):
            digest.update(self.tokens[start : start + PROBE_TOKENS].astype("<i8").data)
        return digest.hexdigest()[:24]

    @property
    def document_bounds(self) -> np.ndarray:
        """Document d is the sequences from bounds[d] up to bounds[d + 1].

        Each sequence that a stale table does not place is a document, as it is to training, which needs no table.
        """
        if self._document_table is None:
            raise UserError(f"{self.idx_path} is damaged: its documents name sequences that it does not have")
        return self._document_table.bounds

    @property
    def stale_table_note(self) -> str | None:
        if self._document_table is None or not self._document_table.unplaced:
            return None
        return (
            f"the document table of {self.idx_path} is stale, as after a merge by GPT-NeoX or NeMo; "
            f"each of the {self._document_table.unplaced:,} sequences that it does not place counts as a document"
        )

    def locate(self, sequence: int) -> str:
        """Name the file and the document that hold a sequence."""
        if self._document_table is None:
            return f"{self.bin_path}, sequence {sequence}"
        return f"{self.bin_path}, document {np.searchsorted(self.document_bounds, sequence, side='right') - 1}"

    @cached_property
    def _document_table(self) -> _DocumentTable | None:
        """None if it is damaged."""
        stored = self._stored_bounds[:]
        if stored.size and (stored.min() < 0 or stored.max() > len(self)):
            return None
        if not stored.size or stored[0] != 0 or (stored[1:] < stored[:-1]).any():  # as when tables are joined unshifted
            stored = np.zeros(1, np.int64)
        placed = int(stored[-1])
        return _DocumentTable(np.append(stored, np.arange(placed + 1, len(self) + 1)), len(self) - placed)

    def _require_files(self) -> None:
        missing = [str(path) for path in (self.bin_path, self.idx_path) if not path.is_file()]
        if missing:
            # People give the folder, or --output-prefix without the _text_document that preprocessing adds.
            given = Path(self.prefix)
            folder, start = (given, "") if given.is_dir() else (given.parent, given.name + "_")
            nearby = sorted(path for path in folder.glob("*.idx") if path.name.startswith(start))
            hint = f"; did you mean {nearby[0].with_suffix('')}?" if nearby else ""
            raise UserError(f"cannot find {' and '.join(missing)}{hint}")

    def _open_index(self) -> None:
        file = self.idx_file
        (header,) = file.read([(0, min(HEADER.size, file.size))])
        self.dtype, sequences, bounds = _read_header(self.idx_path, header)
        size = HEADER.size + 12 * sequences + 8 * bounds
        if file.size not in (size, size + sequences):
            fault = "truncated" if file.size < size else "damaged"
            raise UserError(f"{self.idx_path} is {fault}: it has {file.size:,} bytes, and its header implies {size:,}")
        self.lengths = FileArray(file, np.dtype("<i4"), sequences, HEADER.size)
        self.offsets = FileArray(file, np.dtype("<i8"), sequences, HEADER.size + 4 * sequences)
        self._stored_bounds = FileArray(file, np.dtype("<i8"), bounds, HEADER.size + 12 * sequences)
        self.modes = FileArray(file, np.dtype("i1"), sequences, size) if file.size == size + sequences else None

    def _open_tokens(self) -> None:
        size = 0
        for lengths, stored_offsets in zip(in_chunks(self.lengths), in_chunks(self.offsets), strict=True):
            offsets, size = _byte_offsets(lengths, self.dtype, size)
            if lengths.min() < 0 or not np.array_equal(offsets, stored_offsets):
                raise UserError(f"{self.idx_path} is damaged: its lengths and offsets disagree")
        file = self.bin_file
        if file.size != size:
            fault = "is truncated" if file.size < size else "belongs to another index"
            raise UserError(f"{self.bin_path} {fault}: it has {file.size:,} bytes, and its .idx describes {size:,}")
        self.tokens = FileArray(file, self.dtype, size // self.dtype.itemsize)


def _read_header(path: Path, header: bytes) -> tuple[np.dtype, int, int]:
    if header.startswith(b"TNTIDX"):
        raise UserError(f"{path} has the old TNTIDX format (--dataset-impl lazy or cached); preprocess the text again")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise UserError(f"{path} is not the index of a Megatron dataset")
    if len(header) < HEADER.size:
        raise UserError(f"{path} is truncated: it has only {len(header)} bytes")
    _, version, code, sequences, bounds = HEADER.unpack(header)
    if version != 1:
        raise UserError(f"{path} has format version {version}, and only version 1 is known")
    if code not in TOKEN_TYPES:
        raise UserError(f"{path} does not describe integer token ids (its type code is {code})")
    return TOKEN_TYPES[code], sequences, bounds


def _byte_offsets(lengths: np.ndarray, dtype: np.dtype, start: int) -> tuple[np.ndarray, int]:
    """Where each of some consecutive sequences begins, and where the last one ends."""
    sizes = lengths.astype("<i8") * dtype.itemsize
    ends = start + np.cumsum(sizes)
    return ends - sizes, int(ends[-1])


class DatasetWriter:
    """Streams documents to disk; the tables wait in nameless files, so memory stays flat. See `open_writers`."""

    def __init__(self, prefix: Prefix, dtype: np.dtype, staging: Staging, scratch: ExitStack) -> None:
        self.prefix, self.dtype = os.fspath(prefix), dtype
        self.tokens = self.sequences = self.documents = 0
        self._bin, self._idx = (staging.create(Path(self.prefix + suffix)) for suffix in (".bin", ".idx"))
        self._lengths, self._bounds, self._modes = (
            scratch.enter_context(tempfile.TemporaryFile(dir=Path(f"{self.prefix}.idx").parent))  # noqa: SIM115
            for _ in range(3)
        )

    def add(
        self, tokens: ArrayLike | FileArray, lengths: ArrayLike, document_sizes: ArrayLike, modes: ArrayLike = ()
    ) -> None:
        """Append documents, given their tokens, the tokens in each sequence and the sequences in each document."""
        if not isinstance(tokens, FileArray):
            tokens = np.asarray(tokens)
        lengths, document_sizes = np.asarray(lengths), np.asarray(document_sizes)
        for chunk in in_chunks(tokens):
            self._bin.write(self._narrow(chunk, self.dtype, "token id").data)
        self._lengths.write(self._narrow(lengths, np.dtype("<i4"), "sequence length").data)
        self._bounds.write((self.sequences + np.cumsum(document_sizes, dtype="<i8")).data)
        self._modes.write(np.asarray(modes, np.int8).tobytes())
        self.tokens += len(tokens)
        self.sequences += len(lengths)
        self.documents += len(document_sizes)

    def summary(self) -> str:
        return f"wrote {self.prefix}.bin and .idx: {self.documents:,} documents, {self.tokens:,} tokens"

    def _narrow(self, values: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
        narrow = np.ascontiguousarray(values, dtype)
        if values.dtype != dtype and (changed := values[narrow != values]).size:
            raise UserError(f"cannot write {self.prefix}: {what} {changed[0]} does not fit in {dtype.name}")
        return narrow

    def _write_index(self) -> None:
        code = next(code for code, dtype in TOKEN_TYPES.items() if dtype == self.dtype)
        self._idx.write(HEADER.pack(MAGIC, 1, code, self.sequences, self.documents + 1))
        self._lengths.seek(0)
        shutil.copyfileobj(self._lengths, self._idx)
        self._lengths.seek(0)
        end = 0
        while chunk := self._lengths.read(4 * CHUNK):
            offsets, end = _byte_offsets(np.frombuffer(chunk, "<i4"), self.dtype, end)
            self._idx.write(offsets.data)
        self._idx.write(bytes(8))  # the document table's leading 0
        for table in (self._bounds, self._modes):
            table.seek(0)
            shutil.copyfileobj(table, self._idx)


@contextmanager
def open_writers(prefixes: Sequence[Prefix], dtype: np.dtype) -> Iterator[list[DatasetWriter]]:
    """Write datasets that appear together when the block ends. After an error, earlier files are as they were."""
    try:
        with Staging() as staging, ExitStack() as scratch:
            writers = [DatasetWriter(prefix, dtype, staging, scratch) for prefix in prefixes]
            yield writers
            for writer in writers:
                writer._write_index()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # these come without a file name
            raise
        raise UserError(f"cannot write {prefixes[0]}: {error.strerror}") from None


def write_dataset(prefix: Prefix, documents: Iterable[Sequence[int] | np.ndarray], vocab_size: int) -> None:
    """Write each document as one sequence."""
    with open_writers([prefix], token_type(vocab_size)) as (writer,):
        for document in documents:
            writer.add(document, [len(document)], [1])
