"""The private names of TFP, tf-keras and TensorFlow. `tests/compat/` pins each one."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from tensorflow.core.function.polymorphism.function_type import sanitize_arg_name
from tensorflow_probability.python.distributions.distribution import DiscreteDistributionMixin

from tfsvi._compat.private_keras import Call

# What a `tf.function` makes of a keyword that is no identifier.
argument_name = sanitize_arg_name
DiscreteDistribution = DiscreteDistributionMixin


class FlipoutWithSigns(tfp.layers.DenseFlipout):
    """TFP's Flipout, given its signs.

    The stock layer draws them from an op that ignores every seed under XLA, and draws again for
    each position of a row.
    """

    def __init__(self, *args: Any, signs: list[tf.Tensor], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_signs, self.output_signs = signs

    def _apply_variational_kernel(self, inputs: tf.Tensor) -> tf.Tensor:
        posterior = self.kernel_posterior.distribution
        centred = tfp.distributions.Normal(tf.zeros_like(posterior.loc), posterior.scale)
        perturbation = self.kernel_posterior_tensor_fn(centred)
        self.kernel_posterior_tensor = None
        flipped = tf.matmul(inputs * self.input_signs, perturbation) * self.output_signs
        return tf.matmul(inputs, posterior.loc) + flipped


def calls_in_order(model: tf_keras.Model) -> list[Call]:
    depths = sorted(model._nodes_by_depth, reverse=True)
    nodes = [node for depth in depths for node in model._nodes_by_depth[depth] if not node.is_input]
    return [
        Call(x.layer, tuple(x.call_args), dict(x.call_kwargs), tf.nest.flatten(x.outputs))
        for x in nodes
    ]


def is_functional(model: tf_keras.Model) -> bool:
    """Whether `model` does nothing but run a graph of layers."""
    return model._is_graph_network and type(model).call.__qualname__ == "Functional.call"


def is_control_flow(graph: tf.Graph) -> bool:
    """Whether `graph` is the body of a `tf.while_loop` or a `tf.cond`."""
    return getattr(graph, "is_control_flow_graph", False)


def is_vectorizing() -> bool:
    """Whether the body of a `tf.vectorized_map` is being traced."""
    return any(part.startswith("loop_body") for part in tf.get_current_name_scope().split("/"))


def call_unchecked(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function without binding its arguments, which can take longer than it."""
    return function._call_flat(list(tensors), captured_inputs=function.captured_inputs)


def with_full_parameters(distribution: Any) -> Any:
    """The same distribution, with each parameter broadcast to its batch shape."""
    return distribution._broadcast_parameters_with_batch_shape(distribution.batch_shape_tensor())
