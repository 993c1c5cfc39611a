"""Takes rows through a learner in order."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfsvi._heads.base import Summary

# From the readings, the states and the targets of a batch, to its outputs with `next_state`.
StepFunction = Callable[[Summary, tf.Tensor, tf.Tensor], Summary]


def replay(
    step: StepFunction, readings: Summary, state: tf.Tensor, targets: tf.Tensor, starts: tf.Tensor
) -> Summary:
    """Each row's outputs, and the last `next_state`. A row of `starts` goes back to `state`."""

    def at(index: Any, before: tf.Tensor) -> Summary:
        row, target = tf.nest.map_structure(lambda x: x[index][None], (readings, targets))
        return step(row, tf.where(starts[index], state, before), target)

    def advance(index: tf.Tensor, before: tf.Tensor, found: Summary) -> tuple[Any, ...]:
        outputs = at(index, before)
        after = tf.ensure_shape(outputs.pop("next_state"), state.shape)
        return index + 1, after, {x: each.write(index, outputs[x][0]) for x, each in found.items()}

    rows = tf.shape(targets)[0]
    arrays = {
        name: tf.TensorArray(each.dtype, rows, element_shape=each.shape[1:])
        for name, each in at(0, state).items()
        if name != "next_state"
    }
    _, last, arrays = tf.while_loop(lambda index, *_: index < rows, advance, (0, state, arrays))
    return {name: each.stack() for name, each in arrays.items()} | {"next_state": last}
