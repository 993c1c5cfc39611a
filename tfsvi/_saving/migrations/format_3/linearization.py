"""The weights' term: the slopes of an output along the weights of the network's last layers."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfsvi._saving.migrations.format_3.readings import Readings
from tfsvi._utils.arguments import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Linearization:
    """Features whose weights are the changes of the network's own, the last bias aside."""

    projection: Array | None  # of the last layer's inputs, if they are too many
    kernels: Sequence[Array]  # the means that lead from the output down to each hidden stage
    units: Sequence[Array]  # of each hidden stage, those whose weights are included

    def features(self, readings: Readings) -> list[tf.Tensor]:
        """Blocks `[rows, n]`: the last kernel's, and then each hidden kernel's and its bias's."""
        hidden, *lower = readings.inputs
        if self.projection is not None:
            hidden @= np.float64(self.projection)
        blocks = [hidden]
        for slopes, inputs, units in zip(self.slopes(readings), lower, self.units, strict=False):
            if len(units):
                chosen = tf.gather(slopes, units, axis=-1)
                products = inputs[:, :, None] * chosen[:, None]
                blocks += [tf.reshape(products, [-1, inputs.shape[-1] * len(units)]), chosen]
        return blocks

    def slopes(self, readings: Readings) -> list[tf.Tensor]:
        """Of the output along each hidden stage's units, before their activation."""
        found: list[tf.Tensor] = []
        for kernel, slopes in zip(self.kernels, readings.slopes, strict=False):
            backward = np.float64(kernel.T)
            found.append(slopes * (found[-1] @ backward if found else backward))
        return found
