"""Open and check the corpora that the data flags name, and divide them into the train, validation and test splits."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from megalite.config.data import DEFAULT_SPLIT, PER_SPLIT_PATHS, DataConfig, parse_blend, parse_split
from megalite.config.flags import flag_name, refuse
from megalite.data.gpt_dataset import Corpus, MockCorpus, count_samples, first_invalid_token, invalid_token_error
from megalite.data.index_cache import Arrays, BuildProgress, CacheEntry, IndexCache, entry_name
from megalite.data.indexed_dataset import IndexedDataset, Provenance, read_provenance
from megalite.data.open_files import DataFile, OpenFiles, evenly_spread, in_chunks
from megalite.data.tokenizer.base import Tokenizer
from megalite.data.tokenizer.megatron import NULL_NAME
from megalite.errors import PeerError, Report, UserError

TRAIN, VALID, TEST = range(3)
CHECKSUM_BYTES = 128 << 20  # checksummed to tell a touch from a write, over all files of a job
SCAN_BYTES = 512 << 20  # scanned for invalid token ids, over all corpora of a job
SCAN_BLOCK_BYTES = 1 << 20


def data_folder(corpus: Corpus) -> Path | None:
    return corpus.bin_path.parent if isinstance(corpus, IndexedDataset) else None


def normalized(weights: Sequence[float] | np.ndarray) -> np.ndarray:
    weights = np.array(weights, np.float64)
    return weights / weights.sum()


@dataclass(frozen=True)
class CorpusSlice:
    """The documents that one corpus gives to one split."""

    corpus: Corpus
    documents: range
    tokens: int

    @property
    def absolute_prefix(self) -> str:
        return os.path.abspath(self.corpus.prefix) if data_folder(self.corpus) else self.corpus.prefix


@dataclass(frozen=True)
class Split:
    """The training, validation or test data: a blend of corpora, or a user's dataset, which has no prefixes."""

    index: int  # TRAIN, VALID or TEST
    config: DataConfig
    num_samples: int  # how many the job asks for, or the length of a user's dataset
    prefixes: Sequence[str] = ()
    weights: Sequence[float] | None = None
    bounds: tuple[float, float] = (0.0, 1.0)  # where --split cuts each corpus, as fractions of its documents
    slices: Sequence[CorpusSlice] = ()  # one for each prefix, after `with_corpora`

    @property
    def name(self) -> str:
        return ("training", "validation", "test")[self.index]

    @property
    def is_user_dataset(self) -> bool:
        return not self.prefixes

    def by_fingerprint(self) -> dict[str, Corpus]:
        return {corpus_slice.corpus.fingerprint: corpus_slice.corpus for corpus_slice in self.slices}

    def samples_per_epoch(self) -> list[int]:
        return [count_samples(corpus_slice.tokens, self.config.seq_length) for corpus_slice in self.slices]

    def shares(self) -> tuple[float, ...]:
        """Return the blend's normalized weights. Without weights, corpora are blended by size."""
        if self.weights is not None:  # normalized twice, as in Megatron: the last bit decides ties
            return tuple(normalized(normalized(self.weights)).tolist())
        if len(self.slices) > 1:
            return tuple(normalized(self.samples_per_epoch()).tolist())
        return (1.0,)

    def with_corpora(self, corpora: Mapping[str, Corpus]) -> "Split":
        """Return the split with its slice of each corpus. `corpora` are keyed by prefix."""
        return replace(self, slices=[self._slice(corpora[prefix]) for prefix in self.prefixes])

    def _slice(self, corpus: Corpus) -> CorpusSlice:
        start, stop = (round(fraction * len(corpus.lengths)) for fraction in self.bounds)
        documents = range(start, stop)
        tokens = sum(int(lengths.sum(dtype=np.int64)) for lengths in in_chunks(corpus.lengths, documents))
        if tokens:
            return CorpusSlice(corpus, documents, tokens)
        if not any(lengths.any() for lengths in in_chunks(corpus.lengths)):
            raise UserError(f"{corpus.prefix} holds no tokens, so it cannot be {self.name} data")
        fix = "raise that share" if self.index == TRAIN else "raise that share, or make it 0"
        raise UserError(
            f"--split {self.config.split or DEFAULT_SPLIT} leaves no {self.name} tokens in {corpus.prefix} "
            f"({len(documents):,} of its {len(corpus.lengths):,} documents); {fix}"
        )


