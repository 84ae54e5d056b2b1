# ruff: noqa: F401
from megalite.data.index_cache import BuildProgress  # SHIM
