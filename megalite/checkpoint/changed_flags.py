# ruff: noqa: F401
from megalite.checkpoint.compatibility import changed_joined_samples  # SHIM
