# ruff: noqa: F401
from megalite.data.resume import dataloader_flags as cycle_flags  # SHIM
