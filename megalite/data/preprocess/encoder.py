"""What a worker does with a batch. Every worker imports this, so it leaves out numpy and the file readers."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from megalite.config.tokenizer import TokenizerConfig
from megalite.data.preprocess.records import Batch, read_fields
from megalite.data.tokenizer import Tokenizer, build_tokenizer
from megalite.errors import UserError


@dataclass
class Documents:
    """One key of one batch, in the terms of `DatasetWriter.add`."""

    tokens: array = field(default_factory=lambda: array("I"))  # fills several times faster than a signed type
    lengths: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    nulls: int = 0

    def append(self, sequences: Iterable[Any] | None, eod: int | None) -> None:
        """Empty sequences are dropped. A document with none left keeps its entry, and gets no end token."""
        if sequences is None:
            self.nulls += 1
            return
        first = len(self.lengths)
        for sequence in filter(len, sequences):
            if isinstance(sequence, list):
                self.tokens.fromlist(sequence)
            else:
                self.tokens.frombytes(sequence.tobytes())
            self.lengths.append(len(sequence))
        self.sizes.append(len(self.lengths) - first)
        if self.sizes[-1] and eod is not None:
            self.tokens.append(eod)
            self.lengths[-1] += 1


@dataclass
class BatchEncoder:
    """Tokenizes a batch. A copy goes to each worker, which loads the tokenizer for itself."""

    tokenizer_config: TokenizerConfig
    keys: Sequence[str]
    eod: int | None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return build_tokenizer(self.tokenizer_config)

    def __call__(self, batch: Batch) -> list[Documents]:
        encode, outputs = self.tokenizer.encode_array or self.tokenizer.encode, [Documents() for _ in self.keys]
        parsed = []
        try:
            for number, record in batch:  # all first, which is measurably faster than taking turns with the tokenizer
                parsed.append((number, read_fields(record, self.keys)))
            for number, fields in parsed:  # noqa: B007 (an error names the number)
                for texts, output in zip(fields, outputs, strict=False):
                    output.append(None if texts is None else map(encode, texts), self.eod)
        except UserError as error:
            raise UserError(f"{batch.place} {number}: {error}") from None
        return outputs
