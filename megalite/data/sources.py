"""Which documents of which corpora each split gets."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megalite.config.data import DEFAULT_SPLIT, PER_SPLIT_PATHS, DataConfig, parse_blend, parse_split
from megalite.config.flags import flag_name, refuse
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.open_files import in_chunks
from megalite.data.samples import Corpus
from megalite.errors import UserError

SPLIT_NAMES = ("training", "validation", "test")


@dataclass(frozen=True)
class Source:
    """What the flags say about one split."""

    name: str
    prefixes: list[str]
    weights: list[float] | None
    share: tuple[float, float]  # of each corpus, from and to
    wanted: int


@dataclass(frozen=True)
class Part:
    """The documents that one corpus gives to one split."""

    corpus: Corpus
    documents: range
    tokens: int

    @property
    def place(self) -> str:
        return os.path.abspath(self.corpus.prefix) if folder_of(self.corpus) else self.corpus.prefix


def folder_of(corpus: Corpus) -> Path | None:
    return corpus.bin_path.parent if isinstance(corpus, IndexedDataset) else None


def with_listed_paths(config: DataConfig) -> DataConfig:
    """The flags that --data-args-path or --per-split-data-args-path stands for."""
    name = "data_args_path" if config.data_args_path else "per_split_data_args_path"
    if not (path := getattr(config, name)):
        return config
    try:
        text = Path(path).read_text("utf-8-sig")
        if config.data_args_path:
            config = replace(config, data_args_path=None, data_path=tuple(text.split()))
        else:
            train, valid, test = _read_per_split(json.loads(text))
            config = replace(config, train_data_path=train, valid_data_path=valid, test_data_path=test)
            config = replace(config, per_split_data_args_path=None)
    except (OSError, ValueError) as error:
        raise UserError(f"{flag_name(name)} {path}: {getattr(error, 'strerror', error)}") from None
    refuse([f"{flag_name(name)} {path}: {problem}" for problem in config.problems()])
    return config


def _read_per_split(content: object) -> list[tuple[str, ...]]:
    keys = ("train", "valid", "test")
    if not isinstance(content, dict) or not all(
        k in keys and isinstance(v, str | list | None) for k, v in content.items()
    ):
        raise ValueError("expected a JSON object with a string or a list under each of train, valid and test")
    blends = (content.get(key) or () for key in keys)
    return [tuple(words.split() if isinstance(words, str) else map(str, words)) for words in blends]


def find_source(config: DataConfig, split: int, wanted: int) -> Source | None:
    if not wanted:
        return None
    if config.mock_data or config.data_path:
        prefixes, weights = (["mock"], None) if config.mock_data else parse_blend(config.data_path)
        bounds = [0.0, *np.cumsum(normalized(parse_split("1,1,1" if config.mock_data else config.split))).tolist()]
        share, cause = (bounds[split], bounds[split + 1]), f"the first share of --split {config.split} is 0"
    else:
        prefixes, weights = parse_blend(getattr(config, PER_SPLIT_PATHS[split]))
        weights = weights if len(prefixes) > 1 else None  # in --data-path, even one weighted corpus is a blend
        share, cause = (0.0, 1.0), f"give {flag_name(PER_SPLIT_PATHS[split])}"
    if prefixes and share[0] < share[1]:
        return Source(SPLIT_NAMES[split], prefixes, weights, share, wanted)
    if split == 0:
        raise UserError(f"no training data: {cause}")
    return None


def cut_parts(source: Source, corpora: Mapping[str, Corpus], config: DataConfig) -> list[Part]:
    parts = []
    for corpus in (corpora[prefix] for prefix in source.prefixes):
        start, stop = (round(fraction * len(corpus)) for fraction in source.share)
        tokens = sum(int(lengths.sum(dtype=np.int64)) for lengths in in_chunks(corpus.lengths, range(start, stop)))
        parts.append(Part(corpus, range(start, stop), tokens))
        if not tokens and not any(lengths.any() for lengths in in_chunks(corpus.lengths)):
            raise UserError(f"{corpus.prefix} holds no tokens, so it cannot be {source.name} data")
        if not tokens:
            raise UserError(
                f"--split {config.split or DEFAULT_SPLIT} leaves no {source.name} tokens in {corpus.prefix} "
                f"({stop - start:,} of its {len(corpus):,} documents); raise that share"
                + ("" if source.name == SPLIT_NAMES[0] else ", or make it 0")
            )
    return parts


def normalized(weights: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array(weights, np.float64) / np.sum(np.array(weights, np.float64))
