from megalite.config.data import SENTENCEPIECE_TYPES as SENTENCEPIECE_TYPES  # SHIM
from megalite.config.data import TOKENIZER_NEEDS as TOKENIZER_NEEDS  # SHIM
from megalite.config.data import TokenizerConfig as TokenizerConfig  # SHIM
