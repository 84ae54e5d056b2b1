"""What start-up checks of a job's corpora: their tokenizer, their loss masks and their ids."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from megalite.config.data import DataConfig
from megalite.config.flags import refuse
from megalite.data.gpt_dataset import first_invalid_token, invalid_token_error
from megalite.data.index_cache import Arrays, CacheEntry, IndexCache, entry_name
from megalite.data.indexed_dataset import MASK_SUFFIX, IndexedDataset, Provenance, read_provenance
from megalite.data.open_files import DataFile, evenly_spread
from megalite.data.tokenizer.base import Tokenizer
from megalite.data.tokenizer.megatron import NULL_NAME
from megalite.errors import Report, UserError

CHECKSUM_BYTES = 128 << 20  # checksummed to tell a touch from a write, over all files of a job
SCAN_BYTES = 512 << 20  # scanned for invalid token ids, over all corpora of a job
SCAN_BLOCK_BYTES = 1 << 20
PROBED_CONVERSATIONS = 100


def take_checksums(files: Sequence[DataFile]) -> None:
    """Checksum small files in full. The others share what is left of the budget."""
    left = CHECKSUM_BYTES
    for done, file in enumerate(sorted(files, key=lambda file: file.size)):
        budget = left // (len(files) - done)
        file.take_checksum(budget)
        left -= min(budget, file.size)


def check_provenance(
    datasets: Sequence[IndexedDataset], tokenizer: Tokenizer, config: DataConfig, report: Report
) -> None:
    """Refuse data that another tokenizer made, and warn of corpora whose special tokens do not suit the job."""
    records = {dataset.prefix: record for dataset in datasets if (record := read_provenance(dataset))}
    example_of_each = {record.identity: prefix for prefix, record in records.items()}
    example_of_each.pop(tokenizer.identity, None)
    problems = []
    for prefix in example_of_each.values():
        record = records[prefix]
        has_same_end = record.end_id == tokenizer.end_id or not config.needs_eod
        if has_same_end and tokenizer.extends(record.identity, record.vocab_size, record.end_id):
            continue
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

    plain_text = {dataset.prefix for dataset in datasets if dataset.loss_mask is None}
    prefix_by_markers = {record.markers: prefix for prefix, record in records.items() if prefix in plain_text}
    if len(prefix_by_markers) > 1:
        report("warning: " + "; ".join(f"{prefix} has {markers}" for markers, prefix in prefix_by_markers.items()))
    for prefix, record in records.items():
        has_no_end = record.append_eod is False and record.end_id not in (record.added_ids or ())
        if config.needs_eod and has_no_end and prefix in plain_text:
            report(f"warning: --eod-mask-loss and the --reset flags look for end tokens, and {prefix} was given none")
            break


def check_conversations(
    datasets: Sequence[IndexedDataset], tokenizer: Tokenizer, config: DataConfig, report: Report
) -> None:
    """Catch chat data that has lost its loss mask, or whose turns would be taken for documents."""
    ends_at_eod = config.reset_attention_mask or config.reset_position_ids
    ends_at_eod = ends_at_eod and not config.dataloader_inter_document_masking
    for dataset in datasets:
        if dataset.loss_mask is None:
            if dataset.prefix.endswith("_messages_document"):
                report(f"warning: there is no {dataset.prefix}{MASK_SUFFIX}, so the prompts have a loss too")
        elif ends_at_eod and len(dataset) and _ends_a_prompt(tokenizer.eod, dataset):
            raise UserError(
                f"the end token also ends the turns of {dataset.prefix}, so the --reset flags would hide each prompt "
                "from its answer; give --dataloader-inter-document-masking in their place"
            )


def _ends_a_prompt(token: int, dataset: IndexedDataset) -> bool:
    """Whether, in one of the first conversations, that token stands between its start and a turn of the assistant."""
    sequences = range(min(len(dataset), PROBED_CONVERSATIONS))
    pairs = zip(dataset.read(sequences), dataset.read_loss_mask(sequences), strict=True)
    for ids, has_loss in pairs:
        turn_starts = np.flatnonzero(has_loss[1:] & ~has_loss[:-1]) + 1
        if turn_starts.size and token in ids[1 : turn_starts[-1]]:
            return True
    return False


def scan_datasets(datasets: Sequence[IndexedDataset], vocab_size: int, budget: int, cache: IndexCache) -> None:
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
        cache.get(CacheEntry(entry_name("scan", inputs), dataset.bin_path.parent), scan)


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
