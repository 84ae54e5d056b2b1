from megalite.cluster.signals import compilers_shielded_from  # noqa: F401  # SHIM
