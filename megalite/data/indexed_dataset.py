"""Read, write and merge Megatron's indexed datasets.

PREFIX.bin holds token ids back to back. After its header, PREFIX.idx holds these little-endian, unaligned tables:

    int32[sequences]      tokens in each sequence
    int64[sequences]      byte offset of each sequence in the .bin
    int64[documents + 1]  0, then the number of sequences up to the end of each document
    int8[sequences]       in multimodal datasets only, the mode of each sequence

megalite adds PREFIX.megalite.json, the provenance: which tokenizer made the dataset.

Chat data also has PREFIX.megalite.mask. After its header it has a byte for each token of the .bin: 1 if predicting
that token has a loss, and 0 if not.
"""

import errno
import hashlib
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from megalite.config.data import MergeConfig
from megalite.data.open_files import CHUNK, DataFile, FileArray, OpenFiles, in_chunks
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import Report, UserError
from megalite.fs import AtomicWrite

Prefix = str | os.PathLike[str]

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, documents + 1
TOKEN_TYPES = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
PROBES = 16  # stretches of a .bin that enter its fingerprint
PROBE_TOKENS = 1 << 14
MASK_SUFFIX = ".megalite.mask"
MASK_MAGIC = b"LOSSMASK"
MASK_HEADER = struct.Struct("<8sQ")  # magic, version
MASK_VERSION = 1
PROVENANCE_VERSION = 1
PROVENANCE_SUFFIX = ".megalite.json"


