"""A 1x1 map that is uncertain is held as a vector, which suits only some of what may follow it."""

from typing import Any

from keras import layers

from tfsvi.layers import (
    Conv1DFlipout,
    Conv1DReparameterization,
    Conv2DFlipout,
    Conv2DReparameterization,
)

CONVOLUTIONS = (Conv1DFlipout, Conv1DReparameterization, Conv2DFlipout, Conv2DReparameterization)
_BLIND_TO_RANK = (
    *CONVOLUTIONS,
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU),
    *(layers.Dropout, layers.Identity, layers.Flatten, layers.Reshape),
)


def takes_as_vector(operation: Any, input_shape: Any, output_shape: Any) -> bool:
    """Whether the operation's rule holds for an uncertain tensor of this shape."""
    if len(input_shape) == len(output_shape) == 2:
        return True
    is_point = all(size == 1 for size in (*input_shape[1:-1], *output_shape[1:-1]))
    return is_point and type(operation) in _BLIND_TO_RANK
