"""Which inputs are far from unit size, and which go with high uncertainty."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.stats
import tensorflow as tf
from keras import layers

from tfsvi._compat import private_keras
from tfsvi._network.entrance import standardizes_inside
from tfsvi._network.graph import Call, run
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._network.structure import apply_mean_kernel
from tfsvi._utils.arguments import Array
from tfsvi.layers._sampling import sampling

_LARGE, _SMALL = 10.0, 0.1  # a root mean square; a whole range
_TAKE_ANY_SIZE = (
    layers.Embedding | layers.Normalization | layers.Rescaling | layers.BatchNormalization
)
_MOSTLY = 0.5  # of a layer's inputs, which must be small before any counts as such
_BINS, _MOST_DRIVERS, _LEAST_SHARE, _CHANCE = 5, 3, 0.05, 0.01
_MOST_LISTED = 32  # columns, above which they are taken for pixels or features of one kind


class Driver(NamedTuple):
    """An input that goes with the epistemic uncertainty."""

    share: float  # of the variance of the uncertainty's ranks that this input alone explains
    low: float  # the range of the input in which the uncertainty is highest
    high: float


def named_columns(signature: Signature, inputs: Sequence[Array]) -> dict[str, Array]:
    """Each numeric column. For a sequence or an image, each channel's mean over the positions."""
    columns: dict[str, Array] = {}
    for index, (spec, array) in enumerate(zip(signature.specs, inputs, strict=True)):
        if array.dtype.kind not in "OSU" and array.size:
            width = array.shape[-1] if array.ndim > 1 else 1
            table = array.reshape(len(array), -1, width).mean(axis=1, dtype=float)
            name = spec.name if len(inputs) > 1 else "x"
            made_up = [name] if width == 1 else [f"{name}[{at}]" for at in range(width)]
            names = signature.columns.get(str(index), [])
            columns |= dict(zip(names if len(names) == width else made_up, table.T, strict=True))
    return columns


def far_from_unit_size(
    inspector: Inspector, signature: Signature, inputs: Sequence[Array], names: Sequence[str]
) -> dict[str, str]:
    """What is wrong with each, as the first learned layers receive it."""
    found, received = {}, _received(inspector, signature, inputs)
    for layer, table in received.items():
        sizes, ranges = np.sqrt(np.mean(table**2, axis=0)), np.ptp(table, axis=0)
        is_small = (ranges > 0) & (ranges < _SMALL)
        is_small &= len(sizes) <= _MOST_LISTED or is_small.mean() > _MOSTLY
        has_names = len(received) == 1 and len(names) == len(sizes)
        for at in np.flatnonzero((sizes > _LARGE) | is_small).tolist():
            fault = f"spans only {ranges[at]:.2g}" if is_small[at] else f"is about {sizes[at]:.3g}"
            found[names[at] if has_names else f"input {at} of {layer}"] = fault
    return found


def _received(
    inspector: Inspector, signature: Signature, inputs: Sequence[Array]
) -> dict[str, Array]:
    """By the name of each layer that learns from the data itself, its inputs as `[n, channels]`."""
    received: dict[str, Array] = {}
    learned: set[int] = set()  # the symbols that depend on learned weights

    def visit(call: Call, args: Any, kwargs: Any) -> Any:
        layer = call.operation
        is_late = bool(learned & set(map(id, keras.tree.flatten((call.args, call.kwargs)))))
        learns = isinstance(layer, keras.Layer) and bool(private_keras.learned_variables(layer))
        if learns and not is_late and not standardizes_inside(inspector, layer):
            first = next(filter(tf.is_tensor, keras.tree.flatten((args, kwargs))))
            parts = private_keras.all_layers(layer)
            if first.dtype.is_floating and not any(isinstance(x, _TAKE_ANY_SIZE) for x in parts):
                table = np.asarray(first, float)
                received[layer.name] = table.reshape(-1, table.shape[-1] if table.ndim > 1 else 1)
        if learns or is_late:
            learned.update(map(id, call.outputs))
        return run(call, args, kwargs)

    with sampling(apply_mean_kernel):
        inspector.graph(signature).walk(map(tf.constant, inputs), visit)
    return received


def drivers(columns: dict[str, Array], uncertainty: Array) -> dict[str, Driver]:
    """The strongest, by a Kruskal-Wallis test over each column's fifths.

    No column is varied, since that would make rows that are unfamiliar for that reason alone.
    """
    if not np.ptp(uncertainty):
        return {}
    ranks, found = scipy.stats.rankdata(uncertainty), {}
    for name, values in columns.items():
        bins = (scipy.stats.rankdata(values, "min", nan_policy="omit") - 1) * _BINS // len(values)
        groups = [bins == each for each in np.unique(bins[~np.isnan(values)])]
        if not 1 < len(groups) < len(values):
            continue
        test = scipy.stats.kruskal(*(ranks[each] for each in groups))
        share = (test.statistic - len(groups) + 1) / (len(values) - len(groups))
        if share > _LEAST_SHARE and test.pvalue < _CHANCE / len(columns):
            worst = values[max(groups, key=lambda each: ranks[each].mean())]
            found[name] = Driver(float(share), float(worst.min()), float(worst.max()))
    return dict(sorted(found.items(), key=lambda each: -each[1].share)[:_MOST_DRIVERS])
