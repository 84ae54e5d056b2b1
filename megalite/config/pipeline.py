from megalite.config.parallel import Pipeline as Pipeline  # SHIM
from megalite.config.parallel import PipelineConfig as PipelineConfig  # SHIM
