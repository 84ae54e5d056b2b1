import shutil

from megalite.checkpoint.load import NativeCheckpoint
from megalite.core.sharding import Box


def contents(path):
    """Every tensor of a checkpoint, as bytes."""
    checkpoint = NativeCheckpoint(path)
    return {
        (state, name): checkpoint.read(state, name, Box((0,) * len(shape), shape)).numpy().tobytes()
        for name, shape in checkpoint.shapes.items()
        for state in checkpoint.states
    }


def kept(root):
    return sorted(path.name.removeprefix("iter_").lstrip("0") for path in root.glob("iter_*"))


def flip_a_bit(path, position=-5):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 1
    path.write_bytes(content)


def copy_of(root, tmp_path):
    return shutil.copytree(root, tmp_path / "checkpoints")
