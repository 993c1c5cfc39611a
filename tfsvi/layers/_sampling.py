"""Lets whoever runs a network decide how its variational layers draw their kernels.

Training, evaluation and prediction all call the user's unchanged network, each under a sampler of
its own. With no sampler, a layer draws for itself.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

# (layer, inputs) -> the inputs times a drawn kernel, before bias and activation
Sampler = Callable[[Any, tf.Tensor], tf.Tensor]

active_sampler = contextvars.ContextVar[Sampler | None]("sampler", default=None)


@contextlib.contextmanager
def sampling(sampler: Sampler) -> Iterator[None]:
    token = active_sampler.set(sampler)
    try:
        yield
    finally:
        active_sampler.reset(token)
