"""The training rows as a likelihood sees them, to set its units or to measure its noise."""

from collections.abc import Iterator

import keras
import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.sources import Data
from tfsvi._network.inspector import Inspector
from tfsvi._network.output_range import output_range
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import spread_over
from tfsvi.likelihoods._base import TrainingTargets

_FEW_ROWS = 64


def training_targets(
    inspector: Inspector, data: Data, head: int, rows: int, *, is_one_batch: bool
) -> TrainingTargets:
    def weighted(batch: Batch, less: Array | float = 0.0) -> tuple[Array, Array]:
        values = data.heads[head].as_expectation(batch.targets[head]) - less
        return values, np.broadcast_to(spread_over(batch.weights[head], values.ndim), values.shape)

    def outputs() -> Array:
        some = [each[:: -(-len(each) // _FEW_ROWS)] for each in data.first.inputs]
        found = inspector.outputs_at_means(data.signature, some)
        return np.asarray(keras.tree.flatten(found)[head], float)

    def residuals() -> Iterator[tuple[Array, Array]]:
        ensemble, name = Ensemble([Snapshot(inspector)], samples=32), data.heads[head].label("mean")
        for batch in data.preview():
            yield weighted(batch, chunks.predict(ensemble, data.signature.pack(batch.inputs))[name])

    return TrainingTargets(
        rows,
        is_one_batch,
        first=lambda: weighted(data.first),
        read=lambda: map(weighted, data.preview()),
        residuals=residuals,
        outputs=outputs,
        output_range=lambda: output_range(
            inspector.network, data.signature, data.first.inputs, head
        ),
    )
