# ruff: noqa: F401, I001
from megalite.data.builder import JobData  # SHIM
from megalite.data.builder import describe_data  # SHIM
from megalite.data.builder import open_data  # SHIM
