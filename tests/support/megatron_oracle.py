"""Megatron's own data classes, called to say what the right answer is."""

from unittest import mock

import numpy as np
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.tokenizers import MegatronTokenizer


def write(prefix, documents, vocab_size, multimodal=False):
    """Each document is a list of sequences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", DType.optimal_dtype(vocab_size), multimodal)
    for sequences in documents:
        lengths = [len(sequence) for sequence in sequences]
        builder.add_document([token for s in sequences for token in s], lengths, [n % 2 for n in lengths])
    builder.finalize(f"{prefix}.idx")


def merge(prefix, inputs, multimodal=False):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16, multimodal)
    with mock.patch("gc.collect"):  # Megatron collects after each input, which is slow in a process with torch
        for source in inputs:
            builder.add_index(str(source))
    builder.finalize(f"{prefix}.idx")


def tokenizer(library, path=None, **options):
    return MegatronTokenizer.from_pretrained(path and str(path), {"library": library}, **options)


def splits(config, tokenizer, seed, sizes, cache=None):
    """Return Megatron's three datasets for one of our `DataConfig`s."""
    per_split = [config.train_data_path, config.valid_data_path, config.test_data_path]
    settings = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=config.seq_length,
        blend=get_blend_from_list(list(config.data_path) or None),
        blend_per_split=[get_blend_from_list(list(words) or None) for words in per_split] if any(per_split) else None,
        split=(config.split or "969,30,1") if config.data_path else None,
        tokenizer=tokenizer,
        path_to_cache=cache,
        mid_level_dataset_surplus=config.mid_level_dataset_surplus,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    kind = MockGPTDataset if config.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, list(sizes), lambda: True, settings).build()


def tokens(sample):
    return [*sample["tokens"].tolist(), sample["labels"][-1].item()]
