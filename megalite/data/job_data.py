# ruff: noqa: F401
from megalite.data.builder import describe_data  # SHIM
from megalite.data.dataloader import JobData, open_data  # SHIM
