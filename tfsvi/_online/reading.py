"""Checks the rows, the targets and the states that users pass."""

from typing import Any

import keras
import numpy as np

from tfsvi._data.batch import read_batch
from tfsvi._data.groups import is_empty
from tfsvi._data.streams import stream_of
from tfsvi._heads import CategoricalHead
from tfsvi._network.column_names import in_order
from tfsvi._network.signature import require_same_length
from tfsvi._online.ensemble import OnlineEnsemble
from tfsvi._online.learner import Learner
from tfsvi._online.outcomes import outcomes_of
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over


def rows(ensemble: OnlineEnsemble, x: Any, y: Any, name: str) -> tuple[Any, Array]:
    """The network's inputs, and the targets as a file takes them: float32 `[rows, k]`, or NaN."""
    if stream_of("x", x):
        raise TypeError(f"`x` must be rows in memory. Received a {type(x).__name__}. Pass arrays.")
    signature, head = ensemble.inspector.signature_for("x", x), ensemble.lone_head
    shape = -1, outcomes_of(head).sizes(head)[0]
    if y is not None:
        y = _masked(in_order(name, y, signature.columns.get("y")))
    if y is None or y.mask.all():
        arrays = signature.arrays("x", x)
        require_same_length(name, arrays[0] if y is None else y, "x", arrays[0])
        return signature.pack(arrays), np.full((len(arrays[0]), shape[1]), np.nan, np.float32)
    inputs, (targets,), (weights,) = read_batch(signature, [head], x, y, names=("x", name, name))
    targets = head.labels(name, targets) if isinstance(head, CategoricalHead) else targets
    targets = np.where(spread_over(weights, 2) > 0, targets.reshape(shape), np.nan)
    return signature.pack(inputs), targets.astype(np.float32)


def taken(inputs: Any, order: Array) -> Any:
    return keras.tree.map_structure(lambda each: each[order], inputs)


def states(learner: Learner, state: Any, count: int) -> Array:
    """`[count, size]`."""
    size = learner.state_size
    if state is None:
        return np.zeros((count, size), np.float32)
    given = np.atleast_2d(arguments.numeric("state", state))
    if given.shape not in ((1, size), (count, size)):
        raise ValueError(
            f"`state` must have the shape ({count}, {size}), or be one state for all rows. "
            f"Received: {np.shape(state)}. Pass this predictor's `next_state`, or None to start."
        )
    remedy = "Pass this predictor's `next_state` as it came, or zeros to start afresh."
    given = arguments.rows("state", given, np.float32, remedy)
    is_foreign = (given[:, 0] != learner.mark) & given.any(axis=1)
    problem = f"is not this predictor's mark, {learner.mark}, so the state is from another model"
    arguments.refuse_rows("state", given[:, 0], is_foreign, problem, remedy)
    return np.broadcast_to(given, (count, size))


def _masked(y: Any) -> np.ma.MaskedArray:
    """An empty cell is no outcome, and nor is a number that float32 cannot hold."""
    values = np.atleast_1d(np.ma.getdata(y) if np.ma.isMA(y) else np.asarray(y))
    if values.dtype.kind == "U" and isinstance(y, list | tuple):  # which made text of any NaN
        values = np.array(y, object)
    mask = np.ma.getmaskarray(y).reshape(values.shape) if np.ma.isMA(y) else False
    if values.dtype.kind == "O":
        lacks = np.vectorize(is_empty, otypes=[bool])(values)
        return np.ma.array(np.where(lacks, np.nan, values), mask=mask | lacks)
    is_beyond = ~(np.abs(values.astype(float)) < 3e38) if values.dtype.kind == "f" else False
    return np.ma.array(values, mask=np.broadcast_to(mask | is_beyond, values.shape))
