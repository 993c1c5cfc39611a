"""A model's posterior at one moment, with its noise drawn once."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._network.survey import single_output
from tfsvi._precision import in_float32, widened
from tfsvi._prediction.baked_kernel import BakedKernel, constant
from tfsvi._prediction.baked_noise import baked_noise
from tfsvi._prediction.dense_stack import Stage, dense_stack
from tfsvi._prediction.flipped_kernel import FlippedKernel
from tfsvi._prediction.folding import inputs_of, run_folded
from tfsvi._prediction.guided import GuidedStack, can_guide, factor_bytes, guided_copies
from tfsvi._prediction.moments.walk import MOST_POINTS, outputs_by_moments
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._sampling import sampling


class Snapshot:
    """Runs the user's own network on copies of its weights, so its graphs hold only constants.

    `balanced` noise is arranged across the samples to remove much of the Monte Carlo error.
    Without it, the kernels are independent draws.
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
        self._seed = seed
        self._balanced = balanced
        self._kernels = {
            id(layer): BakedKernel(layer, samples, [*seed, 1 + index], balanced)
            for index, layer in enumerate(inspector.layers)
            if layer.built
        }
        self._flipped = {
            id(layer): FlippedKernel(layer, samples, [*seed, 1 + index])
            for index, layer in enumerate(inspector.layers)
            if layer.built and FlippedKernel.suits(layer, samples)
        }
        self._output_noises: dict[frozenset[int], dict[int, tf.Tensor]] = {}
        if not self.likelihood.built:
            raise ValueError(
                "`model` has a subclassed network whose inputs are not known yet. Call `fit`, or "
                "call the model on a batch."
            )
        variables = [*inspector.network.variables, *self.likelihood.variables]
        self._state = [(variable, tf.constant(variable.numpy())) for variable in variables]
        attributes = tensor_attributes(inspector.network)
        self._attributes = [(layer, name, widened(tensor)) for layer, name, tensor in attributes]

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Inside, the network and the likelihood have the values that were copied."""
        current = tensor_attributes(self.inspector.network)
        try:
            for layer, name, tensor in self._attributes:
                vars(layer)[name] = tensor
            with keras.StatelessScope(self._state), in_float32(self.inspector.network):
                yield
        finally:
            for layer, name, tensor in current:
                vars(layer)[name] = tensor

    def outputs(
        self,
        signature: Signature,
        inputs: Sequence[tf.Tensor],
        method: str,
        for_summary: bool = False,
    ) -> tf.Tensor:
        """The network's raw outputs, `[samples, batch, ..., width]`, in float32."""
        survey = self.inspector.survey(signature)
        *_, last = self._kernels
        network, x = self.inspector.network, signature.pack(inputs)

        def sample(layer: VariationalLayer, values: tf.Tensor, copies: int) -> tf.Tensor:
            baked = self._kernels[id(layer)]
            if method == "local" and id(layer) in survey.once_per_row:
                noise = self._output_noise(survey.once_per_row)[id(layer)]
                return baked.draw_outputs(values, copies, noise, is_last=id(layer) == last)
            if method == "local" and id(layer) in self._flipped:
                return self._flipped[id(layer)].apply(values, copies)
            return layer._apply_kernels(values, baked.draws, copies=copies)

        def moments(layer: VariationalLayer) -> list[tf.Tensor] | None:
            return self._kernels[id(layer)].moments if id(layer) in survey.once_per_row else None

        with self.frozen():
            if method == "moments":
                return outputs_by_moments(network, x, moments)
            if self._is_guided(signature, method):
                features = inputs_of(self._stack[0].layer, network, x)
                suffice = for_summary and self.likelihood._summarizes_by_moments
                return self._guided.outputs(features, moments_suffice=suffice)
            if not survey.batch_first:  # folding would hand rows to the wrong sample
                passes = [self._one_pass(x, index) for index in range(self.samples)]
                return tf.cast(tf.stack(passes), tf.float32)
            folded = tf.cast(run_folded(network, x, self.samples, sample), tf.float32)
        return tf.reshape(folded, [self.samples, -1, *keras.ops.shape(folded)[1:]])

    def _is_guided(self, signature: Signature, method: str) -> bool:
        # A classifier's error is in the tails of its logits, which two moments do not pin down.
        if method != "local" or self.samples == 1 or self.likelihood._takes_logits:
            return False
        once_per_row = self.inspector.survey(signature).once_per_row
        return once_per_row == self._kernels.keys() and can_guide(self._stack)

    @functools.cached_property
    def _stack(self) -> list[Stage]:
        return dense_stack(self.inspector.network)

    @functools.cached_property
    def _guided(self) -> GuidedStack:
        kernels = [self._kernels[id(stage.layer)] for stage in self._stack]
        return GuidedStack(self._stack, kernels, self.samples, self._seed)

    def _output_noise(self, layers: frozenset[int]) -> dict[int, tf.Tensor]:
        """`[samples, 1, units]` for each layer, made together so that layers are uncorrelated."""
        if layers not in self._output_noises:
            kernels = {key: each for key, each in self._kernels.items() if key in layers}
            units = [k.importance.reshape(-1, 1, k.shape[-1]).sum(axis=0) for k in kernels.values()]
            noise = map(constant, baked_noise(self.samples, units, self._seed))
            self._output_noises[layers] = dict(zip(kernels, noise, strict=True))
        return self._output_noises[layers]

    def reseeded(self, seed: Sequence[int]) -> "Snapshot":
        with self.frozen():
            return Snapshot(
                self.inspector, samples=self.samples, seed=seed, balanced=self._balanced
            )

    def constant_bytes(self, signature: Signature, method: str) -> int:
        """About what a graph of `outputs` holds, found before any noise is drawn."""
        survey = self.inspector.survey(signature)
        total = sum(math.prod(value.shape) * value.dtype.size for _, value in self._state)
        for index, (key, kernel) in enumerate(self._kernels.items()):
            values = math.prod(kernel.shape)
            if method == "moments":  # after the first, the mean's square and its transpose too
                total += 4 * 2 * values * bool(index)
            elif method == "local" and key in survey.once_per_row and survey.batch_first:
                total += 4 * self.samples * kernel.shape[-1]
            elif method == "local" and key in self._flipped and survey.batch_first:
                total += 4 * (self._flipped[key].size - 2 * values)
            else:  # draws take the place of the means and scales that are counted already
                total += 4 * (self.samples - 2) * values
        return total + (factor_bytes(self._stack) if self._is_guided(signature, method) else 0)

    def copies(self, signature: Signature, method: str, for_summary: bool) -> int:
        """The most values that `outputs` holds at once for one value of a plain pass."""
        if self._is_guided(signature, method):
            suffice = for_summary and self.likelihood._summarizes_by_moments
            return guided_copies(self._stack, self.samples, moments_suffice=suffice)
        return MOST_POINTS if method == "moments" else self.samples

    def _one_pass(self, x: Any, index: int) -> tf.Tensor:
        def sample(layer: VariationalLayer, values: tf.Tensor) -> tf.Tensor:
            return layer._apply_kernel(values, self._kernels[id(layer)].draws[index])

        with sampling(sample):
            return single_output(self.inspector.network(x, training=False))


def tensor_attributes(network: keras.Layer) -> list[tuple[keras.Layer, str, tf.Tensor]]:
    """State outside variables: `Normalization.adapt`, for one, leaves its result in tensors."""
    return [
        (layer, name, value)
        for layer in _private_keras.all_layers(network)
        for name, value in vars(layer).items()
        if isinstance(value, tf.Tensor)
    ]
