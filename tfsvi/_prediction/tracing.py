"""The graphs that an ensemble has traced."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tfsvi._network.signature import Signature

_TRACING = threading.RLock()


class Traces:
    """Traces each function once, for all batch sizes and however many threads ask for it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Any] = {}

    def of(self, function: Callable[..., Any], signature: Signature, name: Hashable) -> Any:
        """The concrete function of inputs like the signature's. `name` tells functions apart."""
        key = signature, name
        if key not in self._graphs:
            specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs]
            with _TRACING, tf.init_scope():
                if key not in self._graphs:
                    traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
                    self._graphs[key] = traced.get_concrete_function(*specs)
        return self._graphs[key]
