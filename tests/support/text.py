"""Texts and tokenizers for the tests of preprocessing."""

from megalite.config.preprocess import PreprocessConfig
from megalite.data.preprocess.formats import read_batches
from megalite.data.preprocess.records import read_fields

TEXTS = ["the quick fox", "  two  spaces, a\ttab\nand a line ", "naïve 日本語 🙂", "a\u2028b\x85c", "it's 1234", ""]


def texts_of(path, **flags):
    """What preprocessing would tokenize: for each record, a list of texts or None."""
    config = PreprocessConfig(input=(str(path),), output_prefix="out", **flags)
    batches = read_batches(str(path), config, lambda size: None, lambda remark: None)
    return [texts for batch in batches for _, record in batch for texts in read_fields(record, ["text"])]
