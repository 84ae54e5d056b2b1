# ruff: noqa: F401
from megalite.config.flags import Argument as Phrase  # SHIM
from megalite.config.flags import split_arguments as split_phrases  # SHIM
