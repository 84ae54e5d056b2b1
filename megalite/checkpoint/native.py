# ruff: noqa: F401
from megalite.checkpoint.load import NativeCheckpoint  # SHIM
