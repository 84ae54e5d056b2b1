"""This rank's part of a microbatch, and dropout whose masks are the same in every layout."""

import math
from collections.abc import Hashable, Mapping

from torch import Tensor, nn

from megalite.core.context_parallel import split_sequence
from megalite.core.kernels import pointwise
from megalite.core.kernels.attention import DropoutKeys
from megalite.core.mpu import MPU
from megalite.core.replay import host_call
from megalite.core.rng import DropoutMask, DropoutMasks, name_key, token_keys
from megalite.core.tensor_parallel.activations import ActivationSharding
from megalite.core.units import Context, Microbatch
from megalite.errors import UserError
from megalite.model.setup import ModelSetup


def input_batch(context: Context) -> Mapping[str, Tensor]:
    """Return the batch that the model reads. A script's `Model.prepare` may have changed it, but not the loss's."""
    return context.inputs.tensors if isinstance(context.inputs, Microbatch) else context.batch


def batch_tensor(batch: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in batch:
        raise UserError(f"this model needs a dataset of token ids, or of dicts with {name}")
    return batch[name]


def shard_tokens(x: Tensor, mpu: MPU) -> Tensor:
    """From [samples, seq], return this rank's tokens, with the samples end to end."""
    return split_sequence(mpu.row.shard(x), mpu).flatten()


@host_call
def input_tokens(context: Context, name: str, mpu: MPU) -> Tensor:
    """Return this rank's tokens of a tensor in the batch that the model reads."""
    return shard_tokens(batch_tensor(input_batch(context), name), mpu)


def batch_signature(context: Context) -> Hashable:
    """Return what a replay assumes of the microbatch."""

    def describe(batch: Mapping[str, Tensor]) -> Hashable:
        return tuple([(name, x.shape, x.dtype) for name, x in batch.items() if name != "document_offsets"])

    return context.cached("batch signature", lambda: (describe(context.batch), describe(input_batch(context))))


def local_batch_size(context: Context, mpu: MPU) -> int:
    batch = input_batch(context)
    return len(batch.get("tokens", next(iter(batch.values())))) // mpu.row.size


def dropout_keys(context: Context, setup: ModelSetup) -> DropoutKeys:
    """Return a key for each of this rank's tokens. It depends only on the seed and the token's number in the run."""

    def make() -> DropoutKeys:
        mpu = setup.mpu
        samples = local_batch_size(context, mpu)
        first_sample = context.first_sample + mpu.row.index * samples
        batch = input_batch(context)
        length = batch["tokens"].shape[1] if "tokens" in batch else setup.seq_length
        keys = token_keys(setup.seed, first_sample * setup.seq_length, samples * length, mpu.device)
        return DropoutKeys(split_sequence(keys.view(samples, length), mpu), name_key(setup.seed, first_sample))

    return context.cached("dropout keys", make)


class Dropout(nn.Module):
    """Dropout of the [tokens, hidden] residual stream. `name` seeds its masks, so each instance needs another.

    With `column_features`, it takes the output of a `ColumnParallelLinear` with that many outputs instead.
    """

    def __init__(self, name: str, probability: float, setup: ModelSetup, *, column_features: int | None = None) -> None:
        super().__init__()
        if not 0 <= probability < 1:
            raise UserError(f"Dropout {name}: the probability must be at least 0 and below 1, not {probability}")
        self._setup = setup
        self._activations = ActivationSharding(setup.mpu)
        self._has_all_tokens = column_features is not None
        columns = self._activations.local_features(setup.model_config.hidden_size)
        if column_features is not None:
            width = math.ceil(column_features / setup.mpu.tp.size)
            columns = range(setup.mpu.tp.index * width, (setup.mpu.tp.index + 1) * width)
        self.masks = DropoutMasks(name, probability, columns, setup.mpu.device)
        self.scale = self.masks.scale

    def mask(self, context: Context) -> DropoutMask | None:
        """Return the mask, for a compiled function that fuses the dropout. None means that nothing is dropped."""
        if not context.training or self.masks.probability == 0:
            return None
        return self._mask(context)

    @host_call
    def _mask(self, context: Context) -> DropoutMask | None:
        keys = dropout_keys(context, self._setup).tokens.flatten()
        return self.masks.mask(keys if self._has_all_tokens else self._activations.local_tokens(keys))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        mask = self.mask(context)
        if mask and x.shape != (len(mask.tokens), len(mask.columns)):
            raise UserError(
                f"Dropout {self.masks.name} takes {(len(mask.tokens), len(mask.columns))} on this rank, not "
                f"{tuple(x.shape)}; after a column-parallel layer, give its outputs as column_features"
            )
        return pointwise.dropout(x, mask, self.scale)
