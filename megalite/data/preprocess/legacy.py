"""Where preprocessing writes other ids than Megatron up to 0.14 did, so that old and new shards would differ."""

from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer import Tokenizer


def spelled_special_ids(config: TokenizerConfig, tokenizer: Tokenizer) -> range:
    """The ids that a special token's spelling in a text gives, where old Megatron tokenized it as plain text."""
    if config.legacy_tokenizer:
        return range(0)
    if config.tokenizer_type == "GPT2BPETokenizer":
        return range(tokenizer.eod, tokenizer.eod + 1)
    if config.tokenizer_type == "TikTokenizer":
        return range(config.tiktoken_num_special_tokens)
    return range(0)


def legacy_difference(config: TokenizerConfig, spelled: int) -> str | None:
    """A line for the user, if there is a difference. `spelled` counts the `spelled_special_ids` in the texts."""
    if config.legacy_tokenizer:
        return None
    if config.tokenizer_type == "Llama2Tokenizer":
        difference = "documents do not begin with BOS"
    elif config.tokenizer_type == "SentencePieceTokenizer":
        difference = "the end token is the model's EOS, and the vocabulary gains no <EOD> or other special tokens"
    elif spelled:
        difference = f"special tokens that the texts spell out ({spelled:,}) got their own ids, not those of plain text"
    else:
        return None
    return f"unlike in Megatron up to 0.14, {difference}; --legacy-tokenizer matches data from then"
