# ruff: noqa: F401
from megalite.data.gpt_dataset import Corpus  # SHIM
