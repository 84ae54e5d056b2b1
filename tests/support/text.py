"""Texts and tokenizers for the tests of preprocessing."""

import base64
import json

import tokenizers

from megalite.config.data import PreprocessConfig, TokenizerConfig
from megalite.data.preprocess.readers import read_batches
from megalite.data.preprocess.workers import texts_of_field
from megalite.data.tokenizer import build_tokenizer

TEXTS = ["the quick fox", "  two  spaces, a\ttab\nand a line ", "naïve 日本語 🙂", "a\u2028b\x85c", "it's 1234", ""]
WITH_SPECIALS = [*TEXTS, "a<|endoftext|>b </s> <s><pad> <extra> c"]


def texts_of(path, **flags):
    """Return what preprocessing would tokenize: for each record, a list of texts or None."""
    config = PreprocessConfig(input=(str(path),), output_prefix="out", **flags)
    with open(path, "rb") as file:
        batches = read_batches(file, str(path), config, lambda line: None)
        return [texts for batch in batches for _, (texts,) in batch.fields(["text"], texts_of_field)]


def load(kind, model=None, **flags):
    return build_tokenizer(TokenizerConfig(tokenizer_type=kind, tokenizer_model=model and str(model), **flags))


def byte_level_bpe(*special_tokens):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": list(special_tokens), "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(vocab_size=280, **options))
    return backend


def byte_ranks(folder):
    """A TikTokenizer vocabulary of the 256 bytes alone."""
    ranks = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    (folder / "ranks.json").write_text(json.dumps(ranks))
    return str(folder / "ranks.json")


def huggingface_folder(folder, **settings):
    """</s> is 0, <s> is 1 and starts every text, <pad> is 2, and <extra> is added after the vocabulary."""
    backend = byte_level_bpe("</s>", "<s>", "<pad>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_tokens(["<extra>"])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_same_ids(tokenizer, megatron):
    assert [tokenizer.encode(text) for text in WITH_SPECIALS] == [megatron.tokenize(text) for text in WITH_SPECIALS]
    assert (tokenizer.vocab_size, tokenizer.eod) == (megatron.vocab_size, megatron.eod)
