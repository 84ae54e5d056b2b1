"""From the data flags to the training, validation and test samples, in Megatron's order."""

from collections.abc import Mapping, Sequence

from megalite.config.data import DataConfig
from megalite.config.flags import refuse
from megalite.data.builder import SampleBuilder
from megalite.data.cache import Entry, IndexCache
from megalite.data.indexed_dataset import IndexedDataset
from megalite.data.mock import MockCorpus
from megalite.data.open_files import DataFile, OpenFiles
from megalite.data.plan import Cycle, Phase, Plan
from megalite.data.planner import Planner
from megalite.data.progress import BuildProgress
from megalite.data.provenance import check_provenance
from megalite.data.samples import Corpus, Samples
from megalite.data.sources import Part, cut_parts, find_source, with_listed_paths
from megalite.data.token_check import SCAN_BYTES, scan_tokens
from megalite.data.tokenizer import Tokenizer
from megalite.errors import PeerError, Report, UserError

CHECKSUM_BYTES = 128 << 20  # of all files of a job together, for telling a touch from a write


class Corpora:
    """The corpora that the flags name: opened, checked, and cut into the three splits."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        sizes: Sequence[int],
        vocab_size: int,
        report: Report,
        *,
        dry: bool = False,  # nothing is written, and less is scanned
        progress: BuildProgress | None = None,
    ) -> None:
        refuse(list(config.problems()))
        if max(sizes) >= 2**62:
            raise UserError(f"{max(sizes):,} samples are more than an index can hold; shorten the run")
        self.config = config = with_listed_paths(config)
        self._tokenizer, self.report = tokenizer, report
        self._progress = progress = progress or BuildProgress()
        cache = IndexCache(config.data_cache_path, report, read_only=dry, progress=progress)
        self.builder = SampleBuilder(vocab_size, cache, progress)
        self.sources = [find_source(config, split, wanted) for split, wanted in enumerate(sizes)]
        prefixes = list(dict.fromkeys(prefix for source in self.sources if source for prefix in source.prefixes))
        self.open_files = OpenFiles(2 * len(prefixes), progress.tick)
        self.files: list[DataFile] = []
        self.opened: Mapping[str, Corpus]
        if config.mock_data:
            self.opened = dict.fromkeys(prefixes, self.mock())
        else:
            self.opened = datasets = self._open_datasets(prefixes)
            self.files = [file for dataset in datasets.values() for file in (dataset.bin_file, dataset.idx_file)]
            progress.begin("checking the corpora")
            if not dry:
                _take_checksums(self.files)
            check_provenance(list(datasets.values()), tokenizer, config, report)
            budget = SCAN_BYTES // 16 if dry else SCAN_BYTES
            if sum(dataset.tokens.nbytes for dataset in datasets.values()) > budget:
                budget //= len(datasets)
            for dataset in datasets.values():
                progress.tick()
                scan_tokens(dataset, vocab_size, budget, cache)
        self.parts = [cut_parts(source, self.opened, config) if source else [] for source in self.sources]

    def mock(self) -> Corpus:
        return MockCorpus(self._tokenizer.vocab_size, self._tokenizer.eod)

    def planner(self, split: int, seed: int, cycle: Cycle | None) -> Planner:
        source = self.sources[split]
        assert source is not None
        return Planner(source=source, parts=self.parts[split], config=self.config, seed=seed, cycle=cycle)

    def build(self, split: int, plan: Plan, phases: Sequence[Phase]) -> list[Samples]:
        source, parts = self.sources[split], self.parts[split]
        assert source is not None
        tokens = sum(part.tokens for part in parts)
        origin = parts[0].corpus.prefix if len(parts) == 1 else f"a blend of {len(parts)} corpora"
        self.report(
            f"{source.name} data: {source.wanted:,} samples from {origin}, which gives it "
            f"{sum(len(part.documents) for part in parts):,} documents and {tokens:,} tokens "
            f"({source.wanted * self.config.seq_length / tokens:,.2f} epochs)"
        )
        by_content = self._by_content(split)
        return [self.builder.phase(plan, phase, by_content) for phase in phases]

    def entries(self, split: int, plan: Plan, phases: Sequence[Phase]) -> list[Entry]:
        """What `build` will take from the cache."""
        by_content = self._by_content(split)
        return [entry for phase in phases for entry in self.builder.phase_entries(plan, phase, by_content)]

    def alone(self, part: Part, seed: int, wanted: int) -> Samples:
        """One part, epoch after epoch, in an order that does not depend on `wanted`."""
        stream = self.planner(1, seed, None).stream(part, None, 0)
        return self.builder.stream(stream, part.corpus, 0, wanted)

    def entries_alone(self, part: Part, seed: int, wanted: int) -> list[Entry]:
        """What `alone` will take from the cache."""
        stream = self.planner(1, seed, None).stream(part, None, 0)
        return self.builder.stream_entries(stream, part.corpus, 0, wanted)

    def _by_content(self, split: int) -> dict[str, Corpus]:
        return {part.corpus.fingerprint: part.corpus for part in self.parts[split]}

    def _open_datasets(self, prefixes: Sequence[str]) -> dict[str, IndexedDataset]:
        datasets, problems = {}, []
        for number, prefix in enumerate(prefixes, 1):
            self._progress.begin(f"opening {prefix}, corpus {number:,} of {len(prefixes):,}")
            try:
                datasets[prefix] = IndexedDataset(prefix, self.open_files)
            except PeerError:  # from a heartbeat
                raise
            except UserError as error:
                problems.append(str(error))
        refuse(problems)
        return datasets


def _take_checksums(files: Sequence[DataFile]) -> None:
    """Small files are covered whole, and the others share what is left of the budget."""
    left = CHECKSUM_BYTES
    for done, file in enumerate(sorted(files, key=lambda file: file.size)):
        share = left // (len(files) - done)
        file.take_checksum(share)
        left -= min(share, file.size)
