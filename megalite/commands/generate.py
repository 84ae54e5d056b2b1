"""`megalite generate`"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from megalite.config.data import TokenizerConfig
from megalite.config.flags import REQUIRED, FlagParser, build, flag


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """Sampling."""

    load: str = flag(REQUIRED, "folder of checkpoints, or one iter_N folder in it")
    prompt: str = flag("", "text to continue; without it a new document is begun")
    tokens_to_generate: int = flag(100, "most tokens to add", at_least=1)
    temperature: float = flag(1.0, "divides the logits; 0 takes the likeliest token", at_least=0)
    top_k: int = flag(0, "sample among this many tokens only; 0 means all", at_least=0)
    seed: int = flag(1234, "decides the sample", at_least=0, below=2**32)
    allow_model_mismatch: bool = flag(False, "run the weights of a model that is not the stock GPT as if it were")


def main(argv: Sequence[str]) -> None:
    description = "Sample text from a checkpoint, in one process. Tokenizer flags default to the checkpoint's."
    given = FlagParser("megalite generate", description, [SamplingConfig, TokenizerConfig]).read(argv)
    config = build(SamplingConfig, given)

    from megalite.inference import load_for_inference, sample

    model, tokenizer = load_for_inference(config.load, given)
    prompt = tokenizer.encode(config.prompt) if config.prompt else []
    tokens = sample(
        model, prompt or [tokenizer.eod], tokenizer.vocab_size, config.temperature, config.top_k, config.seed
    )
    document = itertools.takewhile(lambda token: token not in tokenizer.stop_ids, tokens)
    print(tokenizer.decode([*prompt, *itertools.islice(document, config.tokens_to_generate)]))
