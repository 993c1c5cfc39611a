"""Rows as a refinement sees them: where they lie, and what the network says of them."""

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._data.streams import in_chunks
from tfsvi._network.graph import UnsupportedNetworkError
from tfsvi._network.signature import Signature
from tfsvi._prediction.choosing import steady_method
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.observations import targets_and_weights
from tfsvi._refinement.mean_pass import MeanPass, Trace
from tfsvi._refinement.novelty import View
from tfsvi._utils.arguments import Array

_CHUNK_ROWS, _CHUNK_VALUES = 1024, 2**22


class Rows(NamedTuple):
    """One head's. Where its outputs are a sequence, each position counts as a row."""

    location: Array
    slopes: Array  # along the location, of a random sum of the outputs
    mean: Array  # these two are of the network's draws, `[rows, width]`
    variance: Array
    targets: Array  # `[rows, n]`, or `[rows, n, values]` for soft labels and bounds
    weights: Array  # `[rows, n]`
    numbers: Array  # of the rows of the batch that they belong to

    def take(self, index: Array) -> "Rows":
        return Rows(*(each[index] for each in self))


class Reader:
    def __init__(self, snapshot: Snapshot, signature: Signature) -> None:
        self.snapshot, self.signature = snapshot, signature
        self.mean_pass = MeanPass(snapshot, signature, tf.float64)
        self.method = steady_method(snapshot, signature)
        self.heads = self.mean_pass.heads

    def chunks(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Without the rows of weight 0, in a size that suits the network."""
        values = _CHUNK_VALUES // self.method.copies(for_summary=True)
        for batch in batches:
            size = self.mean_pass.structure.rows_within(values, batch.inputs, self.signature)
            for flat in in_chunks(batch.flat(), min(size, _CHUNK_ROWS)):
                chunk = Batch.from_flat(self.signature, flat)
                if (counts := chunk.counts()).any():
                    yield chunk.map(operator.itemgetter(counts))

    def read(self, batch: Batch, random: np.random.Generator) -> tuple[list[View], list[Rows]]:
        """The views of a chunk, and each head's rows."""
        inputs = list(map(tf.constant, batch.inputs))
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            trace = self.mean_pass.trace(inputs, tape.watch)
        views = [x._replace(values=x.values.numpy()) for x in self.mean_pass.views(trace)]
        if any(len(view.values) != batch.size for view in views):
            raise UnsupportedNetworkError(
                "`refine` needs the batch as the first axis of the last layers' inputs, but "
                "`network` moves or merges it. Keep that axis: dense layers take sequences as they "
                "are."
            )
        heads = []
        for index, (mean, variance) in enumerate(self.moments(trace, inputs)):
            (sources, join), outputs = self.mean_pass.location(trace, index), trace.outputs[index]
            signs = tf.constant(random.choice([-1.0, 1.0], outputs.shape), outputs.dtype)
            slopes = tape.gradient(outputs, sources, signs, unconnected_gradients="zero")
            location, slopes = (join([*map(tf.convert_to_tensor, x)]) for x in (sources, slopes))
            known = targets_and_weights(self.heads[index], batch, index, outputs, len(mean))
            numbers = np.arange(len(mean)) * batch.size // len(mean)
            heads.append(Rows(location.numpy(), slopes.numpy(), mean, variance, *known, numbers))
        require_usable([*(x.values for x in views), *(x for each in heads for x in each[:4])])
        return views, heads

    def moments(self, trace: Trace, inputs: Sequence[tf.Tensor]) -> list[tuple[Array, Array]]:
        """For each head, the mean and the variance of the network's draws, `[rows, width]`."""
        found = []
        for index, draws in enumerate(self.method.draws(inputs, for_summary=True).outputs):
            shape = self.heads[index].output_shape
            has_positions = self.mean_pass.has_positions(trace, index)
            width = draws.shape[-1] if has_positions else math.prod(n or 1 for n in shape[1:])
            values = np.asarray(draws, float).reshape(len(draws), -1, width)
            found.append((values.mean(axis=0), values.var(axis=0)))
        return found


def require_usable(arrays: Iterable[Array]) -> None:
    if not all((np.abs(each) < 1e15).all() for each in arrays):
        raise ValueError(
            "`x` has rows that overflow the network. Drop those rows, or scale the inputs to about "
            "unit size, as `Normalization` does."
        )


@contextlib.contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"tfsvi could not solve for the posterior ({error}), so the model is as it was. "
            "Scale the inputs to about unit size, train for longer, or use a lower `rank`."
        ) from error
