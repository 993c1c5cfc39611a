"""Users' (x, y, sample_weight) as checked arrays."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._heads import CategoricalHead, Head
from tfsvi._network.column_names import in_order, names_of
from tfsvi._network.signature import Signature, require_same_length
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.numerics import spread_over

Names = tuple[str, str, str]  # what messages call the three


class Batch(NamedTuple):
    """Rows in the shapes that the network and its heads take, as arrays or tensors."""

    inputs: Sequence[Any]
    targets: Sequence[Any]  # for each head, as are the weights
    weights: Sequence[Any]  # of each row, each position of a sequence, or each target

    @classmethod
    def from_flat(cls, signature: Signature, flat: Sequence[Any]) -> "Batch":
        start = len(signature.specs)
        middle = (start + len(flat)) // 2
        return cls(flat[:start], flat[start:middle], flat[middle:])

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    def counts(self) -> Array:
        """Whether each row has any weight above 0."""
        return np.any([each.reshape(len(each), -1).any(axis=1) for each in self.weights], axis=0)

    def flat(self) -> list[Any]:
        return [*self.inputs, *self.targets, *self.weights]

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        return Batch(*([*map(function, part)] for part in self))

    def take(self, index: Array) -> "Batch":
        return self.map(lambda each: each.take(index, axis=0))

    @property
    def row_shapes(self) -> tuple[Shape, ...]:
        return tuple(each.shape[1:] for each in self.flat())

    def specs(self, signature: Signature, heads: Sequence[Head]) -> list[tf.TensorSpec]:
        """Of `flat`, for any batch whose targets and weights are of these kinds."""
        weights = zip(heads, self.weights, strict=True)
        return [
            *(tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs),
            *(head.target_spec(y) for head, y in zip(heads, self.targets, strict=True)),
            *(tf.TensorSpec(head.target_shape()[: each.ndim]) for head, each in weights),
        ]

    def scaled(self, factors: Array) -> "Batch":
        """With the weights times these, which may be for rows or for their positions."""
        ranks = (max(each.ndim, factors.ndim) for each in self.weights)
        pairs = zip(self.weights, ranks, strict=True)
        weights = [spread_over(each, rank) * spread_over(factors, rank) for each, rank in pairs]
        return self._replace(weights=weights)


class Chunk(NamedTuple):
    """Rows of a data set, with what tells them apart."""

    batch: Batch
    ids: Array  # the identities of their inputs
    numbers: Array  # their places in the data

    def take(self, index: Array) -> "Chunk":
        return Chunk(self.batch.take(index), self.ids[index], self.numbers[index])


def read_batch(
    signature: Signature,
    heads: Sequence[Head],
    x: Any,
    y: Any,
    sample_weight: Any = None,
    names: Names = ("x", "y", "sample_weight"),
    *,
    has_plain_metrics: bool = False,
) -> Batch:
    """Checks and normalises rows, or says what is wrong with them.

    A missing target gets a valid placeholder and a weight of 0, so nothing behind it meets a NaN.
    """
    x_name, y_name, name = names
    if y is None:
        raise ValueError(f"`{y_name}` is missing. Pass targets, or a data set of (x, y) batches.")
    inputs, targets, weights = signature.arrays(x_name, x), [], []
    if not heads[0].name:
        y = in_order(y_name, y, signature.columns.get("y"))
        if sorted(names_of(sample_weight)) == sorted(names_of(y)):
            sample_weight = in_order(name, sample_weight, names_of(y))
    all_weights = by_head(name, heads, sample_weight, may_share=True)
    for head, given, its_weights in zip(heads, by_head(y_name, heads, y), all_weights, strict=True):
        own_y_name, own_name = (f"{x}[{head.name!r}]" if head.name else x for x in (y_name, name))
        if knows_classes(signature, head):
            given = numbered(own_y_name, given, signature.classes)
        values, is_masked = _values_and_mask(head, own_y_name, given)
        require_same_length(own_y_name, values, x_name, inputs[0])
        factors = _weights(head, own_name, its_weights, own_y_name, values)
        if (is_missing := _missing(head, values, is_masked, factors)).any():
            if has_plain_metrics:
                raise ValueError(
                    f"`{own_y_name}` has targets that are missing or ignored, which `metrics` "
                    "would count. Give them to `compile` as `weighted_metrics`."
                )
            placeholder = head.placeholder(values)
            values = np.where(spread_over(is_missing, values.ndim), placeholder, values)
            factors = np.where(is_missing, np.float32(0), spread_over(factors, is_missing.ndim))
        if factors.ndim == len(head.output_shape):  # a weight for each target
            head.require_separable(own_y_name if its_weights is None else own_name, factors)
            factors = factors[..., 0] if factors.shape[-1] == 1 else factors
        targets.append(head.checked_targets(own_y_name, values))
        weights.append(factors)
    return Batch(inputs, targets, weights)


def knows_classes(signature: Signature, head: Head) -> bool:
    """Whether the model knows its classes by name, as an estimator's does."""
    is_classifier = isinstance(head, CategoricalHead)
    return is_classifier and head.output_shape[1:] == (len(signature.classes),)


