from megalite.config.parallel import PLAIN_KERNELS as PLAIN_KERNELS  # SHIM
from megalite.config.parallel import SHARDING_STRATEGIES as SHARDING_STRATEGIES  # SHIM
from megalite.config.parallel import ComputeConfig as ComputeConfig  # SHIM
from megalite.config.parallel import ParallelConfig as ParallelConfig  # SHIM
