# ruff: noqa: F401
from megalite.data.plan import DataRecord  # SHIM
from megalite.data.resume import batch_sizes_from_flags as earlier_paces  # SHIM
from megalite.data.resume import config_from_checkpoint as earlier_config  # SHIM
from megalite.data.resume import plan_from_flags as earlier_plan  # SHIM
