from megalite.config.training import CheckpointConfig as CheckpointConfig  # SHIM
