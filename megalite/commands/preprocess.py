"""`megalite preprocess`: Megatron's tools/preprocess_data.py."""

from collections.abc import Sequence

from megalite.config.data import PreprocessConfig, TokenizerConfig
from megalite.config.flags import FlagParser, build, refuse
from megalite.config.megatron_flags import filter_preprocess_flags


def main(argv: Sequence[str]) -> None:
    description = "Tokenize JSON Lines, JSON arrays, Parquet or plain text into .bin and .idx files."
    parser = FlagParser("megalite preprocess", description, [PreprocessConfig, TokenizerConfig])
    own_argv, ignored, refusals = filter_preprocess_flags(parser.expand(argv))
    values = parser.read(own_argv)
    if values.get("chat"):
        values.setdefault("json_keys", ["messages"])
    config = build(PreprocessConfig, values)
    tokenizer_config = build(TokenizerConfig, values)
    refuse([*refusals, *config.problems(), *tokenizer_config.problems()])
    if "vocab_extra_ids" in values and not tokenizer_config.appends_special_tokens:
        ignored.append("--vocab-extra-ids")
    if ignored:
        print(f"no effect here: {' '.join(ignored)}")

    # Imported late, so that --help and flag errors come at once.
    from megalite.data.preprocess.run import preprocess
    from megalite.fs import sigterm_as_interrupt

    with sigterm_as_interrupt():
        preprocess(config, tokenizer_config, print)
