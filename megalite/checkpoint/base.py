# ruff: noqa: F401
from megalite.checkpoint.format import Checkpoint  # SHIM
