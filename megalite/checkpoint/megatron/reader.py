"""A Megatron checkpoint as whole tensors under megalite's names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from megalite.checkpoint.manifest import RunMetadata
from megalite.checkpoint.megatron import experts, flat, names, releases, remainders, review
from megalite.checkpoint.megatron.args import translate_flags
from megalite.checkpoint.megatron.dist_format import DistFormat
from megalite.checkpoint.megatron.lazy import Lazy
from megalite.checkpoint.megatron.pickles import MALFORMED, reading
from megalite.checkpoint.megatron.progress import add_optimizer, stored_position, stored_schedule
from megalite.checkpoint.megatron.torch_format import TorchFormat
from megalite.core.sharding import Box
from megalite.core.train_state import TrainState
from megalite.errors import UserError
from megalite.fs import retrying, transient_cause

# For each optimizer, megalite's names for its moments, and Megatron's.
_MOMENTS = {"adam": {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}, "sgd": {"momentum": "momentum_buffer"}}


class _UnreadableOptimizer(UserError):
    """The weights are still good."""


class MegatronCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._header_error: _UnreadableOptimizer | None = None
        self._checked: set[tuple[str, Box]] = set()
        with reading(path):
            self._format = _open_format(path)
            common, args = self._format.common, self._format.args
            self._legacy = "language_model" in common.get("model", common.get("model0", {}))
            findings = review.findings(args, legacy=self._legacy)
            self.unsupported: Sequence[str] = findings.unsupported
            self.warnings: Sequence[str] = [*findings.warnings, *releases.ignored_arguments(args, legacy=self._legacy)]
            self._members = experts.group(self._format.weights, args.get("num_experts") or 0)
            self._weights = {name: self._stack(name, self._format.weights.get) for name in self._members}
            self.shapes = {name: weight.shape for name, weight in self._weights.items() if weight}
            released = path.name == "release" or common.get("iteration", "release") == "release"
            has_optimizer = bool(common.get("optimizer")) and not released
            self._moments = _MOMENTS.get(args.get("optimizer", "adam"), {}) if has_optimizer else {}
            self.states = ["weight", *self._moments]
            self.run = self._record(released)
        if self._moments:
            try:
                with self._decoding():
                    remainders.check_master_dtype(args)
                    add_optimizer(self.run.progress, self._format.optimizer_header(), adam="exp_avg" in self._moments)
            except _UnreadableOptimizer as error:
                self._header_error = error

    def read(self, state: str, name: str, box: Box) -> Tensor:
        return retrying(lambda: self._read(state, name, box), self.path)

    def _read(self, state: str, name: str, box: Box) -> Tensor:
        """A box's moments are given only if its master weights, found in the same way, agree with the model's."""
        if not names.is_trained(name):
            return self._model_weight(name, box) if state == "weight" else torch.zeros(box.shape)
        if state == "weight":
            weight = self._model_weight(name, box)
            with suppress(_UnreadableOptimizer):  # only a load of the moments needs to know
                return self._master(name, box, weight) if self._moments else weight
            return weight
        if self._header_error:
            raise self._header_error
        if (name, box) not in self._checked:
            self._master(name, box, self._model_weight(name, box))
        with self._decoding():
            return _floats(self._optimizer_tensor(self._moments[state], name), box, name)

    def _stack(self, name: str, find: Callable[[str], Lazy | None]) -> Lazy | None:
        found = list(filter(None, map(find, self._members[name])))
        return experts.stack(name, found, bool(self._format.args.get("swiglu"))) if found else None

    def _optimizer_tensor(self, state: str, name: str) -> Lazy | None:
        return self._stack(name, lambda member: self._format.optimizer_tensor(state, member))

    def _model_weight(self, name: str, box: Box) -> Tensor:
        with reading(self.path):
            return _floats(self._weights[name], box, name)

    def _master(self, name: str, box: Box, weight: Tensor) -> Tensor:
        with self._decoding():
            stored = self._optimizer_tensor(flat.MASTER, name)  # in fp32, the plain optimizer has no copy
            master = weight if stored is None else stored.read(box)
            if stored is not None and not flat.rounds_to(master, weight):
                master = self._master_from_remainders(name, master, weight)
        self._checked.add((name, box))
        return master

    def _master_from_remainders(self, name: str, stored: Tensor, weight: Tensor) -> Tensor:
        if not (remainders.possible(self._format.args) and remainders.are_remainders(stored, weight)):
            raise ValueError(f"its copy of {name} differs from the model's")
        return remainders.master(stored, weight)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError, *MALFORMED) as error:
            if io_error := transient_cause(error):  # or a load of the weights would pass over their fp32 copies
                raise io_error from None
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise _UnreadableOptimizer(
                f"the optimizer state of {self.path} cannot be read: {cause}; "
                "--no-load-optim or --finetune loads the weights without it"
            ) from error

    def _record(self, released: bool) -> RunMetadata:
        common, args = self._format.common, self._format.args
        flags = translate_flags(review.nearest_supported(args), self.path, legacy=self._legacy)
        vocab_size = self.shapes[names.WORDS][0]
        layers = {names.layer_of(name) for name in self.shapes} - {None}
        if layers != set(range(flags["num_layers"])):
            raise ValueError(f"it holds {len(layers)} layers, and its arguments say {flags['num_layers']}")
        return RunMetadata(
            origin="megatron",
            flags=flags | {"padded_vocab_size": vocab_size},
            vocab_size=vocab_size,
            tokenizer="",
            schedule={} if released else stored_schedule(common, args),
            train_samples=args.get("train_samples")
            or (args.get("train_iters") or 0) * (args.get("global_batch_size") or 0),
            progress=TrainState() if released else stored_position(common, args),
        )


def _open_format(path: Path) -> TorchFormat | DistFormat:
    if (path / "metadata.json").exists():
        return DistFormat(path)
    if any(path.glob("mp_rank_*/")):
        return TorchFormat(path)
    if any(path.glob("*_model_states.pt")):
        raise UserError(f"{path} is in DeepSpeed's format; convert it to Megatron's torch or torch_dist format")
    raise UserError(f"{path} has no metadata.json: its save never finished, or its format is torch_dcp or fsdp_dtensor")


def _floats(stored: Lazy | None, box: Box, name: str) -> Tensor:
    if stored is None:
        raise KeyError(name)
    if not (values := stored.read(box)).is_floating_point():
        raise ValueError(f"{name} is stored as {values.dtype}")
    return values
