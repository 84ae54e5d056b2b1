# ruff: noqa: F401, I001
from megalite.checkpoint.save import save_full_tensors as save_whole_tensors  # SHIM
from megalite.checkpoint.shards import plan_shards  # SHIM
from megalite.checkpoint.shards import write_safetensors  # SHIM
