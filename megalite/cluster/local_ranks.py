from megalite.cluster.launch import LocalRanks  # noqa: F401  # SHIM
