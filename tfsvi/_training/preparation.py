"""Readies a model for the rows of a fit, and undoes that if the fit is refused."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np

from tfsvi._compat import private_keras
from tfsvi._data.batch import Batch
from tfsvi._data.error_bars import reliabilities
from tfsvi._data.sources import Data
from tfsvi._network.inspector import Inspector
from tfsvi._network.output_range import output_range
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._training.input_units import standardize
from tfsvi._training.steering.split import Split
from tfsvi._training.trainer import Trainer
from tfsvi._utils.arguments import Array
from tfsvi._utils.named_weights import own_entries
from tfsvi._utils.numerics import spread_over
from tfsvi.likelihoods._base import TrainingTargets

_FEW_ROWS = 64


@contextlib.contextmanager
def training_on(
    trainer: Trainer, data: Data, rows: int, split: Split | None, *, is_one_batch: bool = False
) -> Iterator[Data]:
    """Gives the rows to train on. A failure before any step leaves the model as it was."""
    objective, inspector, steering = trainer.objective, trainer.inspector, trainer.steering
    step, undo = int(objective.step.numpy()), contextlib.ExitStack()
    undo.callback(steering.set_alpha)  # which runs last
    undo.callback(trainer.state.assign, trainer.state.copy())
    undo.callback(objective.set_num_examples, objective.num_examples)
    for likelihood in inspector.likelihoods.values():
        for part in private_keras.all_layers(likelihood):
            undo.callback(part.load_own_variables, own_entries(part))
    try:
        with contextlib.ExitStack() as stack:
            if steering.is_on and trainer.standardizes_inputs and not step:
                standardize(inspector, data, rows, undo)
                trainer.prepare()
            for index, head in enumerate(data.heads):
                targets = _targets(inspector, data, index, rows, is_one_batch=is_one_batch)
                stack.enter_context(head.likelihood.fitting(targets))
            inspector.memory.columns = data.signature.columns
            objective.set_num_examples(split.count if split else rows)
            trainer.build_optimizer()
            stack.enter_context(steering.during_fit(split))
            yield split.data if split else data
    except Exception:
        if objective.step.numpy() == step:
            undo.close()
        raise


def _targets(
    inspector: Inspector, data: Data, head: int, rows: int, *, is_one_batch: bool
) -> TrainingTargets:
    """The rows as a likelihood sees them, to set its units or to measure its noise."""
    signature = data.signature

    def weighted(batch: Batch, less: Array | float = 0.0) -> tuple[Array, Array]:
        values = data.heads[head].as_expectation(y := batch.targets[head]) - less
        weights = np.broadcast_to(spread_over(batch.weights[head], values.ndim), values.shape)
        if data.heads[head].has_error_bars(y):
            weights = weights * reliabilities(values, y[..., 1], weights)
        return values, weights

    def outputs() -> Array:
        some = [each[:: -(-len(each) // _FEW_ROWS)] for each in data.first.inputs]
        found = inspector.outputs_at_means(signature, some)
        return np.asarray(keras.tree.flatten(found)[head], float)

    def residuals() -> Iterator[tuple[Array, Array]]:
        ensemble, name = Ensemble([Snapshot(inspector)], samples=32), data.heads[head].label("mean")
        for batch in data.preview():
            yield weighted(batch, chunks.predict(ensemble, signature.pack(batch.inputs))[name])

    return TrainingTargets(
        rows,
        is_one_batch,
        first=lambda: weighted(data.first),
        read=lambda: map(weighted, data.preview()),
        residuals=residuals,
        outputs=outputs,
        output_range=lambda: output_range(inspector.network, signature, data.first.inputs, head),
    )
