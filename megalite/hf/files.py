"""The files of a conversion: reading a Hugging Face model's weights, and writing the output folder atomically.

The output folder is filled so that a failed, killed or concurrent conversion does no harm:

    FOLDER/unfinished/lock         locked by the running conversion; the kernel releases it when that is killed
    FOLDER/unfinished/draft-XXXX/  the new files. They are inside FOLDER, because it may be a mount point
    FOLDER/unfinished/moving.json  their names, once they have begun to move into FOLDER
"""

import fcntl
import functools
import json
import os
import pickle
import re
import shutil
import signal
import sys
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megalite.data.tokenizer.base import error_summary
from megalite.data.tokenizer.huggingface import download_from_hub, read_json_object
from megalite.errors import UserError
from megalite.fs import STOP_SIGNALS, AtomicWrite, fsync, signal_handler
from megalite.hf.family import Family
from megalite.hf.state_dict import LM_HEAD

SAFETENSORS_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_UNFINISHED = "unfinished"
_LOCK = "lock"
_MOVING = "moving.json"


def model_folder(name: str, files: Sequence[str]) -> Path:
    """Return a local folder as it is, or for a name on the Hub a folder with those of `files` that it has."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1:
        raise UserError(f"{name} is not a folder; give the one that holds config.json, or a name on the Hub")
    return download_from_hub(name, files, f"{name} is not a folder", progress=sys.stderr.isatty())


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None unless it is a plain floating-point type


class HFWeights:
    """The tensors in safetensors or pytorch_model.bin files, under the names that the family's CausalLM class has.

    No file stays mapped between reads, so none stays in memory.
    """

    def __init__(self, name: str, family: Family) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._load_unmappable = functools.lru_cache(maxsize=1)(_load_pickle)
        for file in _find_weight_files(name):
            for stored in self._list(file):
                hf_name = stored.key
                if hf_name != LM_HEAD and not hf_name.startswith(f"{family.base_model}."):
                    hf_name = f"{family.base_model}.{hf_name}"
                for alias, module in family.module_aliases.items():
                    hf_name = hf_name.replace(alias, module)
                if hf_name in self.tensors:
                    raise UserError(f"{hf_name} is stored twice, in {self.tensors[hf_name].file.name} and {file.name}")
                if not re.fullmatch(family.buffers, hf_name):
                    self.tensors[hf_name] = stored

    def read(self, hf_name: str) -> Tensor:
        stored = self.tensors[hf_name]
        if stored.file.suffix != ".safetensors":
            return self._unpickle(stored.file)[stored.key].detach().clone()
        with safe_open(stored.file, "pt") as opened:
            return opened.get_tensor(stored.key).clone()

    def _list(self, file: Path) -> Iterator[StoredTensor]:
        if file.suffix != ".safetensors":
            for key, tensor in self._unpickle(file).items():
                dtype = tensor.dtype if tensor.dtype in _FLOAT_DTYPES.values() else None
                yield StoredTensor(file, key, tuple(tensor.shape), dtype)
            return
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    header = opened.get_slice(key)
                    yield StoredTensor(file, key, tuple(header.get_shape()), _FLOAT_DTYPES.get(header.get_dtype()))
        except SafetensorError as error:
            raise UserError(f"{file} is damaged, or a Git LFS pointer: {error}") from None

    def _unpickle(self, file: Path) -> dict[str, Tensor]:
        return _load_pickle(file, mmap=True) if zipfile.is_zipfile(file) else self._load_unmappable(file)


def _find_weight_files(name: str) -> list[Path]:
    """Look in the order in which transformers does, so that only one format is downloaded."""
    for single_file in (SAFETENSORS_FILE, "pytorch_model.bin"):
        folder = model_folder(name, [single_file, single_file + INDEX_SUFFIX])
        if (folder / single_file).is_file():
            return [folder / single_file]
        index = folder / (single_file + INDEX_SUFFIX)
        if index.is_file():
            weight_map = read_json_object(index).get("weight_map")
            shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
            if not shards or any(Path(shard).name != shard for shard in shards):
                raise UserError(f"{index} is damaged: its weight_map should name files in the same folder")
            folder = model_folder(name, shards)
            missing = [shard for shard in shards if not (folder / shard).is_file()]
            if missing:
                raise UserError(f"{index} names {', '.join(missing)}, which {name} lacks")
            return [folder / shard for shard in shards]
    raise UserError(f"{name} has no {SAFETENSORS_FILE} or pytorch_model.bin, nor an index of their shards")


def _load_pickle(file: Path, mmap: bool = False) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:  # torch's message advises running the file's code
        raise UserError(f"{file} is damaged, or holds more than tensors and could run code") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{file} is damaged: {error_summary(error)}") from None
    if not isinstance(content, dict) or not all(isinstance(k, str) and torch.is_tensor(x) for k, x in content.items()):
        raise UserError(f"{file} is not a dictionary of tensors")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def check_output_folder(flag: str, folder: Path) -> None:
    """Refuse a folder that is not new or empty. The leftovers of a killed conversion do not count."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is a file; give a new or empty folder")
    entries = {path.name for path in folder.iterdir()}
    unfinished = folder / _UNFINISHED
    if (unfinished / _LOCK).is_file() or (unfinished.is_dir() and not any(unfinished.iterdir())):
        entries -= {_UNFINISHED, *_half_moved(unfinished)}
    if entries == {_UNFINISHED}:
        raise _leftover_error(flag, folder)
    if entries:
        raise UserError(f"{flag} {folder} already holds {min(entries)}; give a new or empty folder")