def token_type(vocab_size: int) -> np.dtype:
    """Return the dtype that Megatron chooses. Its limit for uint16 lies a little below 2**16."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedDataset:
    """A checked dataset, read from its files on demand. Item i is a read-only array of the tokens of sequence i."""

    def __init__(self, prefix: Prefix, files: OpenFiles | None = None) -> None:
        """Datasets that are open at the same time share `files`."""
        self.prefix = os.fspath(prefix)
        if self.prefix.endswith((".bin", ".idx")) and not os.path.exists(f"{self.prefix}.idx"):
            self.prefix = self.prefix[: -len(".bin")]
        self.idx_path = Path(f"{self.prefix}.idx")
        self.bin_path = Path(f"{self.prefix}.bin")
        self._require_files()
        files = files or OpenFiles()
        self.idx_file = DataFile(self.idx_path, files)
        self.bin_file = DataFile(self.bin_path, files)
        self._open_index()
        self._open_tokens()
        self.files = [self.bin_file, self.idx_file]
        self.loss_mask = self._open_loss_mask(files)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        if not 0 <= sequence < len(self):
            raise IndexError(sequence)
        return self.read([sequence])[0]

    def read(self, sequences: Sequence[int], start: int = 0, stop: int | None = None) -> list[np.ndarray]:
        """Return the tokens of each sequence. Those of the first begin at `start`; those of the last end at `stop`."""
        return self.tokens.gather(self._spans(sequences, start, stop))

    def read_loss_mask(self, sequences: Sequence[int], start: int = 0, stop: int | None = None) -> list[np.ndarray]:
        """Return a bool for each token that `read` gives."""
        assert self.loss_mask is not None
        return [values != 0 for values in self.loss_mask.gather(self._spans(sequences, start, stop))]

    def _spans(self, sequences: Sequence[int], start: int, stop: int | None) -> list[tuple[int, int]]:
        count = len(self)
        width = self.dtype.itemsize
        spans = []
        # The sequences lie back to back, so each ends where the next begins.
        for offsets in self.offsets.gather([(sequence, min(sequence + 2, count)) for sequence in sequences]):
            begin, *following = offsets.tolist()
            end = following[0] if following else self.bin_file.size
            spans.append((begin // width, end // width))
        if stop is not None:  # first, since both cuts may fall in the same sequence
            spans[-1] = (spans[-1][0], min(spans[-1][0] + stop, spans[-1][1]))
        spans[0] = (spans[0][0] + start, spans[0][1])
        return spans

    @cached_property
    def fingerprint(self) -> str:
        """Hash every length and evenly spread tokens. Checkpoints store the result, so this cannot change."""
        digest = hashlib.sha256()
        for lengths in in_chunks(self.lengths):
            digest.update(lengths.data)
        step = max(len(self.tokens) // PROBES, PROBE_TOKENS)
        for start in range(0, len(self.tokens), step):
            digest.update(self.tokens[start : start + PROBE_TOKENS].astype("<i8").data)
            if self.loss_mask is not None:
                digest.update(self.loss_mask[start : start + PROBE_TOKENS].data)
        return digest.hexdigest()[:24]

    @cached_property
    def document_bounds(self) -> np.ndarray:
        """Document d is the sequences from bounds[d] up to bounds[d + 1].

        Each sequence that a stale table leaves out is a document, as it is to training, which needs no table.
        """
        table = self._document_table
        if table is None:
            raise UserError(f"{self.idx_path} is damaged: its documents name sequences that it does not have")
        return np.append(table, np.arange(table[-1] + 1, len(self) + 1))

    def stale_table_warnings(self) -> Iterator[str]:
        table = self._document_table
        if table is not None and table[-1] < len(self):
            yield (
                f"warning: the document table of {self.idx_path} is stale, as after a merge by GPT-NeoX or NeMo; "
                f"each of the {len(self) - table[-1]:,} sequences that it does not place counts as a document"
            )

    def locate(self, sequence: int) -> str:
        """Name the file and the document that hold a sequence."""
        if self._document_table is None:
            return f"{self.bin_path}, sequence {sequence}"
        document = np.searchsorted(self.document_bounds, sequence, side="right") - 1
        return f"{self.bin_path}, document {document}"

    @cached_property
    def _document_table(self) -> np.ndarray | None:
        """Return the stored bounds, which may stop short of the last sequence, or None if they are damaged."""
        stored = self._stored_bounds[:]
        if stored.size and (stored.min() < 0 or stored.max() > len(self)):
            return None
        if not stored.size or stored[0] != 0 or (stored[1:] < stored[:-1]).any():  # as when tables are joined unshifted
            return np.zeros(1, np.int64)
        return stored

    def _require_files(self) -> None:
        missing = [str(path) for path in (self.bin_path, self.idx_path) if not path.is_file()]
        if not missing:
            return
        # People give the folder, or --output-prefix without the _text_document that preprocessing adds.
        given = Path(self.prefix)
        if given.is_dir():
            nearby = list(given.glob("*.idx"))
        else:
            nearby = [path for path in given.parent.glob("*.idx") if path.name.startswith(f"{given.name}_")]
        hint = f"; did you mean {min(nearby).with_suffix('')}?" if nearby else ""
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

    def _open_loss_mask(self, files: OpenFiles) -> FileArray | None:
        path = Path(self.prefix + MASK_SUFFIX)
        if not path.is_file():
            return None
        file = DataFile(path, files)
        (header,) = file.read([(0, min(MASK_HEADER.size, file.size))])
        if len(header) < MASK_HEADER.size or not header.startswith(MASK_MAGIC):
            raise UserError(f"{path} is damaged: it is not a loss mask")
        _, version = MASK_HEADER.unpack(header)
        if version > MASK_VERSION:
            raise UserError(f"{path} has format version {version}; it needs a newer megalite")
        size = file.size - MASK_HEADER.size
        if size != len(self.tokens):
            raise UserError(
                f"{path} is truncated or stale: it covers {size:,} tokens, and the .bin has {len(self.tokens):,}"
            )
        self.files.append(file)
        return FileArray(file, np.dtype("u1"), size, MASK_HEADER.size)


def _read_header(path: Path, header: bytes) -> tuple[np.dtype, int, int]:
    """Return the token dtype, the number of sequences and the length of the document table."""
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
    """Return the byte at which each of some consecutive sequences begins, and that at which the last one ends."""
    sizes = lengths.astype("<i8") * dtype.itemsize
    ends = start + np.cumsum(sizes)
    return ends - sizes, int(ends[-1])


class DatasetWriter:
    """Streams documents to disk, with the tables in temporary files so that memory stays flat. See `open_writers`."""

    def __init__(self, prefix: Prefix, dtype: np.dtype, staging: AtomicWrite, scratch: ExitStack, masked: bool) -> None:
        self.prefix = os.fspath(prefix)
        self.dtype = dtype
        self.tokens = self.sequences = self.documents = 0
        self._bin = staging.create(Path(f"{self.prefix}.bin"))
        self._idx = staging.create(Path(f"{self.prefix}.idx"))
        self._mask = staging.create(Path(self.prefix + MASK_SUFFIX)) if masked else None
        if self._mask:
            self._mask.write(MASK_HEADER.pack(MASK_MAGIC, MASK_VERSION))
        folder = Path(f"{self.prefix}.idx").parent
        tables = [scratch.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3)]  # noqa: SIM115
        self._lengths, self._bounds, self._modes = tables

    def add(
        self,
        tokens: ArrayLike | FileArray,
        lengths: ArrayLike,
        document_sizes: ArrayLike,
        modes: ArrayLike = (),
        loss_mask: np.ndarray | FileArray | None = None,
    ) -> None:
        """Append documents, given their tokens, the tokens in each sequence and the sequences in each document.

        In a dataset with a loss mask, every token has a loss unless `loss_mask` says otherwise.
        """
        if not isinstance(tokens, FileArray):
            tokens = np.asarray(tokens)
        lengths = np.asarray(lengths)
        document_sizes = np.asarray(document_sizes)
        for chunk in in_chunks(tokens):
            self._bin.write(self._narrow(chunk, self.dtype, "token id").data)
        if self._mask:
            for chunk in in_chunks(np.broadcast_to(np.uint8(1), len(tokens)) if loss_mask is None else loss_mask):
                self._mask.write(chunk.tobytes())
        self._lengths.write(self._narrow(lengths, np.dtype("<i4"), "sequence length").data)
        self._bounds.write((self.sequences + np.cumsum(document_sizes, dtype="<i8")).data)
        self._modes.write(np.asarray(modes, np.int8).tobytes())
        self.tokens += len(tokens)
        self.sequences += len(lengths)
        self.documents += len(document_sizes)

    def summary(self) -> str:
        suffixes = f".bin, .idx and {MASK_SUFFIX}" if self._mask else ".bin and .idx"
        return f"wrote {self.prefix}{suffixes}: {self.documents:,} documents, {self.tokens:,} tokens"

    def _narrow(self, values: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
        narrow = np.ascontiguousarray(values, dtype)
        if values.dtype != dtype and not np.array_equal(narrow, values):
            wrapped = values[narrow != values][0]
            raise UserError(f"cannot write {self.prefix}: {what} {wrapped} does not fit in {dtype.name}")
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
def open_writers(prefixes: Sequence[Prefix], dtype: np.dtype, *, masked: bool = False) -> Iterator[list[DatasetWriter]]:
    """Write datasets that appear together when the block ends. After an error, earlier files are as they were."""
    try:
        with AtomicWrite() as staging, ExitStack() as scratch:
            writers = [DatasetWriter(prefix, dtype, staging, scratch, masked) for prefix in prefixes]
            yield writers
            for writer in writers:
                writer._write_index()
        if not masked:
            for prefix in prefixes:
                Path(os.fspath(prefix) + MASK_SUFFIX).unlink(missing_ok=True)  # that of the dataset which was replaced
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # these come without a file name
            raise
        raise UserError(f"cannot write {prefixes[0]}: {error.strerror}") from None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The tokenizer that made a dataset, and the special tokens put around each text. The fields are stored."""

    tokenizer: str  # its name, for messages
    identity: str
    vocab_size: int
    end_id: int | None
    # These two are None where merged datasets disagreed.
    added_ids: list[int] | None  # what the tokenizer itself adds to every text, such as BOS
    append_eod: bool | None

    @classmethod
    def of(cls, tokenizer: Tokenizer, append_eod: bool) -> "Provenance":
        return cls(
            tokenizer=tokenizer.name,
            identity=tokenizer.identity,
            vocab_size=tokenizer.vocab_size,
            end_id=tokenizer.end_id,
            added_ids=tokenizer.encode(""),
            append_eod=append_eod,
        )

    @property
    def description(self) -> str:
        return f"{self.tokenizer}, with {self.vocab_size:,} ids, end token {self.end_id} and hash {self.identity[:8]}"

    @property
    def markers(self) -> str:
        if self.added_ids is None or self.append_eod is None:
            return "markers that differ among its parts"
        added = f"the ids {self.added_ids}" if self.added_ids else "nothing"
        return f"{added} added by the tokenizer, and {'an' if self.append_eod else 'no'} end token appended"


