# ruff: noqa: F401, I001
from megalite.checkpoint.resume import ResolvedJob  # SHIM
from megalite.checkpoint.resume import flags_from_checkpoint  # SHIM
from megalite.checkpoint.resume import resolve_job  # SHIM
