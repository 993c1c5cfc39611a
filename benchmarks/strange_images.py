"""Images that a Fashion-MNIST classifier should find strange."""

import numpy as np
import scipy.ndimage
from sklearn.datasets import load_digits


def strange_images(known, unseen):
    """By kind, from familiar images and those of the classes that were left out."""
    random = np.random.default_rng(0)
    digits = scipy.ndimage.zoom(load_digits().images / 16, (1, 2.5, 2.5), order=1)
    kinds = {
        "unseen classes": unseen,
        "digits": np.pad(digits, ((0, 0), (4, 4), (4, 4)))[..., None],
        "noise": random.random(known.shape),
        "inverted": 1 - known,
        "rotated": np.rot90(known, axes=(1, 2)),
        "blank": np.ones_like(known) * random.random((len(known), 1, 1, 1)),
        "unscaled": 255 * known,
    }
    return {name: np.float32(images) for name, images in kinds.items()}
