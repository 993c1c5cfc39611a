import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import assert_same
from tfsvi.schedules import RisingAlpha, adam


@pytest.mark.parametrize("kind", [int, tf.Variable])
def test_the_rate_falls_as_alpha_rises(kind):
    steps = kind(100)
    optimizer, alpha = adam(steps, 0.5), RisingAlpha(steps)
    both = tf.function(lambda: [optimizer.learning_rate, alpha(optimizer.iterations)])
    for step, expected in [(0, [0.5, 0]), (50, [0.25, 0.625]), (100, [0, 1]), (150, [0, 1])]:
        optimizer.iterations.assign(step)
        assert_same(np.array(both()), np.array(expected))
    if kind is tf.Variable:
        steps.assign(300)
        assert_same(np.array(both()), np.array([0.25, 0.625]))


def test_they_can_be_saved_and_refuse_no_steps():
    config = keras.saving.serialize_keras_object([adam(100), RisingAlpha(100)])
    optimizer, alpha = keras.saving.deserialize_keras_object(config)
    assert (optimizer.clipnorm, float(alpha(40))) == (1, 0.5)
    for make in (adam, RisingAlpha):
        with pytest.raises(ValueError, match="`steps`"):
            make(0)