def by_head(name: str, heads: Sequence[Head], given: Any, *, may_share: bool = False) -> list[Any]:
    """Each head's part. With `may_share`, one may serve all, and a head may be left out."""
    wanted = [head.name for head in heads]
    keys = list(given) if isinstance(given, Mapping) else list(getattr(given, "columns", ()))
    if not any(wanted) or (may_share and not keys):
        return [given] * len(heads)
    if not (set(keys) <= set(wanted) if may_share else set(keys) >= set(wanted)):
        received = f"the keys {keys}" if keys else f"a {type(given).__name__}"
        raise ValueError(
            f"`{name}` must be by the names of the model's heads, {wanted}. Received {received}. "
            "Pass a dict with those keys."
        )
    return [given[each] if each in keys else None for each in wanted]


def as_given(heads: Sequence[Head], values: Sequence[Any]) -> Any:
    """A dict by head, or the value itself for a lone head with no name."""
    by_name = {head.name: value for head, value in zip(heads, values, strict=True)}
    return by_name.get("", by_name)


def in_chunks(arrays: Sequence[Any], rows: int) -> Iterator[list[Any]]:
    """Slices of the arrays, this many rows at a time."""
    for start in range(0, len(arrays[0]), rows):
        yield [each[start : start + rows] for each in arrays]


def joined(parts: Sequence[Any]) -> Any:
    """Like structures of arrays, as one with all their rows."""
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def _values_and_mask(head: Head, name: str, y: Any) -> tuple[Array, Array | bool]:
    is_masked_array = isinstance(y, np.ma.MaskedArray)
    values = arguments.numeric(name, y.data if is_masked_array else y)
    arguments.require_rows(name, values)
    values = head.shaped(name, values)
    return values, np.ma.getmaskarray(y).reshape(values.shape) if is_masked_array else False


def _missing(head: Head, y: Array, is_masked: Array | bool, weights: Array) -> Array:
    """For each target, whether it is masked, ignored, or a NaN that has no weight."""
    is_missing = is_masked | np.isnan(y) & spread_over(weights == 0, y.ndim)
    if y.ndim > len(head.target_shape()):
        is_missing = is_missing.any(axis=-1)
    return is_missing | head.says_nothing(y)


def _weights(head: Head, name: str, given: Any, y_name: str, y: Array) -> Array:
    if given is None:
        return np.ones(len(y), np.float32)
    weights: Array = arguments.weights(name, given, len(y), np.float32)
    require_same_length(name, weights, y_name, y)
    axes = 1 if weights.size == len(weights) else min(weights.ndim, len(head.target_shape()))
    if axes == len(head.output_shape) and weights.shape[-1] == 1:
        axes -= 1
    remedy = "Pass one weight for each row, or one for each target."
    weights = arguments.with_shape(name, weights, y.shape[:axes], remedy)
    arguments.refuse_rows(name, weights, weights < 0, "is negative", "Use 0 to leave a row out.")
    return weights


def numbered(name: str, y: Any, classes: Sequence[str]) -> Any:
    """Each label's place in `classes`, by its text or its value as a number.

    Soft labels stay as they are. So do numbers where no class is one, which can only be places.
    """
    if sorted(names_of(y)) == sorted(classes):
        return in_order(name, y, list(classes))
    labels = np.asarray(y)
    places = {_key(each): at for at, each in enumerate(classes)}
    are_places = labels.dtype.kind in "iuf" and not any(isinstance(x, float) for x in places)
    if are_places or labels.shape[1:] == (len(classes),) or not labels.ndim:
        return y
    places |= {each: at for at, each in enumerate(classes)}
    given = [x.decode() if isinstance(x, bytes) else x for x in labels.ravel().tolist()]
    found = np.reshape(
        [places.get(str(x), places.get(_key(x), np.nan)) for x in given], labels.shape
    )
    is_masked = np.ma.getmaskarray(y) if np.ma.isMA(y) else False
    is_missing = is_masked | (labels.dtype.kind == "f" and np.isnan(labels))
    problem = f"is none of the model's classes, {list(classes)!s:.200}"
    is_unknown = np.isnan(found) & ~is_missing
    arguments.refuse_rows(name, labels, is_unknown, problem, "Pass those labels.")
    return np.ma.array(found, mask=is_masked) if np.ma.isMA(y) else found


def _key(label: Any) -> float | str:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(number := float(label)):
            return number
    return str(label)
