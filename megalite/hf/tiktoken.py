"""Megatron's TikTokenizer as a pipeline of the `tokenizers` library."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from megalite.config.tokenizer import TokenizerConfig
from megalite.data.tokenizer.tiktoken import PATTERNS, VOCAB_SIZE, read_pieces, special_tokens


def convert_tiktoken(config: TokenizerConfig) -> Tokenizer:
    """tiktoken joins any two neighbours that make a piece, the piece of the lowest rank first."""
    special = special_tokens(config)
    pieces = read_pieces(str(config.tokenizer_model))[: (config.vocab_size or VOCAB_SIZE) - len(special)]
    letters = _byte_letters()
    words = ["".join(letters[byte] for byte in piece) for piece in pieces]
    known = set(words)
    halves = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    vocabulary = {word: token for token, word in enumerate([*special, *words])}
    backend = Tokenizer(models.BPE(vocabulary, [pair for pair in halves if known.issuperset(pair)], ignore_merges=True))
    split = pre_tokenizers.Split(Regex(PATTERNS[config.tiktoken_pattern or "v2"]), "isolated")
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_letters])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(name, normalized=False) for name in special])
    return backend


def _byte_letters() -> list[str]:
    """ByteLevel writes a printable byte as itself, and the others as the code points from 256 on, in order."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]