def split_from_flags(config: DataConfig, index: int, num_samples: int) -> Split | None:
    """Return a split without opening its corpora, or None if it is not read or the flags give it no data."""
    if not num_samples:
        return None
    if config.mock_data or config.data_path:
        prefixes, weights = parse_blend(["mock"] if config.mock_data else config.data_path)
        fractions = normalized(parse_split("1,1,1" if config.mock_data else config.split))
        cuts = [0.0, *np.cumsum(fractions).tolist()]
        if cuts[index] < cuts[index + 1]:
            return Split(index, config, num_samples, prefixes, weights, (cuts[index], cuts[index + 1]))
        cause = f"the first share of --split {config.split} is 0"
    else:
        prefixes, weights = parse_blend(getattr(config, PER_SPLIT_PATHS[index]))
        if len(prefixes) == 1:  # as in Megatron; in --data-path, even one weighted corpus is a blend
            weights = None
        if prefixes:
            return Split(index, config, num_samples, prefixes, weights)
        cause = f"give {flag_name(PER_SPLIT_PATHS[index])}"
    if index == TRAIN:
        raise UserError(f"no training data: {cause}")
    return None


def expand_data_args(config: DataConfig) -> DataConfig:
    """Replace --data-args-path or --per-split-data-args-path by the flags that its file stands for."""
    name = "data_args_path" if config.data_args_path else "per_split_data_args_path"
    path = getattr(config, name)
    if not path:
        return config
    try:
        text = Path(path).read_text("utf-8-sig")
        if config.data_args_path:
            config = replace(config, data_args_path=None, data_path=tuple(text.split()))
        else:
            train, valid, test = _per_split_blends(json.loads(text))
            config = replace(config, train_data_path=train, valid_data_path=valid, test_data_path=test)
            config = replace(config, per_split_data_args_path=None)
    except (OSError, ValueError) as error:
        raise UserError(f"{flag_name(name)} {path}: {getattr(error, 'strerror', error)}") from None
    refuse([f"{flag_name(name)} {path}: {problem}" for problem in config.problems()])
    return config


def _per_split_blends(content: object) -> list[tuple[str, ...]]:
    keys = ("train", "valid", "test")
    if not isinstance(content, dict) or not all(
        key in keys and isinstance(blend, str | list | None) for key, blend in content.items()
    ):
        raise ValueError("expected a JSON object with a string or a list under each of train, valid and test")
    blends = [content.get(key) or () for key in keys]
    return [tuple(blend.split() if isinstance(blend, str) else map(str, blend)) for blend in blends]


