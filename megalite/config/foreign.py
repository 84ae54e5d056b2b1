# ruff: noqa: F401
from megalite.config.megatron_flags import filter_megatron_flags as sort_flags  # SHIM
from megalite.config.megatron_flags import flag_table as table  # SHIM
