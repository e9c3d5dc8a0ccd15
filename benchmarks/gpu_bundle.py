"""What the export and the replay share. It needs only NumPy."""

import zlib
from pathlib import Path

import numpy as np

FOLDER = Path("build/gpu")
MODELS = ("resnet18", "resnet50")
BATCHES = (1, 8, 64)


def program_key(part, batch, tf32):
    return f"program {part} {batch} {'tf32' if tf32 else 'float32'}"


def seeded_kernel(name, shape):
    """`RandomState` is the generator whose numbers NumPy keeps the same in every version."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return random.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape).astype(np.float32)


def shifted(image, count):
    """A batch whose rows all differ, made from one image."""
    return np.stack([np.roll(image, 3 * row, axis=1) for row in range(count)])
