"""Open and check the corpora that the data flags name, and divide them into the train, validation and test splits."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megalite.config.data import DEFAULT_SPLIT, PER_SPLIT_PATHS, DataConfig, parse_blend, parse_split
from megalite.config.flags import flag_name, refuse
from megalite.data.checks import SCAN_BYTES, check_conversations, check_provenance, scan_datasets, take_checksums
from megalite.data.gpt_dataset import Corpus, MockCorpus, count_samples
from megalite.data.index_cache import BuildProgress, IndexCache
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.open_files import DataFile, OpenFiles, in_chunks
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import PeerError, Report, UserError

TRAIN, VALID, TEST = range(3)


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
    # A folder or a glob is one entry of the blend, and several prefixes. Each has the entry's weight until
    # `with_corpora` divides it among them.
    entries: Sequence[str] = ()  # as the flag gave them
    entry_numbers: Sequence[int] = ()  # the entry of each prefix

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
        prefixes = []
        slices = []
        numbers = []
        weights = []
        for number, members in self._members_by_entry().items():
            shards = [self._slice(corpora[self.prefixes[member]]) for member in members]
            tokens = sum(shard.tokens for shard in shards)
            if not tokens:
                raise self._no_tokens_error(shards[0])
            for member, shard in zip(members, shards, strict=True):
                if shard.tokens:  # --split may leave nothing of a small shard
                    prefixes.append(self.prefixes[member])
                    slices.append(shard)
                    numbers.append(number)
                    if self.weights:
                        weights.append(self.weights[member] * (shard.tokens / tokens))
        return replace(self, prefixes=prefixes, slices=slices, entry_numbers=numbers, weights=weights or None)

    def by_entry(self) -> list["Split"]:
        """Return a split for each entry of the blend, alone."""
        splits = []
        for number, members in self._members_by_entry().items():
            slices = [self.slices[member] for member in members]
            splits.append(
                replace(
                    self,
                    prefixes=[self.prefixes[member] for member in members],
                    weights=[each.tokens for each in slices] if len(slices) > 1 else None,
                    slices=slices,
                    entries=[self.entries[number]],
                    entry_numbers=[0] * len(members),
                )
            )
        return splits

    def names_by_prefix(self) -> dict[str, str]:
        """Return a short name for each corpus. The shards of a folder or a glob have one name."""
        names = short_names(self.entries)
        return {each.corpus.prefix: names[number] for each, number in zip(self.slices, self.entry_numbers, strict=True)}

    def _members_by_entry(self) -> dict[int, list[int]]:
        members = defaultdict(list)
        for member, number in enumerate(self.entry_numbers):
            members[number].append(member)
        return members

    def _slice(self, corpus: Corpus) -> CorpusSlice:
        start, stop = (round(fraction * len(corpus.lengths)) for fraction in self.bounds)
        documents = range(start, stop)
        tokens = sum(int(lengths.sum(dtype=np.int64)) for lengths in in_chunks(corpus.lengths, documents))
        return CorpusSlice(corpus, documents, tokens)

    def _no_tokens_error(self, corpus_slice: CorpusSlice) -> UserError:
        corpus = corpus_slice.corpus
        if not any(lengths.any() for lengths in in_chunks(corpus.lengths)):
            return UserError(f"{corpus.prefix} holds no tokens, so it cannot be {self.name} data")
        fix = "raise that share" if self.index == TRAIN else "raise that share, or make it 0"
        return UserError(
            f"--split {self.config.split or DEFAULT_SPLIT} leaves no {self.name} tokens in {corpus.prefix} "
            f"({len(corpus_slice.documents):,} of its {len(corpus.lengths):,} documents); {fix}"
        )


def split_from_flags(config: DataConfig, index: int, num_samples: int) -> Split | None:
    """Return a split without opening its corpora, or None if it is not read or the flags give it no data."""
    if not num_samples:
        return None
    if config.mock_data or config.data_path:
        entries, weights = parse_blend(["mock"] if config.mock_data else config.data_path)
        fractions = normalized(parse_split("1,1,1" if config.mock_data else config.split))
        cuts = [0.0, *np.cumsum(fractions).tolist()]
        if cuts[index] < cuts[index + 1]:
            return _with_shards(
                Split(index, config, num_samples, bounds=(cuts[index], cuts[index + 1])), entries, weights
            )
        cause = f"the first share of --split {config.split} is 0"
    else:
        entries, weights = parse_blend(getattr(config, PER_SPLIT_PATHS[index]))
        if len(entries) == 1:  # as in Megatron; in --data-path, even one weighted corpus is a blend
            weights = None
        if entries:
            return _with_shards(Split(index, config, num_samples), entries, weights)
        cause = f"give {flag_name(PER_SPLIT_PATHS[index])}"
    if index == TRAIN:
        raise UserError(f"no training data: {cause}")
    return None


def _with_shards(split: Split, entries: Sequence[str], weights: Sequence[float] | None) -> Split:
    shards = [[entry] if split.config.mock_data else find_shards(entry) for entry in entries]
    numbers = [number for number, prefixes in enumerate(shards) for _ in prefixes]
    if weights is None and len(entries) == 1 and len(numbers) > 1:
        weights = [1.0]  # like a single corpus, it may be read more than once
    return replace(
        split,
        prefixes=[prefix for prefixes in shards for prefix in prefixes],
        weights=[weights[number] for number in numbers] if weights else None,
        entries=entries,
        entry_numbers=numbers,
    )


def find_shards(entry: str) -> list[str]:
    """Return the prefixes that an entry of a blend stands for: itself, or a folder's or a glob's datasets, sorted."""
    if os.path.exists(f"{entry}.idx") or os.path.isfile(entry):
        return [entry]
    if entry.startswith("@") and not os.path.exists(entry) and not glob.has_magic(entry):
        raise UserError(f"{entry} is no dataset, and there is no flag file {entry[1:]}")
    if os.path.isdir(entry):
        paths = glob.glob(os.path.join(glob.escape(entry), "*"))
    elif glob.has_magic(entry):
        paths = [*glob.glob(entry, recursive=True), *glob.glob(f"{entry}.idx", recursive=True)]
    else:
        return [entry]
    # Either file counts, so that a shard which lacks the other is an error, and is not left out.
    prefixes = sorted({path[: -len(".idx")] for path in paths if path.endswith((".idx", ".bin"))})
    if not prefixes:
        raise UserError(f"{entry} has no .bin and .idx files; for those in its subfolders, give 'FOLDER/**'")
    return prefixes


def short_names(entries: Sequence[str]) -> list[str]:
    """Name each entry of a blend by the fewest last components of its path that tell them all apart."""
    paths = []
    for entry in entries:
        parts = Path(re.sub(r"(_text_document)?(\.bin|\.idx)?$", "", entry, count=1)).parts
        paths.append([part for part in parts if part.strip("*")] or [entry])
    for depth in range(1, max(map(len, paths)) + 1):
        names = [str(Path(*path[-depth:])) for path in paths]
        if len(set(names)) == len(set(entries)):
            return names
    return list(entries)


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
            self.files = [file for dataset in datasets for file in dataset.files]
            self.cache.progress.begin("checking the corpora")
            if not dry:
                take_checksums(self.files)
            check_provenance(datasets, tokenizer, config, report)
            check_conversations(datasets, tokenizer, config, report)
            scan_datasets(datasets, vocab_size, SCAN_BYTES // 16 if dry else SCAN_BYTES, self.cache)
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
