"""Runs rows through a trained network: where they lie, and what it says of them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch, in_chunks, joined
from tfsvi._heads import CategoricalHead
from tfsvi._heads.point_masses import HurdleHead
from tfsvi._network.graph import UnsupportedNetworkError
from tfsvi._network.output_range import output_range
from tfsvi._network.signature import Signature
from tfsvi._prediction.choosing import steady_method
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.observations import ClassResponse, HurdleResponse, RegressionResponse
from tfsvi._refinement.mean_pass import MeanPass, Trace
from tfsvi._refinement.views import activation_views
from tfsvi._utils.arguments import Array

_CHUNK_ROWS, _CHUNK_VALUES = 1024, 2**22
_MOST_POSITIONS = 8192  # of all the sequences together
_LINEAR_OPS = "MatMul", "BatchMatMulV2", "AddV2", "BiasAdd"  # that do not bound an output


class HeadData(NamedTuple):
    """One head's rows. Where its outputs are a sequence, each position counts as a row."""

    location: Array
    gradients: Array  # along the location, of a random sum of the outputs
    mean: Array  # these two are of the network's draws, `[rows, width]`
    variance: Array
    targets: Array  # `[rows, n]`, or `[rows, n, values]` for soft labels and bounds
    weights: Array  # `[rows, n]`
    numbers: Array  # of the rows of the sample that they belong to

    def take(self, index: Array) -> "HeadData":
        return HeadData(*(each[index] for each in self))


Response = ClassResponse | RegressionResponse
# The views of activations, each input of tokens as `[rows, length]`, and each head's rows.
Extracted = tuple[dict[str, Array], list[Array], list[HeadData]]


class FeatureExtractor(MeanPass):
    def __init__(self, snapshot: Snapshot, signature: Signature) -> None:
        super().__init__(snapshot, signature, tf.float64)
        self._method = steady_method(snapshot, signature)

    def chunks(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Without the rows of weight 0, in a size that suits the network."""
        values = _CHUNK_VALUES // self._method.copies(for_summary=True)
        for batch in batches:
            size = self.structure.rows_within(values, batch.inputs, self.signature)
            for flat in in_chunks(batch.flat(), min(size, _CHUNK_ROWS)):
                chunk = Batch.from_flat(self.signature, flat)
                if (counts := chunk.counts()).any():
                    yield chunk.take(np.flatnonzero(counts))

    def extract(self, batches: Sequence[Batch], verbose: Any) -> Extracted:
        """Of a sequence's positions, it keeps a random share."""
        random, count = np.random.default_rng(0), sum(each.size for each in batches)
        bar = keras.utils.Progbar(count, unit_name="row") if verbose and verbose != "auto" else None
        parts, start = [], 0
        for batch in self.chunks(batches):
            views, tokens, heads = self._extract(batch, start, random)
            most = batch.size * math.ceil(_MOST_POSITIONS / count)
            for index, data in enumerate(heads):
                counted = random.permutation(np.flatnonzero(data.weights.any(axis=1)))
                heads[index] = data.take(np.sort(counted[:most]))
            parts.append((views, tokens, heads))
            start += batch.size
            if bar:
                bar.update(start)
        all_views, all_tokens, all_heads = zip(*parts, strict=True)
        views = {name: np.concatenate([each[name] for each in all_views]) for name in views}
        tokens = [_joined_with_padding(each) for each in zip(*all_tokens, strict=True)]
        return views, tokens, joined(all_heads)

    def moments(self, trace: Trace, inputs: Sequence[tf.Tensor]) -> list[tuple[Array, Array]]:
        """For each head, the mean and the variance of the network's draws, `[rows, width]`."""
        outputs = enumerate(self._method.draws(inputs, for_summary=True).outputs)
        draws = (self.draws_as_rows(trace, *each).numpy() for each in outputs)
        return [(each.mean(axis=0), each.var(axis=0)) for each in draws]

    def targets(self, index: int, batch: Batch, trace: Trace, rows: int) -> tuple[Array, Array]:
        """A head's, and their weights, in the shapes of `HeadData` for this many `rows`."""
        head, outputs, y = self.heads[index], trace.outputs[index], batch.targets[index]
        ones = tf.constant(np.ones(head.target_shape(outputs.shape), np.float32))
        weights = np.asarray(head.weighted(ones, outputs, batch.weights[index]), float)
        if isinstance(head, HurdleHead):
            y, weights = HurdleResponse.in_parts(head, y, weights)
        return y.reshape(rows, -1, *y.shape[weights.ndim :]), weights.reshape(rows, -1)

    def response(self, index: int, width: int, activate: Any = None) -> Response:
        head = self.heads[index]
        if isinstance(head, HurdleHead):
            return HurdleResponse(self.snapshot, head, width)
        kind = ClassResponse if isinstance(head, CategoricalHead) else RegressionResponse
        return kind(self.snapshot, head, width, activate)

    def output_bounds(self, index: int, width: int, columns: Array, example: Batch) -> Array | None:
        """Of these `columns` of a head's rows of `width` outputs, `[2, columns]`, if it has any."""
        if self.structure.outputs[index][1] in _LINEAR_OPS:
            return None
        network = self.snapshot.inspector.network
        ends = np.array(output_range(network, self.signature, example.inputs, index))
        ends = np.tile(ends, width // ends.shape[1])[:, columns]
        return ends if np.isfinite(ends).any() else None

    def _extract(self, batch: Batch, start: int, random: np.random.Generator) -> Extracted:
        inputs = list(map(tf.constant, batch.inputs))
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            trace = self.trace(inputs, tape.watch)
        views = {name: x.numpy() for name, x in activation_views(self, trace).items()}
        tokens = [np.asarray(each, float) for each in trace.tokens.values()]
        if any(len(each) != batch.size for each in (*views.values(), *tokens)):
            raise UnsupportedNetworkError(
                "`refine` needs the batch as the first axis of the last layers' inputs, but "
                "`network` moves or merges it. Keep that axis: dense layers take sequences as they "
                "are."
            )
        heads = []
        for index, (mean, variance) in enumerate(self.moments(trace, inputs)):
            (sources, join), outputs = self.location(trace, index), trace.outputs[index]
            signs = tf.constant(random.choice([-1.0, 1.0], outputs.shape), outputs.dtype)
            gradients = tape.gradient(outputs, sources, signs, unconnected_gradients="zero")
            dense = [tf.convert_to_tensor(each) for each in gradients]
            require_usable(found := [join(sources).numpy(), join(dense).numpy(), mean, variance])
            known = self.targets(index, batch, trace, len(mean))
            numbers = start + np.arange(len(mean)) * batch.size // len(mean)
            heads.append(HeadData._make([*found, *known, numbers]))
        require_usable(views.values())
        return views, tokens, heads


def require_usable(arrays: Iterable[Array]) -> None:
    if not all((np.abs(each) < 1e15).all() for each in arrays):
        raise ValueError(
            "`x` has rows that overflow the network. Drop those rows, or scale the inputs to about "
            "unit size, as `Normalization` does."
        )


def _joined_with_padding(parts: Sequence[Array]) -> Array:
    rows = [each.reshape(len(each), -1) for each in parts]
    width = max(each.shape[1] for each in rows)
    return np.concatenate([np.pad(each, [(0, 0), (0, width - each.shape[1])]) for each in rows])
