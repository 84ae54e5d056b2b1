from megalite.config.training import ProfilingConfig as ProfilingConfig  # SHIM
