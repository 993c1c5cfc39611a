"""One call for each sample, for what cannot take a stack of kernels."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfsvi._compat import private_keras

_MOST_UNROLLED = 4
_is_unrolled = contextvars.ContextVar("is_unrolled", default=False)


@contextlib.contextmanager
def unrolled(is_wanted: bool) -> Iterator[None]:
    """Inside, a graph has no loop over the samples, which few devices could run."""
    token = _is_unrolled.set(is_wanted)
    try:
        yield
    finally:
        _is_unrolled.reset(token)


def for_each(call: Callable[[Any], list[tf.Tensor]], samples: int, first: Any = None) -> list[Any]:
    """Each result of `call(index)`, `[samples * batch, ...]`. A graph holds the call just twice.

    `first` is `call(0)`, if that has been made.
    """
    first = call(0) if first is None else first
    if tf.executing_eagerly() or _is_unrolled.get() or samples <= _MOST_UNROLLED:
        results = [first, *map(call, range(1, samples))]
        return [tf.concat(each, axis=0) for each in zip(*results, strict=True)]
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in first]
    body = tf.autograph.experimental.do_not_convert(lambda index: call(index))
    others = tf.map_fn(body, tf.range(1, samples), fn_output_signature=specs)
    return [
        tf.concat([x, tf.reshape(rest, [-1, *keras.ops.shape(x)[1:]])], axis=0)
        for x, rest in zip(first, others, strict=True)
    ]


def apply_each(
    apply: Callable[[Any, tf.Tensor], Any], inputs: Any, kernels: tf.Tensor, copies: int
) -> Any:
    """`apply` of each sample's part of `inputs` and its kernel, joined along the batch axis.

    Inputs and outputs may be nested. An output's mask has as many rows as the inputs.
    """
    pickers = [_picker(each, copies) for each in keras.tree.flatten(inputs)]

    def outputs_of(index: Any) -> Any:
        own = keras.tree.pack_sequence_as(inputs, [pick(index) for pick in pickers])
        return apply(own, kernels[index])

    def with_their_masks(outputs: Any) -> list[tf.Tensor]:
        tensors = keras.tree.flatten(outputs)
        masks = map(private_keras.get_mask, tensors) if copies > 1 else ()
        return [*tensors, *(mask for mask in masks if mask is not None)]

    example = outputs_of(0)
    samples, known = kernels.shape[0], with_their_masks(example)
    results = for_each(lambda index: with_their_masks(outputs_of(index)), samples, known)
    firsts = keras.tree.flatten(example)
    tensors, masks = results[: len(firsts)], iter(results[len(firsts) :])
    for tensor, first in zip(tensors, firsts, strict=True):
        mask = private_keras.get_mask(first)
        with_mask(tensor, mask if mask is None or copies == 1 else next(masks))
    return keras.tree.pack_sequence_as(example, tensors)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        private_keras.set_mask(tensor, mask)
    return tensor


def _picker(value: Any, copies: int) -> Callable[[Any], Any]:
    """From a sample's index to its part of `value`."""
    if copies == 1 or not tf.is_tensor(value):
        return lambda _: value
    mask_of = _picker(private_keras.get_mask(value), copies)
    # TFLite cannot split booleans.
    numbers = tf.cast(value, tf.int32) if value.dtype == tf.bool else value
    if _is_unrolled.get():
        parts = tf.split(numbers, copies)
    else:
        parts = tf.reshape(numbers, [copies, -1, *keras.ops.shape(value)[1:]])
    return lambda index: with_mask(tf.cast(parts[index], value.dtype), mask_of(index))
