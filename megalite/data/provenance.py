# ruff: noqa: F401, I001
from megalite.data.indexed_dataset import Provenance  # SHIM
from megalite.data.indexed_dataset import read_provenance  # SHIM
from megalite.data.indexed_dataset import write_provenance  # SHIM
