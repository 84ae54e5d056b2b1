# ruff: noqa: F401, I001
from megalite.checkpoint.format import MANIFEST  # SHIM
from megalite.checkpoint.format import RunMetadata  # SHIM
from megalite.checkpoint.format import read_manifest  # SHIM