def write_provenance(prefix: Prefix, provenance: Provenance) -> None:
    """Call this once the dataset is in place. Until then an older record has another fingerprint, and is ignored."""
    dataset = IndexedDataset(prefix)
    content = {"version": PROVENANCE_VERSION, "content": dataset.fingerprint, **asdict(provenance)}
    with AtomicWrite() as staging:
        file = staging.create(Path(dataset.prefix + PROVENANCE_SUFFIX))
        file.write(json.dumps(content, indent=1).encode() + b"\n")


def read_provenance(dataset: IndexedDataset) -> Provenance | None:
    """Return None if there is no record, if it is not understood, or if the dataset was written again without one."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        content = json.loads(Path(dataset.prefix + PROVENANCE_SUFFIX).read_bytes())
        version = content.pop("version")
        fingerprint = content.pop("content")
        if version == PROVENANCE_VERSION and fingerprint == dataset.fingerprint:
            return Provenance(**content)
    return None


def merge_datasets(config: MergeConfig, report: Report) -> None:
    """Join the datasets of a folder, byte for byte as Megatron's tools/merge_datasets.py does."""
    prefixes = _find_prefixes(Path(config.input), Path(config.output_prefix))
    # There may be thousands of inputs, so they are opened one at a time: here to check them, and below to copy them.
    dtypes = set()
    records = {}
    masked = False
    for dataset in map(IndexedDataset, prefixes):
        has_sequences = dataset.document_bounds[-1] > 0
        if has_sequences and config.multimodal != (dataset.modes is not None):
            fix = "is not multimodal; leave out" if config.multimodal else "is multimodal; add"
            raise UserError(f"{dataset.prefix} {fix} --multimodal")
        dtypes.add(dataset.dtype)
        masked |= dataset.loss_mask is not None
        records[dataset.prefix] = read_provenance(dataset)
    dtype = reduce(np.promote_types, dtypes)
    provenance = _merged_provenance(records, config.allow_tokenizer_mismatch)

    with open_writers([config.output_prefix], dtype, masked=masked) as (writer,):
        for dataset in map(IndexedDataset, tqdm(prefixes, desc="merging", unit="dataset", delay=0.5)):
            modes = () if dataset.modes is None else dataset.modes[:]
            writer.add(dataset.tokens, dataset.lengths[:], np.diff(dataset.document_bounds), modes, dataset.loss_mask)
            for warning in dataset.stale_table_warnings():
                report(warning)
    if provenance:
        write_provenance(writer.prefix, provenance)
    report(f"{writer.summary()} of type {dtype.name}, from {len(prefixes):,} datasets")


