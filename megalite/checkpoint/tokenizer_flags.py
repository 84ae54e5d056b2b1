# ruff: noqa: F401
from megalite.checkpoint.tokenizer import stored_tokenizer_flags  # SHIM
