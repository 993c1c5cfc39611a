"""The weights that a steered fit ends with."""

import keras
import numpy as np
import pytest

from tfsvi._training.distributed.cluster import Solo
from tfsvi._training.steering.best import BestWeights


@pytest.mark.parametrize(
    ("rise", "groups", "kept"),
    [
        (np.resize([1.1, -0.9], 100), np.arange(100), 2),
        (np.resize([1.3, -0.7], 100), np.arange(100), 1),
        (np.resize([1.3, -0.7], 100), np.arange(100) % 4, 2),
        (np.r_[np.nan, np.zeros(99)], np.arange(100), 1),
    ],
)
def test_the_best_weights_come_back_only_beyond_chance(rise, groups, kept):
    weight, losses = keras.Variable(1.0), np.linspace(0, 50, 100)
    best = BestWeights([weight], None, Solo())
    best.offer(losses, groups)
    weight.assign(2.0)
    best.finish(lambda: losses + rise, is_short=False)
    assert weight.numpy() == kept
    assert best.resume()
    assert weight.numpy() == 2
