# ruff: noqa: F401
from megalite.checkpoint.save import CheckpointSaver  # SHIM
