# ruff: noqa: F401, I001
from megalite.data.dataloader import BatchLoader  # SHIM
from megalite.data.dataloader import Collator  # SHIM
from megalite.data.dataloader import Dataset  # SHIM
