"""The master weights of --use-precision-aware-optimizer.

Transformer Engine's Adam keeps only the low 16 bits of each fp32 master weight, as an int16 remainder. The bf16 weight
holds the high bits, plus one if the remainder is negative. Megatron saves a remainder as int16, or, in the layouts
that gather the optimizer's state, as an fp32 number of the same value. The moments are always saved as fp32.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megalite.checkpoint.megatron.lazy import Lazy
from megalite.checkpoint.megatron.pickles import plain_value
from megalite.core.sharding import Box

_INT16 = torch.iinfo(torch.int16)
_SAMPLE = 16  # elements; even a norm's gain is longer


def check_master_dtype(args: Mapping[str, Any]) -> None:
    if args.get("use_precision_aware_optimizer") and plain_value(args.get("main_params_dtype")) == "fp16":
        raise ValueError("the master weights of --main-params-dtype fp16 cannot be checked against the model's")


def possible(args: Mapping[str, Any]) -> bool:
    """The values must tell the rest: CPU offload, and Transformer Engine before 2.1, keep whole master weights."""
    return bool(args.get("use_precision_aware_optimizer") and args.get("bf16"))


def in_buffer(masters: Lazy, args: Mapping[str, Any]) -> bool:
    """Whether a flat buffer holds remainders."""
    return possible(args) and _fit_int16(masters.read(Box((0,), (min(_SAMPLE, masters.shape[0]),))))


def are_remainders(stored: Tensor, weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and _fit_int16(stored)


def master(remainders: Tensor, weight: Tensor) -> Tensor:
    high_bits = weight.float().view(torch.int32)
    bits = high_bits + remainders.to(torch.int32)  # a negative remainder takes back the one that was added
    return bits.view(torch.float32)


def _fit_int16(values: Tensor) -> bool:
    return torch.equal(values, values.clamp(_INT16.min, _INT16.max).round())