def _find_prefixes(folder: Path, output: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"--input {folder} is not a folder")
    names = sorted({path.stem for path in folder.iterdir() if path.suffix in (".bin", ".idx") and not path.is_dir()})
    if output.name in names and output.parent.resolve() == folder.resolve():
        # It is either an input, which would be lost, or an earlier merge, whose documents would be doubled.
        raise UserError(f"{output} is among the datasets in {folder}; remove it or choose another --output-prefix")
    if not names:
        raise UserError(f"--input {folder} holds no .bin and .idx files")
    return [folder / name for name in names]


def _merged_provenance(records: dict[str, Provenance | None], allow_mismatch: bool) -> Provenance | None:
    """Return what holds for all the inputs, given the record of each by its prefix."""
    examples = {record.identity: f"{prefix} by {record.tokenizer}" for prefix, record in records.items() if record}
    if len(examples) > 1 and not allow_mismatch:
        raise UserError(
            f"the datasets were made by different tokenizers ({', '.join(examples.values())}); "
            "preprocess them with one, or add --allow-tokenizer-mismatch"
        )
    known = [record for record in records.values() if record]
    if len(examples) > 1 or len(known) < len(records):
        return None
    if len({record.markers for record in known}) > 1:
        return replace(known[0], added_ids=None, append_eod=None)
    return known[0]
