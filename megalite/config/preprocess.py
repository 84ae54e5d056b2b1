# ruff: noqa: F401
from megalite.config.data import MergeConfig as MergeConfig  # SHIM
from megalite.config.data import PreprocessConfig as PreprocessConfig  # SHIM
from megalite.config.megatron_flags import filter_preprocess_flags as set_aside_foreign_flags  # SHIM
