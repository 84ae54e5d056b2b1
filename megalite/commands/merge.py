"""`megalite merge`: Megatron's tools/merge_datasets.py."""

from collections.abc import Sequence

from megalite.config.data import MergeConfig
from megalite.config.flags import FlagParser, build, refuse


def main(argv: Sequence[str]) -> None:
    parser = FlagParser("megalite merge", "Join the .bin and .idx datasets of a folder into one.", [MergeConfig])
    config = build(MergeConfig, parser.read(argv))
    refuse(list(config.problems()))

    # Imported late, so that --help and flag errors come at once.
    from megalite.data.indexed_dataset import merge_datasets
    from megalite.fs import sigterm_as_interrupt

    with sigterm_as_interrupt():
        merge_datasets(config, print)
