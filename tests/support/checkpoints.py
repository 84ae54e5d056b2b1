"""Reading and damaging saved checkpoints."""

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


def stored_weights(path):
    checkpoint = NativeCheckpoint(path)
    shapes = checkpoint.shapes
    return {name: checkpoint.read("weight", name, Box((0,) * len(shape), shape)) for name, shape in shapes.items()}


def kept(root):
    """The iterations in a folder, with their suffixes: ["2", "4.replaced-1"]."""
    return sorted(path.name.removeprefix("iter_").lstrip("0") for path in root.glob("iter_*"))


def flip_a_bit(path, position=-5):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 1
    path.write_bytes(content)
