"""Users' (x, y, sample_weight) as checked arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfsvi._heads import Head
from tfsvi._network.columns import in_order
from tfsvi._network.signature import Signature, require_same_length
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

Names = tuple[str, str, str]  # what messages call the three


class Batch(NamedTuple):
    """Rows in the shapes that the network and its heads take, as arrays or tensors."""

    inputs: Sequence[Any]
    targets: Sequence[Any]  # for each head
    weights: Any  # for each row, or for each position of a sequence

    @classmethod
    def from_flat(cls, signature: Signature, flat: Sequence[Any]) -> "Batch":
        return cls(flat[: len(signature.specs)], flat[len(signature.specs) : -1], flat[-1])

    def flat(self) -> list[Any]:
        return [*self.inputs, *self.targets, self.weights]

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(
            [*map(function, self.inputs)], [*map(function, self.targets)], function(self.weights)
        )


def read_batch(
    signature: Signature,
    heads: Sequence[Head],
    x: Any,
    y: Any,
    sample_weight: Any = None,
    names: Names = ("x", "y", "sample_weight"),
) -> Batch:
    """Checks and normalises rows, or says what is wrong with them."""
    x_name, y_name, name = names
    if y is None:
        raise ValueError(f"`{y_name}` is missing. Pass targets, or a data set of (x, y) batches.")
    inputs, y = signature.arrays(x_name, x), in_order(y_name, y, signature.columns.get("y"))
    targets = [head.checked_targets(y_name, y[head.name] if head.name else y) for head in heads]
    for each in targets:
        require_same_length(y_name, each, x_name, inputs[0])
    if sample_weight is None:
        return Batch(inputs, targets, np.ones(len(inputs[0]), np.float32))
    weights: Array = arguments.rows(name, sample_weight, np.float32)
    require_same_length(name, weights, y_name, targets[0])
    axes = 1 if weights.size == len(weights) else len(heads[0].output_shape) - 1
    weights = arguments.with_shape(
        name, weights, targets[0].shape[:axes], "Pass one weight for each row."
    )
    arguments.refuse_rows(name, weights, weights < 0, "is negative", "Use 0 to leave a row out.")
    return Batch(inputs, targets, weights)
