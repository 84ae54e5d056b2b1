"""The weight files of a Hugging Face model: safetensors or pytorch_model.bin, whole or in shards."""

import functools
import pickle
import re
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megalite.errors import UserError
from megalite.hf.families import MIXTRAL, Family
from megalite.hf.files import fetch, gist, read_json
from megalite.hf.tensors import THEIR_HEAD

WEIGHTS = "model.safetensors"
INDEX = ".index.json"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class Weights:
    """Tensors under the names of the family's class with a head. No file stays mapped, so none stays in memory."""

    def __init__(self, name: str, family: Family) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}  # None for what is no plain floating-point type
        self._places: dict[str, tuple[Path, str]] = {}
        self._load_unmappable = functools.lru_cache(maxsize=1)(_load_pickle)
        for file in _find_files(name):
            for key, shape, dtype in self._list(file):
                full = key if key == THEIR_HEAD or key.startswith(f"{family.body}.") else f"{family.body}.{key}"
                if family is MIXTRAL:  # transformers 5 can save it under either name
                    full = full.replace(".mlp.", ".block_sparse_moe.")
                if full in self._places:
                    raise UserError(f"{full} is stored twice, in {self._places[full][0].name} and {file.name}")
                if not re.fullmatch(family.buffers, full):
                    self.shapes[full], self.dtypes[full], self._places[full] = shape, dtype, (file, key)

    def read(self, name: str) -> Tensor:
        file, key = self._places[name]
        if file.suffix != ".safetensors":
            return self._unpickle(file)[key].detach().clone()
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(key).clone()

    def rename(self, old: str, new: str) -> None:
        self.shapes[new], self.dtypes[new], self._places[new] = self.shapes[old], self.dtypes[old], self._places[old]
        self.drop(old)

    def drop(self, name: str) -> None:
        del self.shapes[name], self.dtypes[name], self._places[name]

    def _list(self, file: Path) -> list[tuple[str, tuple[int, ...], torch.dtype | None]]:
        if file.suffix != ".safetensors":
            tensors = self._unpickle(file).items()
            return [(key, tuple(x.shape), x.dtype if x.dtype in _DTYPES.values() else None) for key, x in tensors]
        try:
            with safe_open(file, "pt") as opened:
                slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                return [(key, tuple(x.get_shape()), _DTYPES.get(x.get_dtype())) for key, x in slices.items()]
        except SafetensorError as error:
            raise UserError(f"{file} is damaged, or a Git LFS pointer: {error}") from None

    def _unpickle(self, file: Path) -> dict[str, Tensor]:
        return _load_pickle(file, mmap=True) if zipfile.is_zipfile(file) else self._load_unmappable(file)


def _find_files(name: str) -> list[Path]:
    """In the order in which transformers looks, so that the Hub is asked for one kind only."""
    for whole in (WEIGHTS, "pytorch_model.bin"):
        folder = fetch(name, [whole, whole + INDEX])
        if (folder / whole).is_file():
            return [folder / whole]
        if (index := folder / (whole + INDEX)).is_file():
            places = read_json(index).get("weight_map")
            shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise UserError(f"{index} is damaged: its weight_map should name files in the same folder")
            folder = fetch(name, shards)
            if missing := [shard for shard in shards if not (folder / shard).is_file()]:
                raise UserError(f"{index} names {', '.join(missing)}, which {name} lacks")
            return [folder / shard for shard in shards]
    raise UserError(f"{name} has no {WEIGHTS} or pytorch_model.bin, nor an index of their shards")


def _load_pickle(file: Path, mmap: bool = False) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:  # torch's message advises running the file's code
        raise UserError(f"{file} is damaged, or holds more than tensors and could run code") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{file} is damaged: {gist(error)}") from None
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(x) for k, x in content.items()):
        raise UserError(f"{file} is not a dictionary of tensors")
    return content
