"""Joining the datasets of a folder, byte for byte as Megatron does."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megalite.config.preprocess import MergeConfig
from megalite.data.indexed_dataset import IndexedDataset, open_writers
from megalite.data.provenance import Provenance, read_provenance, write_provenance
from megalite.errors import UserError


def merge(config: MergeConfig, report: Callable[[str], None]) -> None:
    prefixes = _find_prefixes(Path(config.input), Path(config.output_prefix))
    # Inputs are opened one at a time, here to check them and below to copy them: there may be thousands.
    dtype = reduce(np.promote_types, {_check(IndexedDataset(prefix), config.multimodal) for prefix in prefixes})
    provenance = _shared_provenance(prefixes, config.allow_tokenizer_mismatch)
    with open_writers([config.output_prefix], dtype) as (writer,):
        for dataset in map(IndexedDataset, tqdm(prefixes, desc="merging", unit="dataset", delay=0.5)):
            modes = () if dataset.modes is None else dataset.modes[:]
            writer.add(dataset.tokens, dataset.lengths[:], np.diff(dataset.document_bounds), modes)
            if note := dataset.stale_table_note:
                report(f"warning: {note}")
    if provenance:
        write_provenance(writer.prefix, provenance)
    report(f"{writer.summary()} of type {dtype.name}, from {len(prefixes):,} datasets")


def _shared_provenance(prefixes: list[Path], allow_mismatch: bool) -> Provenance | None:
    """What the records say of all the inputs."""
    records = {prefix: record for prefix in prefixes if (record := read_provenance(IndexedDataset(prefix)))}
    makers = {record.identity: f"{prefix} by {record.tokenizer}" for prefix, record in records.items()}
    if len(makers) > 1 and not allow_mismatch:
        raise UserError(
            f"the datasets were made by different tokenizers ({', '.join(makers.values())}); "
            "preprocess them with one, or add --allow-tokenizer-mismatch"
        )
    if len(makers) > 1 or len(records) < len(prefixes):
        return None
    first, alike = records[prefixes[0]], len({record.markers for record in records.values()}) == 1
    return first if alike else replace(first, added_ids=None, append_eod=None)


def _find_prefixes(folder: Path, output: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"--input {folder} is not a folder")
    names = sorted({path.stem for path in folder.iterdir() if path.suffix in (".bin", ".idx") and not path.is_dir()})
    if output.name in names and output.parent.resolve() == folder.resolve():
        # Either an input, which would be lost, or an earlier merge, whose documents would be doubled.
        raise UserError(f"{output} is among the datasets in {folder}; remove it or choose another --output-prefix")
    if not names:
        raise UserError(f"--input {folder} holds no .bin and .idx files")
    return [folder / name for name in names]


def _check(dataset: IndexedDataset, multimodal: bool) -> np.dtype:
    """Return the type of the tokens."""
    if dataset.document_bounds[-1] and multimodal != (dataset.modes is not None):
        fix = "is not multimodal; leave out" if multimodal else "is multimodal; add"
        raise UserError(f"{dataset.prefix} {fix} --multimodal")
    return dataset.dtype
