# ruff: noqa: F401
from megalite.data.dataloader import Sampler as Timeline  # SHIM
