from megalite.config.training import OptimizerConfig as OptimizerConfig  # SHIM
from megalite.config.training import ScheduleConfig as ScheduleConfig  # SHIM
