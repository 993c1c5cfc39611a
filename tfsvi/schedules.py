"""An optimizer and a schedule of alpha, for a fit of a known number of steps."""

from typing import Any

import keras
import tensorflow as tf

from tfsvi._utils import arguments

__all__ = ["RisingAlpha", "adam"]


def adam(steps: int | tf.Variable, learning_rate: float = 0.02) -> keras.Optimizer:
    """Adam, with each gradient clipped to norm 1, at a rate that falls to 0 along a cosine.

    Clipping makes a high rate safe, at which the posterior's scales settle in few steps. The
    estimators train with it.

    Args:
        steps: How many there are in the whole of training: the epochs times the batches in each.
            The weights do not change after them. With a variable, one compiled model serves any.
        learning_rate: The first rate. The default suits a hidden layer of 50 units. Use about 0.003
            for a wider or deeper network.

    Example:
        ```python
        model.compile(tfsvi.schedules.adam(steps=200))
        model.fit(x, y, steps_per_epoch=200, verbose=0)
        ```
    """
    rate = arguments.number("learning_rate", learning_rate, minimum=0, inclusive=False)
    decay = keras.optimizers.schedules.CosineDecay(rate, _checked(steps))
    return keras.optimizers.Adam(decay, clipnorm=1.0)


@keras.saving.register_keras_serializable(package="tfsvi")
class RisingAlpha(keras.optimizers.schedules.LearningRateSchedule):
    """An alpha that rises evenly from 0 to 1 over the first 80% of training.

    Units learn before the KL can switch them off, and the end is Bayes' rule. That suits one hidden
    layer of up to about 100 units. A larger network collapses at 1, and needs `alpha="auto"`.

    Args:
        steps: As for `adam`.

    Example:
        ```python
        model.alpha = tfsvi.schedules.RisingAlpha(steps=200)
        ```
    """

    def __init__(self, steps: int | tf.Variable) -> None:
        self.steps = _checked(steps)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        done = tf.cast(step, tf.float32) / tf.cast(self.steps, tf.float32)
        return tf.minimum(done / 0.8, 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"steps": int(self.steps)}


def _checked(steps: Any) -> Any:
    return steps if isinstance(steps, tf.Variable) else arguments.integer("steps", steps, minimum=1)
