"""Fill-in-the-middle (FIM; Bavarian et al., arXiv 2207.14255), in the format of Megatron's `GPTFIMDataset`.

Each piece of a sample between end-of-document tokens may be decoded, cut at two characters into a prefix P, a middle M
and a suffix S, and encoded again as `<pre> P <suf> S <mid> M` (PSM) or `<pre> <suf> S <mid> P M` (SPM).

The random draws depend only on the seed, the split and the sample's number, so no layout or resume changes them.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from megalite.config.data import FIMConfig
from megalite.config.flags import flag_name
from megalite.data.gpt_dataset import AnnotatedSample, Sample, annotated, padded
from megalite.data.sampler import Dataset
from megalite.data.tokenizer.base import Tokenizer
from megalite.errors import UserError

_TOKEN_FIELDS = ("fim_prefix_token", "fim_middle_token", "fim_suffix_token", "fim_pad_token", "fim_eod_token")


class FillInTheMiddle:
    def __init__(self, config: FIMConfig, tokenizer: Tokenizer, seed: int) -> None:
        if tokenizer.vocabulary is None:
            raise UserError(f"--fim-data cuts text, and {tokenizer.name} has none; give the tokenizer of the data")
        names = [*_TOKEN_FIELDS, *(["fim_split_sample"] if config.fim_split_sample else [])]
        tokens = {name: getattr(config, name) for name in names}
        missing = [f"{flag_name(name)} {token}" for name, token in tokens.items() if token not in tokenizer.vocabulary]
        if missing:
            raise UserError(f"the tokenizer {tokenizer.name} lacks {', '.join(missing)}; add them, or name its own")
        ids = {name: tokenizer.vocabulary[token] for name, token in tokens.items()}
        self._prefix_id = ids["fim_prefix_token"]
        self._middle_id = ids["fim_middle_token"]
        self._suffix_id = ids["fim_suffix_token"]
        self._pad_id = ids["fim_pad_token"]
        # The tokenizer's own end token ends a piece too, or it would be lost in the decoding.
        self._eod_ids = [token for token in (ids["fim_eod_token"], tokenizer.end_id) if token is not None]
        self._separator_id = ids.get("fim_split_sample")
        self._config = config
        self._tokenizer = tokenizer
        self._added_ids = tokenizer.encode("")  # such as BOS
        self._seed = seed

    def __call__(self, sample: Sample, split: int, number: int) -> Sample:
        """Return a sample of the same length. Its padding has no loss. A sample with a loss mask is left as it is."""
        tokens, starts_document, has_loss = annotated(sample)
        if has_loss is not None:
            return sample
        random = np.random.RandomState([self._seed, split, number >> 32, number & 0xFFFFFFFF])  # frozen by numpy

        def transform(piece: list[int]) -> list[int]:
            return self._transform_document(piece, random)

        cuts = [] if starts_document is None else (np.flatnonzero(starts_document[1:]) + 1).tolist()
        documents = [_map_pieces(transform, each.tolist(), self._eod_ids) for each in np.split(tokens, cuts)]
        new_tokens = np.concatenate(documents, dtype=np.int64)[: len(tokens)]
        if starts_document is not None:
            starts_document = np.concatenate([np.arange(len(each)) == 0 for each in documents])[: len(tokens)]
        return padded(AnnotatedSample(new_tokens, starts_document), len(tokens), self._pad_id)

    def _transform_document(self, tokens: list[int], random: np.random.RandomState) -> list[int]:
        if random.random_sample() >= self._config.rate:
            return tokens
        if self._separator_id is None or self._separator_id not in tokens:
            return self._rearrange(tokens, random)

        def transform_fragment(fragment: list[int]) -> list[int]:
            is_chosen = random.random_sample() < self._config.fim_fragment_rate
            return self._rearrange(fragment, random) if is_chosen else fragment

        return _map_pieces(transform_fragment, tokens, [self._separator_id])

    def _rearrange(self, tokens: list[int], random: np.random.RandomState) -> list[int]:
        text = self._tokenizer.decode(tokens)
        exempt = self._config.fim_no_prefix
        if not text or (exempt is not None and text.startswith(exempt)):
            return tokens
        first, second = sorted(random.randint(len(text) + 1, size=2))
        prefix, middle, suffix = map(self._tokenizer.encode_plain, (text[:first], text[first:second], text[second:]))
        bos = list(itertools.takewhile(self._added_ids.__contains__, tokens))
        if random.random_sample() < self._config.fim_spm_rate:
            return [*bos, self._prefix_id, self._suffix_id, *suffix, self._middle_id, *prefix, *middle]
        return [*bos, self._prefix_id, *prefix, self._suffix_id, *suffix, self._middle_id, *middle]


def _map_pieces(function: Callable[[list[int]], list[int]], tokens: list[int], separators: Sequence[int]) -> list[int]:
    """Apply a function to each run of tokens between separators."""
    result: list[int] = []
    start = 0
    for end in [*np.flatnonzero(np.isin(tokens, separators)).tolist(), len(tokens)]:
        if end > start:
            result += function(tokens[start:end])
        result += tokens[end : end + 1]
        start = end + 1
    return result


class FIMDataset:
    """The samples of a split, transformed."""

    def __init__(self, samples: Dataset, transform: FillInTheMiddle, split: int) -> None:
        self._samples = samples
        self._transform = transform
        self._split = split

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._transform(self._samples[index], self._split, index)
