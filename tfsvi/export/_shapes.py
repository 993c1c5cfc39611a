"""Makes a SavedModel refuse inputs of the wrong shape, which TF Serving lets through."""

from collections.abc import Sequence

import tensorflow as tf


def with_checked_shapes(inputs: Sequence[tf.Tensor], names: Sequence[str]) -> list[tf.Tensor]:
    """The inputs, once each has the shape that it declares and as many rows as the first."""
    # An optimiser takes a declared shape on trust, and would fold its check away.
    shapes = [tf.shape(tf.raw_ops.PlaceholderWithDefault(input=x, shape=None)) for x in inputs]
    checks = list[tf.Operation]()
    for x, name, shape in zip(inputs, names, shapes, strict=True):
        sizes = tf.concat([shape, [-1] * x.shape.rank], 0)[: x.shape.rank]
        if not checks:
            rows = sizes[0]
        wanted = [
            rows,
            *(sizes[axis] if n is None else n for axis, n in enumerate(x.shape) if axis),
        ]
        fits = tf.equal(tf.size(shape), x.shape.rank) & tf.reduce_all(tf.equal(sizes, wanted))
        axes = ", ".join(["rows", *(str(size or "any") for size in x.shape[1:])])
        others = ", with as many rows as the other inputs" * (len(inputs) > 1)
        message = f"The input {name!r} must have the shape [{axes}]{others}. Received:"
        checks.append(tf.raw_ops.Assert(condition=fits, data=[message, shape], summarize=8))
    with tf.control_dependencies(checks):
        return list(map(tf.identity, inputs))
