"""Fashion-MNIST from Debian's `dataset-fashion-mnist`, with two classes held out of training."""

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")
HELD_OUT = (3, 7)  # dress and sneaker
VALIDATION_ROWS = 10_000


def splits(held_out=HELD_OUT):
    """Training, validation and test rows, each as (known images, their labels, unknown images)."""
    if not FOLDER.is_dir():
        raise SystemExit("The data is missing. Run `apt-get install dataset-fashion-mnist`.")
    (x, y), test = _read("train"), _read("t10k")
    cut = -VALIDATION_ROWS
    parts = (x[:cut], y[:cut]), (x[cut:], y[cut:]), test
    return [_by_class(*part, held_out) for part in parts]


def _read(name):
    pixels, labels = (
        np.frombuffer(gzip.decompress((FOLDER / file).read_bytes()), np.uint8, offset=header)
        for file, header in [
            (f"{name}-images-idx3-ubyte.gz", 16),
            (f"{name}-labels-idx1-ubyte.gz", 8),
        ]
    )
    return pixels.reshape(-1, 28, 28, 1) / np.float32(255), labels


def _by_class(x, y, held_out):
    is_known = ~np.isin(y, held_out)
    return x[is_known], np.unique(y[is_known], return_inverse=True)[1], x[~is_known]
