"""Python imports this at start-up, so every process on a null GPU has values, however it was launched."""

from tests.null_gpu import values

values.install()
