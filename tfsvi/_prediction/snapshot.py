"""A model's posterior at one moment, with its noise drawn once."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._arguments import Array
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._network.survey import single_output
from tfsvi._prediction.baked_noise import baked_noise
from tfsvi._prediction.folding import run_folded
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._estimators import safe_sqrt
from tfsvi.layers._sampling import sampling


class Snapshot:
    """Runs the user's own network on copies of its weights, so its graphs hold only constants.

    `balanced` noise has exactly mean 0 and variance 1 across the samples, which removes much of
    the Monte Carlo error. Without it, the samples are independent draws.
    """

    def __init__(
        self, inspector: Inspector, *, samples: int, seed: Sequence[int], balanced: bool
    ) -> None:
        if not inspector.network.built or not inspector.layers:
            raise ValueError(
                "`model` has no weights yet. Call `fit`, or start its network with `keras.Input`."
            )
        self.inspector = inspector
        self.likelihood = inspector.likelihood
        self.samples = samples
        self._balanced = balanced
        self._kernels = {
            id(layer): _BakedKernel(layer, samples, [*seed, index], balanced)
            for index, layer in enumerate(inspector.layers)
            if layer.built
        }
        if not self.likelihood.built:
            raise ValueError(
                "`model` has a subclassed network whose inputs are not known yet. Call `fit`, or "
                "call the model on a batch."
            )
        variables = [*inspector.network.variables, *self.likelihood.variables]
        self._state = [(variable, tf.constant(variable.numpy())) for variable in variables]
        self._attributes = tensor_attributes(inspector.network)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside, the network and the likelihood have the values that were copied."""
        current = tensor_attributes(self.inspector.network)
        try:
            for layer, name, tensor in self._attributes:
                vars(layer)[name] = tensor
            with keras.StatelessScope(self._state):
                yield
        finally:
            for layer, name, tensor in current:
                vars(layer)[name] = tensor

    def outputs(self, signature: Signature, inputs: Sequence[tf.Tensor], method: str) -> tf.Tensor:
        """The network's raw outputs, `[samples, batch, ..., width]`, in float32."""
        survey = self.inspector.survey(signature)
        network, x = self.inspector.network, signature.pack(inputs)

        def sample(layer: VariationalLayer, values: tf.Tensor, copies: int) -> tf.Tensor:
            baked = self._kernels[id(layer)]
            if method == "local" and id(layer) in survey.once_per_row:
                return baked.draw_outputs(values, copies)
            return layer._apply_kernels(values, baked.draws, copies=copies)

        with self.frozen():
            if not survey.batch_first:  # folding would hand rows to the wrong sample
                passes = [self._one_pass(x, index) for index in range(self.samples)]
                return tf.cast(tf.stack(passes), tf.float32)
            folded = tf.cast(run_folded(network, x, self.samples, sample), tf.float32)
        return tf.reshape(folded, [self.samples, -1, *keras.ops.shape(folded)[1:]])

    def reseeded(self, seed: Sequence[int]) -> "Snapshot":
        with self.frozen():
            return Snapshot(
                self.inspector, samples=self.samples, seed=seed, balanced=self._balanced
            )

    def constant_bytes(self, signature: Signature, method: str) -> int:
        """About what a graph of `outputs` holds, found before any noise is drawn."""
        survey = self.inspector.survey(signature)
        total = sum(math.prod(value.shape) * value.dtype.size for _, value in self._state)
        for key, kernel in self._kernels.items():
            is_local = method != "weights" and key in survey.once_per_row and survey.batch_first
            values = math.prod(kernel.shape)
            # Drawn kernels take the place of the means and scales that are counted already.
            total += 4 * (
                self.samples * kernel.shape[-1] if is_local else (self.samples - 2) * values
            )
        return total

    def _one_pass(self, x: Any, index: int) -> tf.Tensor:
        def sample(layer: VariationalLayer, values: tf.Tensor) -> tf.Tensor:
            return layer._apply_kernel(values, self._kernels[id(layer)].draws[index])

        with sampling(sample):
            return single_output(self.inspector.network(x, training=False))


class _BakedKernel:
    """One layer's posterior and noise. Every row shares the noise, so answers repeat."""

    def __init__(
        self, layer: VariationalLayer, samples: int, seed: list[int], balanced: bool
    ) -> None:
        # Computed here, not in the graph: TFLite's softplus rounds small scales to zero.
        self._mean, self._stddev = (each.numpy().astype(np.float32) for each in layer._posterior())
        self._samples, self._seed, self._balanced = samples, seed, balanced
        self.shape = self._mean.shape

    @functools.cached_property
    def draws(self) -> tf.Tensor:
        """`[samples, *kernel shape]`."""
        return _constant(self._mean + self._stddev * self._noise(self._mean.shape))

    def draw_outputs(self, inputs: tf.Tensor, copies: int) -> tf.Tensor:
        """Local reparameterization: `[copies * batch, features]` to `[samples * batch, units]`."""
        kernel_mean, kernel_variance, noise = self._local
        units = kernel_mean.shape[1]
        x = tf.cast(inputs, tf.float32)
        # An export's report knows the constants by these ops' names.
        mean = tf.reshape(tf.matmul(x, kernel_mean, name="mean"), [copies, -1, units])
        variance = tf.matmul(tf.square(x), kernel_variance, name="variance")
        stddev = tf.reshape(safe_sqrt(variance), [copies, -1, units])
        outputs = mean + tf.multiply(stddev, noise, name="noise")
        return tf.cast(tf.reshape(outputs, [-1, units]), inputs.dtype)

    @functools.cached_property
    def _local(self) -> list[tf.Tensor]:
        noise = self._noise((1, self._mean.shape[1]))
        return [_constant(each) for each in (self._mean, self._stddev**2, noise)]

    def _noise(self, shape: tuple[int, ...]) -> Array:
        return baked_noise(self._samples, shape, self._seed, balanced=self._balanced)


def _constant(array: Array) -> tf.Tensor:
    with tf.init_scope():  # it outlives the trace that first asks for it
        return tf.constant(array)


def tensor_attributes(network: keras.Layer) -> list[tuple[keras.Layer, str, tf.Tensor]]:
    """State outside variables: `Normalization.adapt`, for one, leaves its result in tensors."""
    return [
        (layer, name, value)
        for layer in _private_keras.all_layers(network)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor)
    ]