class Corpora:
    """The open corpora of a job, their index cache, and the three splits."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        sizes: Sequence[int],  # the samples of each split; 0 leaves it unopened
        vocab_size: int,
        report: Report,
        *,
        dry: bool = False,  # nothing is written, and less is scanned
        progress: BuildProgress | None = None,
    ) -> None:
        refuse(list(config.problems()))
        if max(sizes) >= 2**62:
            raise UserError(f"{max(sizes):,} samples are more than an index can hold; shorten the run")
        self.config = expand_data_args(config)
        self.tokenizer = tokenizer
        self.report = report
        self.cache = IndexCache(config.data_cache_path, report, read_only=dry, progress=progress)
        splits = [split_from_flags(self.config, index, size) for index, size in enumerate(sizes)]
        prefixes = list(dict.fromkeys(prefix for split in splits if split for prefix in split.prefixes))
        self.open_files = OpenFiles(2 * len(prefixes), self.cache.progress.tick)
        self.files: list[DataFile] = []
        self.by_prefix: Mapping[str, Corpus]
        if config.mock_data:
            self.by_prefix = {"mock": MockCorpus(tokenizer.vocab_size, tokenizer.eod)}
        else:
            self.by_prefix = self._open(prefixes)
            datasets = list(self.by_prefix.values())
            self.files = [file for dataset in datasets for file in (dataset.bin_file, dataset.idx_file)]
            self.cache.progress.begin("checking the corpora")
            if not dry:
                _take_checksums(self.files)
            _check_provenance(datasets, tokenizer, config, report)
            _scan_datasets(datasets, vocab_size, SCAN_BYTES // 16 if dry else SCAN_BYTES, self.cache)
        self.splits = {split.index: split.with_corpora(self.by_prefix) for split in splits if split}

    def _open(self, prefixes: Sequence[str]) -> dict[str, IndexedDataset]:
        datasets = {}
        problems = []
        for number, prefix in enumerate(prefixes, 1):
            self.cache.progress.begin(f"opening {prefix}, corpus {number:,} of {len(prefixes):,}")
            try:
                datasets[prefix] = IndexedDataset(prefix, self.open_files)
            except PeerError:  # from a heartbeat
                raise
            except UserError as error:
                problems.append(str(error))
        refuse(problems)
        return datasets


def _take_checksums(files: Sequence[DataFile]) -> None:
    """Checksum small files in full. The others share what is left of the budget."""
    left = CHECKSUM_BYTES
    for done, file in enumerate(sorted(files, key=lambda file: file.size)):
        budget = left // (len(files) - done)
        file.take_checksum(budget)
        left -= min(budget, file.size)


def _check_provenance(
    datasets: Sequence[IndexedDataset], tokenizer: Tokenizer, config: DataConfig, report: Report
) -> None:
    """Refuse data that another tokenizer made, and warn of corpora whose special tokens do not suit the job."""
    records = {dataset.prefix: record for dataset in datasets if (record := read_provenance(dataset))}
    example_of_each = {record.identity: prefix for prefix, record in records.items()}
    example_of_each.pop(tokenizer.identity, None)
    problems = []
    for prefix in example_of_each.values():
        record = records[prefix]
        # NullTokenizer stands for any tokenizer whose ids are at hand. It can be wrong only about the EOD token.
        one_is_null = (record.tokenizer == NULL_NAME) != (tokenizer.name == NULL_NAME)
        if one_is_null and record.end_id == tokenizer.end_id:
            continue
        ours = Provenance.of(tokenizer, append_eod=False)
        mismatch = f"{prefix} was made by another tokenizer ({record.description}) than this job's ({ours.description})"
        if config.allow_tokenizer_mismatch or (one_is_null and not config.needs_eod):
            report(f"warning: {mismatch}")
        else:
            problems.append(f"{mismatch}; give that tokenizer, or add --allow-tokenizer-mismatch")
    refuse(problems)

    prefix_by_markers = {record.markers: prefix for prefix, record in records.items()}
    if len(prefix_by_markers) > 1:
        report("warning: " + "; ".join(f"{prefix} has {markers}" for markers, prefix in prefix_by_markers.items()))
    for prefix, record in records.items():
        if config.needs_eod and record.append_eod is False and record.end_id not in (record.added_ids or ()):
            report(f"warning: --eod-mask-loss and the --reset flags look for end tokens, and {prefix} was given none")
            break


def _scan_datasets(datasets: Sequence[IndexedDataset], vocab_size: int, budget: int, cache: IndexCache) -> None:
    """Look for ids outside the vocabulary: in all the data if it is within `budget` bytes, otherwise in blocks."""
    if sum(dataset.tokens.nbytes for dataset in datasets) > budget:
        budget //= len(datasets)
    for dataset in datasets:
        cache.progress.tick()
        limits = np.iinfo(dataset.dtype)
        if limits.min >= 0 and limits.max < vocab_size:
            continue
        scan = partial(_scan_tokens, dataset, vocab_size, budget)
        if dataset.tokens.nbytes <= SCAN_BLOCK_BYTES:
            scan()
            continue
        # An empty entry tells other ranks and later runs that this file passed. Hashing the file would cost more
        # than the scan, so its metadata stands in; that is safe because every sample is checked again when read.
        stat = dataset.bin_path.stat()
        inputs = [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, dataset.dtype.str, vocab_size, budget]
        cache.get(CacheEntry(entry_name("scan", inputs), data_folder(dataset)), scan)


def _scan_tokens(dataset: IndexedDataset, vocab_size: int, budget: int) -> Arrays:
    block_size = SCAN_BLOCK_BYTES // dataset.dtype.itemsize
    for block in evenly_spread(math.ceil(len(dataset.tokens) / block_size), budget // SCAN_BLOCK_BYTES):
        start = block * block_size
        tokens = dataset.tokens[start : start + block_size]
        invalid = first_invalid_token(tokens, vocab_size)
        if invalid is not None:
            offset = (start + invalid) * dataset.dtype.itemsize
            sequence = int(np.searchsorted(dataset.offsets[:], offset, side="right")) - 1
            raise invalid_token_error(dataset.locate(sequence), tokens[invalid], vocab_size)
    return []
