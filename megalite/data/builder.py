"""From a plan to its samples, through the indices of the cache."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from megalite.data.blending import BLEND_SCRATCH_BYTES, blend_bytes, interleave
from megalite.data.cache import Entry, IndexCache, Slice, entry_name
from megalite.data.open_files import in_chunks
from megalite.data.plan import Pass, Phase, Plan, Stream
from megalite.data.progress import BuildProgress
from megalite.data.sample_order import SampleOrder, build_order, order_bytes, order_scratch_bytes
from megalite.data.samples import BlendedSamples, ChainedSamples, Corpus, CorpusSamples, Samples
from megalite.data.sources import folder_of


class SampleBuilder:
    """Builds the indices that a plan stands for, or says which they are."""

    def __init__(self, vocab_size: int, cache: IndexCache, progress: BuildProgress | None = None) -> None:
        self.cache = cache
        self._vocab_size = vocab_size
        self._progress = progress or BuildProgress()
        self._order_names: dict[tuple[Stream, Pass], str] = {}  # each is a hash of all its documents' lengths

    def phase(self, plan: Plan, phase: Phase, by_content: Mapping[str, Corpus]) -> Samples:
        members = _members(plan, phase, by_content)
        if len(members) == 1:
            return self.stream(*members[0], phase.size)
        _, first_corpus, _ = members[0]
        corpus_index, item_index, drawn = self._interleave(phase, phase.size, folder_of(first_corpus))
        parts = []
        for number, (member, size) in enumerate(zip(members, drawn.tolist(), strict=True), 1):
            parts.append(self.stream(*member, size, f", corpus {number:,} of {len(members):,}"))
        return BlendedSamples(parts, corpus_index, item_index)

    def phase_entries(self, plan: Plan, phase: Phase, by_content: Mapping[str, Corpus]) -> list[Entry]:
        """What each corpus gives to a blend is estimated, so an epoch of which one sample is read may be left out."""
        members = _members(plan, phase, by_content)
        if len(members) == 1:
            return self.stream_entries(*members[0], phase.size)
        _, first_corpus, _ = members[0]
        entries = [_blend_entry(phase, phase.size, folder_of(first_corpus))]
        for member, share in zip(members, phase.shares, strict=True):
            entries += self.stream_entries(*member, max(int(share * phase.size) - 1, 0))
        return entries

    def stream(self, stream: Stream, corpus: Corpus, offset: int, size: int, place_in_blend: str = "") -> Samples:
        self._progress.begin(f"indexing {corpus.prefix}{place_in_blend}")
        passes, orders = list(stream.passes(offset, offset + size)), []
        for one in passes:
            documents = range(*stream.documents)
            build = partial(
                build_order, corpus.lengths, documents, one.groups, stream.seq_length, one.seed, self._progress
            )
            order = self.cache.get(self._order_entry(stream, corpus, one), build)
            orders.append(CorpusSamples(corpus, SampleOrder(*order), self._vocab_size))
        if len(orders[0]) == size and passes[0].samples.start == offset:
            return orders[0]
        return ChainedSamples(orders, [one.samples.start - offset for one in passes], size)

    def stream_entries(self, stream: Stream, corpus: Corpus, offset: int, size: int) -> list[Entry]:
        return [self._order_entry(stream, corpus, one) for one in stream.passes(offset, offset + size)]

    def drawn(self, phase: Phase, count: int, folder: Path | None) -> list[int]:
        """What each member gives to a phase's first `count` samples. A dry run only estimates it."""
        if len(phase.members) < 2 or self.cache.read_only:
            return [round(count * share) for share in phase.shares]
        corpus_index = self._interleave(phase, max(phase.size, count), folder)[0]
        counts = np.zeros(len(phase.members), np.int64)
        for picks in in_chunks(corpus_index, range(count)):
            counts += np.bincount(picks, minlength=len(counts))
            self._progress.tick()
        return counts.tolist()

    def _order_entry(self, stream: Stream, corpus: Corpus, one: Pass) -> Entry:
        documents = range(*stream.documents)
        if (stream, one) not in self._order_names:
            inputs = [Slice(corpus.lengths, documents), documents, one.groups, stream.seq_length, one.seed]
            self._order_names[stream, one] = entry_name("order", inputs)
        size = order_bytes(documents, sum(one.groups), len(one.samples))
        return Entry(self._order_names[stream, one], folder_of(corpus), size, order_scratch_bytes(documents))

    def _interleave(self, phase: Phase, size: int, folder: Path | None) -> Sequence[np.ndarray]:
        self._progress.begin(f"indexing a blend of {len(phase.shares):,} corpora")
        build = partial(interleave, np.array(phase.shares), size, self._progress.stage("interleaving"))
        return self.cache.get(_blend_entry(phase, size, folder), build)


def _members(plan: Plan, phase: Phase, by_content: Mapping[str, Corpus]) -> list[tuple[Stream, Corpus, int]]:
    """Each stream of the phase, its corpus, and how far it had been read before."""
    streams = {member: plan.streams[member] for member in phase.members}
    return [(stream, by_content[stream.content], phase.offsets[member]) for member, stream in streams.items()]


def _blend_entry(phase: Phase, size: int, folder: Path | None) -> Entry:
    name = entry_name("blend", [np.array(phase.shares), size])
    return Entry(name, folder, blend_bytes(len(phase.shares), size), BLEND_SCRATCH_BYTES)
