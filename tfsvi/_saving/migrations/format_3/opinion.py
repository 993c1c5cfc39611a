"""A classifier's second opinion: a Gaussian process's logits, averaged with the network's."""

import dataclasses

import tensorflow as tf

from tfsvi._saving.migrations.format_3.kernel import Kernel
from tfsvi._saving.migrations.format_3.readings import Readings
from tfsvi._utils.arguments import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Opinion:
    """logits = sharpness * (network_share * the network's + (1 - network_share) * its own)."""

    kernel: Kernel
    coefficients: Array  # of its own logits, `[1 + features, logits]`
    network_share: float
    sharpness: float

    def logits(self, readings: Readings) -> tf.Tensor:
        latent, location = map(tf.convert_to_tensor, (readings.latent, readings.location))
        scaled = self.sharpness * (1 - self.network_share) * self.coefficients
        own = self.kernel.features(location) @ scaled[1:] + scaled[0]
        return own + self.sharpness * self.network_share * latent
