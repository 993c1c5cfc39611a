"""The action of least expected cost (the Bayes decision), from a matrix `[actions, classes]`."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf

from tfsvi._data.batch import numbered
from tfsvi._heads import CategoricalHead, Head
from tfsvi._heads.base import Summary
from tfsvi._tables.raw import in_pandas, is_frame
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array


class Costs(TypedDict):
    """Plain data, as a pickle holds it."""

    matrix: Array
    actions: list[str] | None  # their names


def decide(probabilities: Any, matrix: Array) -> Summary:
    """From `[..., classes]`. A tie goes to the first action, and NaN gives the action -1."""
    count, costs = len(matrix), tf.matmul(probabilities, tf.cast(matrix.T, probabilities.dtype))
    first = probabilities[..., :1]  # whose NaN a product or a minimum may lose
    least = tf.reduce_min(costs, axis=-1, keepdims=True) + (first - tf.abs(first))
    # In floats, since GPU delegates have no ARG_MIN. The first action ranks highest, and none is 0.
    ranks = tf.cast(costs <= least, costs.dtype) * np.arange(count, 0, -1)
    rank = tf.reduce_max(ranks, axis=-1)
    action = tf.minimum(rank, 1) * (count + 1) - rank - 1
    return {"action": tf.cast(action, tf.int32), "expected_cost": least[..., 0]}


def read_costs(given: Any, heads: Sequence[Head], classes: Sequence[str]) -> dict[int, Costs]:
    """By the place of each head that has any. `classes` are those of an estimator."""
    places = {x.name: at for at, x in enumerate(heads) if isinstance(x, CategoricalHead)}
    if not places:
        raise ValueError(
            "`costs` needs a classifier, but `model` is a regression. Leave it out. If too much "
            "and too little each have a cost per unit, `quantiles` gives the best amount."
        )
    is_by_head = isinstance(given, Mapping) and "" not in places
    if (given.keys() - places.keys() or not given) if is_by_head else len(places) > 1:
        raise ValueError(
            f"`costs` must be a dict with a matrix for some of the heads {list(places)}. Received: "
            f"{list(given) if is_by_head else type(given).__name__}."
        )
    found = {}
    for name, own in (given if is_by_head else dict.fromkeys(places, given)).items():
        head = heads[places[name]]
        assert isinstance(head, CategoricalHead)
        label = f"costs[{name!r}]" if is_by_head else "costs"
        found[places[name]] = _checked(label, in_pandas(own), head.classes, classes)
    return found


def _checked(name: str, given: Any, count: int, classes: Sequence[str]) -> Costs:
    actions = None
    if isinstance(given, Mapping):
        actions, given = list(given), list(given.values())
    matrix = arguments.parameter(name, given)
    if matrix.ndim != 2 or matrix.shape[1] != count:
        remedy = "Transpose it" if matrix.shape[:-1] == (count,) else "Pass a row for each action"
        raise ValueError(
            f"`{name}` must have the shape [actions, classes], with the model's {count} classes. "
            f"Received shape {matrix.shape}. {remedy}, so that `{name}[a][c]` is the cost of the "
            "action a if the class is c."
        )
    if is_frame(given):
        actions = None if list(given.index) == list(range(len(given))) else list(given.index)
        matrix = matrix[:, np.argsort(_places(name, list(given.columns), classes))]
    return {"matrix": matrix.astype(np.float32), "actions": actions and list(map(str, actions))}


def _places(name: str, columns: list[Any], classes: Sequence[str]) -> list[Any]:
    """The class of each column of a DataFrame. Names that the model lacks go by position."""
    in_order = list(range(len(columns)))
    with contextlib.suppress(ValueError):
        places = list(numbered(name, np.array(columns, object), classes or [*map(str, in_order)]))
        if sorted(places) == in_order:
            return places
    if classes and list(map(str, columns)) != list(map(str, in_order)):
        raise ValueError(
            f"`{name}` must have a column for each of the classes {list(classes)}, and a row for "
            f"each action. Received the columns {columns}. Rename them, or transpose it."
        )
    return in_order
