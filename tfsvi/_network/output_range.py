"""The values that training can move a network's outputs to."""

from collections.abc import Sequence

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._network.signature import Signature
from tfsvi._network.structure import outputs_for
from tfsvi._utils.arguments import Array

_PUSH, _FAR = 1e12, 1e7
_MOST_VARIABLES = 32


def output_range(
    network: keras.Layer, signature: Signature, inputs: Sequence[Array], output: int
) -> tuple[Array, Array]:
    """The lowest and the highest value of each output, which are infinite unless it is bounded.

    It pushes each of the last weights far both ways, so it finds a bound however that is written.
    """
    x, random = [each[:4] for each in inputs], np.random.default_rng(0)
    low, high = np.array(np.inf), np.array(-np.inf)
    for variable in private_keras.learned_variables(network)[::-1][:_MOST_VARIABLES]:
        push = random.choice([-_PUSH, _PUSH], variable.shape)
        for value in (push, -push):
            with keras.StatelessScope([(variable, value)]):
                outputs = keras.tree.flatten(outputs_for(network, signature, x))[output]
            rows = np.asarray(outputs, np.float32).reshape(-1, outputs.shape[-1])
            low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
        if (low < -_FAR).all() and (high > _FAR).all():
            break
    return np.where(low < -_FAR, -np.inf, low), np.where(high > _FAR, np.inf, high)
