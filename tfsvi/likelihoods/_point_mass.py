"""A distribution that gives one exact value a probability of its own."""

from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow_probability import distributions as tfd

Moments = tuple[tf.Tensor, tf.Tensor]


class PointMass(tfd.AutoCompositeTensorDistribution):
    """Exactly `point` with the probability sigmoid(`logits`), and otherwise a draw of `rest`.

    `log_prob` is that of a probability at the point, and of a density elsewhere. TFP's `Inflated`
    has no gradient at a point where the rest's density is 0 or infinite.
    """

    def __init__(self, point: float, logits: tf.Tensor, rest: tfd.Distribution) -> None:
        parameters = {"point": point, "logits": logits, "rest": rest}
        self.point, self.logits, self.rest = point, logits, rest
        super().__init__(rest.dtype, tfd.NOT_REPARAMETERIZED, False, True, parameters)

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: Any = None) -> dict[str, Any]:
        return {
            "logits": tfp.util.ParameterProperties(),
            "rest": tfp.util.BatchedComponentProperties(),
        }

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        is_point, inside = tf.equal(y, self.point), tf.constant(0.5, self.dtype)
        density = self.rest.log_prob(tf.where(is_point, inside, y))  # or the gradient would be NaN
        of_point, of_rest = (tf.math.log_sigmoid(each) for each in (self.logits, -self.logits))
        return tf.where(is_point, of_point, of_rest + density)

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        of_point = tf.sigmoid(self.logits) * tf.cast(y >= self.point, self.dtype)
        return of_point + tf.sigmoid(-self.logits) * self.rest.cdf(tf.nn.relu(y))

    def _mean(self) -> tf.Tensor:
        return with_point_mass(self.point, self.logits, self.rest.mean(), self.rest.variance())[0]

    def _variance(self) -> tf.Tensor:
        return with_point_mass(self.point, self.logits, self.rest.mean(), self.rest.variance())[1]

    def _sample_n(self, n: Any, seed: Any = None) -> tf.Tensor:
        seeds = tfp.random.split_seed(seed)
        is_point = tfd.Bernoulli(self.logits, dtype=tf.bool).sample(n, seeds[0])
        return tf.where(
            is_point, tf.constant(self.point, self.dtype), self.rest.sample(n, seeds[1])
        )


def with_point_mass(point: float, logits: tf.Tensor, mean: Any, variance: Any) -> Moments:
    """The mean and the variance of a `PointMass`, from those of its rest."""
    of_point, of_rest = tf.sigmoid(logits), tf.sigmoid(-logits)
    variance = of_rest * (variance + of_point * tf.square(mean - point))
    # Without a factor of 0, which TFLite's converter folds wrongly.
    return (of_rest * mean + of_point * point if point else of_rest * mean), variance
