"""A model's `refine` and `update`, and the refinement with which its `fit` ends."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._data.batch import Batch
from tfsvi._data.sample import Sample, sample_of
from tfsvi._data.sources import Data
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.checkpoints import Checkpoints, Saved
from tfsvi._refinement.fitting.embeddings import assign_embeddings
from tfsvi._refinement.fitting.refine import refine
from tfsvi._refinement.fitting.report import Report
from tfsvi._refinement.fitting.rows import Reader, explaining_failure
from tfsvi._refinement.fitting.update import update
from tfsvi._refinement.refinement import AnyRefinement, Refinement
from tfsvi._refinement.state import checksum, state_of
from tfsvi._saving.format_3 import update as format_3
from tfsvi._saving.format_3.mean_pass import StagedPass
from tfsvi._training.steering.steering import Steering
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardized import Standardized


class Refiner:
    """Not a Keras object, so that none of this is tracked or saved."""

    def __init__(self, model: Any, inspector: Inspector, steering: Steering) -> None:
        self._model, self._inspector, self._steering = model, inspector, steering
        self._checkpoints = Checkpoints()
        self._fitting: tuple[Signature, Callable[[], Sample]] | None = None

    def refine(self, data: Data, rank: int | None, num_examples: Any, verbose: Any) -> Report:
        for head in data.heads:
            if not head.likelihood.is_fitted():
                raise ValueError(
                    "`refine` needs a likelihood that knows the targets' units, but this "
                    f"{type(head.likelihood).__name__} was never fitted. Use the one that the "
                    "layers were trained with, or call `fit`. If the network predicts in the "
                    "targets' own units, pass `standardize=False`, and `stddev` where there is one."
                )
        self._inspector.prepare_to_predict()
        _count(data, num_examples)
        sample = sample_of(data, self._steering.held_out_among(data))
        reader = Reader(Snapshot(self._inspector), data.signature)
        refinement, report = refine(reader, sample, rank, verbose=verbose)
        _lift_floors(data, (batch.targets for batch in sample.batches))
        self._inspector.memory.columns = data.signature.columns
        state_of(self._model).adopt(self._model, refinement, rank)
        return report

    def update(self, data: Data, refinement: AnyRefinement, num_examples: Any) -> None:
        weight, lowest = _count(data, num_examples), list[list[Array]]()

        def batches() -> Iterator[Batch]:
            for batch in data.chunks(uses_up=True):
                lowest.append([y.min(axis=0, keepdims=True) for y in batch.targets])
                yield batch.scaled(np.full(batch.size, weight, np.float32))

        snapshot, refinement = updated(Snapshot(self._inspector), data, refinement, batches())
        if not lowest:
            raise ValueError("`x` is a generator that has run out of rows. Make a new one.")
        if isinstance(refinement, Refinement):
            assign_embeddings(snapshot, self._inspector.layers)
        _lift_floors(data, lowest)
        state = state_of(self._model)
        state.adopt(self._model, refinement, state.rank)

    @contextlib.contextmanager
    def during_fit(self, signature: Signature, sample: Callable[[], Sample]) -> Iterator[None]:
        """Leaves the model refined, also after Ctrl-C."""
        state, sample = state_of(self._model), functools.cache(sample)
        state.is_training, self._fitting = True, (signature, sample)

        def finish() -> None:
            if state.is_wanted:
                state.defer(self._model, functools.partial(self._solved, signature, sample()))
                self._checkpoints.complete()

        try:
            yield
        except KeyboardInterrupt:
            finish()
            raise
        else:
            finish()
        finally:
            state.is_training, self._fitting, self._checkpoints = False, None, Checkpoints()

    @contextlib.contextmanager
    def saving(self, path: str | os.PathLike[str] | None) -> Iterator[None]:
        """Refines what is saved during a fit. `path` is given if that is one local file."""
        state = state_of(self._model)
        if not (self._fitting and state.is_wanted):
            yield
            return
        self._inspector.prepare_to_predict()
        signature, sample = self._fitting
        snapshot = Snapshot(self._inspector)

        def solve() -> Refinement | None:
            return self._solved(signature, sample(), snapshot)

        if path is None:
            state.defer(self._model, solve)
        yield
        if path is not None:
            self._checkpoints.note(path, Saved(solve, checksum(self._model), self._step()))

    def save_again(self) -> None:
        """The files of a fit's last step, once it has gone back to better weights."""
        for path in self._checkpoints.saved_at(self._step()):
            (self._model.save if path.suffix == ".keras" else self._model.save_weights)(path)

    def _step(self) -> int:
        return int(self._model.optimizer.iterations.numpy())

    def _solved(
        self, signature: Signature, sample: Sample, snapshot: Snapshot | None = None
    ) -> Refinement | None:
        try:
            reader = Reader(snapshot or Snapshot(self._inspector), signature)
            return refine(reader, sample, state_of(self._model).rank)[0]
        except Exception as error:  # the training is sound, and must be kept
            warnings.warn(
                f"`fit` has trained the model, but could not refine it. {error} Then call "
                "`model.refine`, or make the model with `refine=False`.",
                stacklevel=2,
            )
            return None


def updated(
    snapshot: Snapshot, data: Data, refinement: AnyRefinement, batches: Iterable[Batch]
) -> tuple[Snapshot, AnyRefinement]:
    """The snapshot has any embedding's new posterior."""
    with explaining_failure():
        if isinstance(refinement, Refinement):
            return update(refinement, snapshot, data.signature, batches)
        chunks = Reader(snapshot, data.signature).chunks(batches)
        mean_pass = StagedPass(snapshot, data.signature, tf.float64)
        return snapshot, format_3.update(refinement, mean_pass, chunks)


def _count(data: Data, num_examples: Any) -> float:
    """Ends an endless stream. Gives each row's weight, which is less if they outnumber that."""
    given = arguments.optional_integer("num_examples", num_examples, minimum=1)
    count = data.count(None if data.is_finite else given)
    return min((given or count) / count, 1.0)


def _lift_floors(data: Data, targets: Iterable[Any]) -> None:
    """`targets` has, for each batch, those of each head."""
    for head, own in zip(data.heads, zip(*targets, strict=True), strict=True):
        if isinstance(head.likelihood, Standardized):
            head.likelihood.lift_floor(own)
