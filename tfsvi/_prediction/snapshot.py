"""A model's posterior at one moment, with its noise drawn once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi import _private_keras
from tfsvi._network.graph import Graph, flat_graph, run
from tfsvi._network.inspector import Inspector
from tfsvi._network.saving import network_config, pop_network, require_loadable
from tfsvi._network.signature import Signature
from tfsvi._prediction.baked_kernel import BakedKernel, constant
from tfsvi._prediction.baked_noise import baked_noise
from tfsvi._prediction.dense_stack import Stage, dense_stack
from tfsvi._prediction.flipped_kernel import FlippedKernel
from tfsvi._prediction.folding import run_folded
from tfsvi._prediction.guided import GuidedStack, can_guide, factor_bytes, guided_copies
from tfsvi._prediction.moments.walk import MOST_POINTS, outputs_by_moments
from tfsvi.layers._base import VariationalLayer
from tfsvi.layers._sampling import sampling

_MOST_BYTES = 2**32


class Snapshot:
    """Runs a twin of the network on copies of its weights, so its graphs hold only constants.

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
        self.inspector = inspector = inspector.twin()
        self.likelihood = inspector.likelihood
        self.samples = samples
        self._seed = seed
        self._balanced = balanced
        self._kernels = {
            layer._key: BakedKernel(layer, samples, [*seed, 1 + index], balanced)
            for index, layer in enumerate(inspector.layers)
            if layer.built
        }
        self._flipped = {
            layer._key: FlippedKernel(layer, samples, [*seed, 1 + index])
            for index, layer in enumerate(inspector.layers)
            if layer.built and FlippedKernel.suits(layer, samples)
        }
        self._output_noises: dict[frozenset[object], dict[object, tf.Tensor]] = {}
        self._graphs: dict[Signature, Graph] = {}
        if not self.likelihood.built:
            raise ValueError(
                "`model` has a subclassed network whose inputs are not known yet. Call `fit`, or "
                "call the model on a batch."
            )
        variables = [*inspector.network.variables, *self.likelihood.variables]
        self._state = [(variable, tf.constant(variable.numpy())) for variable in variables]

    def __getstate__(self) -> dict[str, Any]:
        """Keras' config, and the copied values as each layer would save them."""
        inspector, stores = self.inspector, []
        require_loadable(inspector.network)
        with self.frozen():
            for layer in [*_private_keras.all_layers(inspector.network), self.likelihood]:
                layer.save_own_variables(store := dict[str, Any]())
                stores.append({name: np.array(value) for name, value in store.items()})
        return {
            **network_config(inspector.network),
            "likelihood": keras.saving.serialize_keras_object(self.likelihood),
            "signature": inspector.signature and inspector.signature.get_config(),
            "columns": inspector.columns,
            "stores": stores,
            "options": {"samples": self.samples, "seed": self._seed, "balanced": self._balanced},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        network = pop_network(state, safe_mode=False)  # a pickle can run any code anyway
        inspector = Inspector(network, keras.saving.deserialize_keras_object(state["likelihood"]))
        if not inspector.signature:
            inspector.adopt(Signature.from_config(state["signature"]))
        inspector.columns = state["columns"]
        layers = [*_private_keras.all_layers(network), inspector.likelihood]
        for layer, store in zip(layers, state["stores"], strict=True):
            layer.load_own_variables(store)
        Snapshot.__init__(self, inspector, **state["options"])

    def frozen(self) -> keras.StatelessScope:
        """Inside, and for this thread alone, the variables have the values that were copied."""
        return keras.StatelessScope(self._state)

    def outputs(
        self,
        signature: Signature,
        inputs: Sequence[tf.Tensor],
        method: str,
        for_summary: bool = False,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The network's raw outputs, `[samples, batch, ..., width]`, and the guard's features."""
        self._refuse_oversized(signature, method)
        survey, graph = self.inspector.survey(signature), self._graph(signature)
        features: list[tf.Tensor] = []

        def sample(layer: VariationalLayer, values: tf.Tensor, copies: int) -> tf.Tensor:
            key = layer._key
            if key in survey.once_per_row and (copies == 1 or not features):
                tiled = [copies, -1, values.shape[-1]]
                features.append(values if copies == 1 else tf.reshape(values, tiled)[0])
            if method == "local" and key in survey.once_per_row:
                noise, is_last = (
                    self._output_noise(survey.once_per_row)[key],
                    key is survey.order[-1],
                )
                return self._kernels[key].draw_outputs(values, copies, noise, is_last=is_last)
            if method == "local" and key in self._flipped:
                return self._flipped[key].apply(values, copies)
            return layer._apply_kernels(values, self._kernels[key].draws, copies=copies)

        def moments(layer: VariationalLayer, values: Any) -> list[tf.Tensor] | None:
            if tf.is_tensor(values) and values.shape.rank == 2:
                features.append(values)
            return self._kernels[layer._key].moments if layer._key in survey.once_per_row else None

        with self.frozen():
            if method == "moments":
                return outputs_by_moments(graph, inputs, moments), features
            if self._is_guided(signature, method):
                first = next(
                    i for i, c in enumerate(graph.calls) if c.operation is self._stack[0].layer
                )
                trunk = Graph(graph.inputs, graph.calls[:first], graph.calls[first].args[:1])
                features = trunk.walk(inputs, run)
                suffice = for_summary and self.likelihood._summarizes_by_moments
                return self._guided.outputs(features[0], moments_suffice=suffice), features
            if not survey.batch_first:  # folding would hand rows to the wrong sample
                return tf.stack([self._one_pass(graph, inputs, i) for i in range(self.samples)]), []
            folded = run_folded(graph, inputs, self.samples, sample)
        return tf.reshape(folded, [self.samples, -1, *keras.ops.shape(folded)[1:]]), features

    def _graph(self, signature: Signature) -> Graph:
        if signature not in self._graphs:
            graph = flat_graph(self.inspector.network, signature.pack, signature.specs)
            self._graphs.setdefault(signature, graph)
        return self._graphs[signature]

    def _refuse_oversized(self, signature: Signature, method: str) -> None:
        row = (
            self.copies(signature, method, False) * self.inspector.survey(signature).values_per_row
        )
        if (size := self.constant_bytes(signature, method) + 4 * row) > _MOST_BYTES:
            raise ValueError(
                f"`samples` must keep the noise and a row's values in {_MOST_BYTES >> 30} GB. "
                f"Received: {self.samples}, which needs {size / 2**30:,.1f} GB for this network. "
                "Take fewer samples."
            )

    def _is_guided(self, signature: Signature, method: str) -> bool:
        # A classifier's error is in the tails of its logits, which two moments do not pin down.
        if method != "local" or self.samples == 1 or self.likelihood._takes_logits:
            return False
        once_per_row = self.inspector.survey(signature).once_per_row
        return once_per_row == self._kernels.keys() and can_guide(self._stack)

    @functools.cached_property
    def _stack(self) -> list[Stage]:
        signature: Any = self.inspector.signature
        return dense_stack(self._graph(signature))

    @functools.cached_property
    def _guided(self) -> GuidedStack:
        kernels = [self._kernels[stage.layer._key] for stage in self._stack]
        return GuidedStack(self._stack, kernels, self.samples, self._seed)

    def _output_noise(self, layers: frozenset[object]) -> dict[object, tf.Tensor]:
        """`[samples, 1, units]` for each layer, made together so that layers are uncorrelated."""
        if layers not in self._output_noises:
            kernels = {key: each for key, each in self._kernels.items() if key in layers}
            units = [k.importance.reshape(-1, 1, k.shape[-1]).sum(axis=0) for k in kernels.values()]
            noise = [
                constant(each.astype(kernel.mean.dtype))
                for each, kernel in zip(
                    baked_noise(self.samples, units, self._seed), kernels.values(), strict=True
                )
            ]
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

    def _one_pass(self, graph: Graph, inputs: Sequence[tf.Tensor], index: int) -> tf.Tensor:
        def sample(layer: VariationalLayer, values: tf.Tensor) -> tf.Tensor:
            return layer._apply_kernel(values, self._kernels[layer._key].draws[index])

        with sampling(sample):
            return graph.walk(inputs, run)[0]