@contextmanager
def atomic_output_folder(flag: str, folder: Path, move_last: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary folder, whose entries move into `folder` if the block succeeds and are removed otherwise.

    `move_last` names the entries that make the folder loadable.
    """
    check_output_folder(flag, folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    unfinished = folder / _UNFINISHED
    try:
        with _locked(flag, folder):
            check_output_folder(flag, folder)  # another conversion may have finished meanwhile
            _remove_leftovers(folder)
            temporary = unfinished / f"draft-{uuid.uuid4().hex[:8]}"
            temporary.mkdir()
            try:
                yield temporary
                _commit(temporary, folder, move_last)
            finally:
                with signal_handler(signal.SIG_IGN, *STOP_SIGNALS), suppress(OSError):
                    _remove_leftovers(folder)
    finally:
        with suppress(OSError):
            for path in (unfinished, *created):
                path.rmdir()  # fails unless it is empty


@contextmanager
def _locked(flag: str, folder: Path) -> Iterator[None]:
    path = folder / _UNFINISHED / _LOCK
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
        created = True
    except FileExistsError:
        created = False
    busy = UserError(f"another conversion is writing to {flag} {folder}; wait for it, or give another folder")
    with path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:  # no locks, as on Lustre without its flock option, so the file's creator may be alive
            if not created:
                raise _leftover_error(flag, folder) from None
        if not path.exists() or not os.path.samestat(path.stat(), os.fstat(lock.fileno())):
            raise busy  # its holder removed the file just as this process opened it
        try:
            yield
        finally:
            with suppress(OSError):
                if list(path.parent.iterdir()) == [path]:  # otherwise it stays, to mark the rest as a conversion's
                    path.unlink()


def _leftover_error(flag: str, folder: Path) -> UserError:
    return UserError(
        f"{flag} {folder} already holds {_UNFINISHED}; if a conversion left that and is no longer running, "
        f"delete {folder} and try again"
    )


def _commit(temporary: Path, folder: Path, move_last: Sequence[str]) -> None:
    for path in temporary.rglob("*"):
        fsync(path)
    names = [path.name for path in temporary.iterdir() if path.name not in move_last]
    names += move_last
    with AtomicWrite() as write:
        write.create(temporary.with_name(_MOVING)).write(json.dumps({"draft": temporary.name, "names": names}).encode())
    with signal_handler(signal.SIG_IGN, *STOP_SIGNALS):
        for name in names:
            (temporary / name).rename(folder / name)
        fsync(folder)


def _half_moved(unfinished: Path) -> list[str]:
    """Return the entries that a conversion moved into the folder without getting to the last one."""
    record = read_json_object(unfinished / _MOVING)
    if not record:
        return []
    moved = [name for name in record["names"] if not (unfinished / record["draft"] / name).exists()]
    return [] if moved == record["names"] else moved


def _remove_leftovers(folder: Path) -> None:
    unfinished = folder / _UNFINISHED
    half_moved = _half_moved(unfinished)
    leftovers = [path for path in folder.iterdir() if path.name in half_moved]
    leftovers += [path for path in unfinished.iterdir() if path.name != _LOCK]
    for path in leftovers:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
