from megalite.config.training import LoggingConfig as LoggingConfig  # SHIM
from megalite.config.training import RunConfig as RunConfig  # SHIM
from megalite.config.training import VerifyConfig as VerifyConfig  # SHIM
