"""A model's `refine` and `update`, and the refinement with which its `fit` ends."""

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.sample import Sample, sample_of
from tfsvi._data.sources import Data
from tfsvi._network.signature import Signature
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.checkpoints import Checkpoints, Solve
from tfsvi._refinement.fitting.embeddings import assign_embeddings
from tfsvi._refinement.fitting.extraction import FeatureExtractor
from tfsvi._refinement.fitting.refine import explaining_failure, refine
from tfsvi._refinement.fitting.report import RefinementReport
from tfsvi._refinement.fitting.update import update
from tfsvi._refinement.interface import AnyRefinement
from tfsvi._refinement.refinement import Refinement
from tfsvi._saving.state import ModelState
from tfsvi._training.distributed.cluster import Cluster
from tfsvi._training.trainer import Trainer
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.likelihoods._standardized import Standardized


class Refiner:
    """Keeps the refinement in the model's state, and knows whether it still holds.

    `fit` leaves only a way to solve, so a loop of short fits pays for one solve.
    """

    def __init__(self, trainer: Trainer, *, is_wanted: bool) -> None:
        self.is_wanted = is_wanted  # at the end of every `fit`
        self._trainer, self._model = trainer, trainer.model
        self._inspector, self._state = trainer.inspector, trainer.state
        self._pending: Solve | None = None
        self._solving = threading.RLock()
        self._fitting: tuple[Signature, Callable[[], Sample]] | None = None
        self._checkpoints = Checkpoints()

    def current(self) -> AnyRefinement | None:
        """The refinement of the model's present weights, if there is one."""
        with self._solving:
            state = self._state
            is_refined = state.refinement or self._pending
            if not is_refined or state.refined_weights != checksum(self._model):
                return None
            if self._pending:
                state.refinement, self._pending = self._pending(), None
                state.expects_refinement = bool(state.refinement)
            return state.refinement

    def for_prediction(self) -> AnyRefinement | None:
        """`current`, with a warning if the model has lost it."""
        refinement = self.current()
        if self._state.expects_refinement and not (refinement or self._fitting):
            warnings.warn(
                "The model's weights have changed since it was refined, so it predicts without the "
                "refinement, and without `novelty`. Call `model.refine(x, y)` again.",
                stacklevel=4,
            )
        return refinement

    def adopt(self, refinement: AnyRefinement, rank: int | None) -> None:
        """Takes it as that of the present weights. `rank` is as the user gave it."""
        self._expect(None)
        self._state.refinement, self._state.rank = refinement, rank

    def version(self) -> tuple[object, ...]:
        """Objects of which one is replaced whenever the answers may change."""
        return self._state.refinement, self._pending, self._fitting is None

    def state_to_save(self) -> ModelState:
        """A checkpoint from the middle of a fit holds only that a refinement is expected."""
        refinement = self.current()
        expects = self._state.expects_refinement or (self.is_wanted and bool(self._fitting))
        return dataclasses.replace(self._state, refinement=refinement, expects_refinement=expects)

    def after_loading(self, before: ModelState) -> None:
        """Follows a state that has just replaced `before`."""
        self._pending = None
        if self._state.expects_refinement:
            self.is_wanted = True
        else:
            self._state.rank = before.rank

    def refine(
        self, data: Data, rank: int | None, num_examples: Any, verbose: Any
    ) -> RefinementReport:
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
        sample = sample_of(data, self._trainer.steering.held_out_among(data))
        extractor = FeatureExtractor(Snapshot(self._inspector), data.signature)
        refinement, report = refine(extractor, sample, rank, verbose=verbose)
        _lift_floors(data, (batch.targets for batch in sample.batches))
        self._state.memory.columns = data.signature.columns
        self.adopt(refinement, rank)
        return report

    def update(self, data: Data, refinement: AnyRefinement, num_examples: Any) -> None:
        weight, extremes = _count(data, num_examples), list[list[Array]]()

        def batches() -> Iterator[Batch]:
            for batch in data.chunks(uses_up=True):
                extremes.append([np.stack([y.min(axis=0), y.max(axis=0)]) for y in batch.targets])
                yield batch.scaled(np.full(batch.size, weight, np.float32))

        before = FeatureExtractor(Snapshot(self._inspector), data.signature)
        with explaining_failure():
            after, refinement, is_full = update(refinement, before, before.chunks(batches()))
        if is_full:
            warnings.warn(
                f"The refinement has no room left in its `rank` of {refinement.rank}, so some of "
                "these rows still count as unfamiliar. Call `refine` or `fit` on all the rows.",
                stacklevel=3,
            )
        if not extremes:
            raise ValueError("`x` is a generator that has run out of rows. Make a new one.")
        if after is not before.snapshot:
            assign_embeddings(after, self._inspector.layers)
        _lift_floors(data, extremes)
        self.adopt(refinement, self._state.rank)

    @contextlib.contextmanager
    def during_fit(
        self, signature: Signature, take_sample: Callable[[], Sample], *, will_save: bool
    ) -> Iterator[None]:
        """Leaves the model refined, also after Ctrl-C. `will_save` is about its callbacks."""
        sample, cluster = functools.cache(take_sample), self._trainer.cluster
        self._fitting = signature, sample
        if isinstance(cluster, Cluster) and cluster.any(self.is_wanted and will_save):
            # Only the chief saves, and a pass of its own would put its shuffling out of step.
            early = take_sample()
            self._fitting = signature, lambda: early

        def finish() -> None:
            if self.is_wanted:
                self._expect(functools.partial(self._solved, signature, sample()))
                self._checkpoints.complete()

        try:
            yield
        except KeyboardInterrupt:
            finish()
            raise
        else:
            finish()
        finally:
            self._fitting, self._checkpoints = None, Checkpoints()

    @contextlib.contextmanager
    def saving(self, path: str | os.PathLike[str] | None) -> Iterator[None]:
        """Refines what is saved during a fit. `path` is given if that is one local file."""
        if not (self._fitting and self.is_wanted):
            yield
            return
        self._inspector.prepare_to_predict()
        signature, sample = self._fitting
        snapshot = Snapshot(self._inspector)

        def solve() -> Refinement | None:
            return self._solved(signature, sample(), snapshot)

        if path is None:
            self._expect(solve)
        yield
        if path is not None:
            self._checkpoints.note(path, solve, checksum(self._model), self._step())

    def save_again(self) -> None:
        """The files of a fit's last step, once it has gone back to better weights."""
        for path in self._checkpoints.saved_at(self._step()):
            (self._model.save if path.suffix == ".keras" else self._model.save_weights)(path)

    def _expect(self, solve: Solve | None) -> None:
        """Drops any refinement, for one of the present weights that is yet to come."""
        self.is_wanted, self._pending = True, solve
        self._state.refinement, self._state.refined_weights = None, checksum(self._model)
        self._state.expects_refinement = True

    def _step(self) -> int:
        return int(self._model.optimizer.iterations.numpy())

    def _solved(
        self, signature: Signature, sample: Sample, snapshot: Snapshot | None = None
    ) -> Refinement | None:
        try:
            extractor = FeatureExtractor(snapshot or Snapshot(self._inspector), signature)
            return refine(extractor, sample, self._state.rank)[0]
        except Exception as error:  # the training is sound, and must be kept
            warnings.warn(
                f"`fit` has trained the model, but could not refine it. {error} Then call "
                "`model.refine`, or make the model with `refine=False`.",
                stacklevel=2,
            )
            return None


def checksum(model: keras.Model) -> int:
    """Of the network's and the likelihoods' weights, in any order."""
    owners = model.network, *keras.tree.flatten(model.likelihood)
    return sum(zlib.crc32(x.numpy().tobytes()) for owner in owners for x in owner.weights)


def _count(data: Data, num_examples: Any) -> float:
    """Ends an endless stream. Gives each row's weight, which is less if they outnumber that."""
    given = arguments.optional_integer("num_examples", num_examples, minimum=1)
    count = data.count(None if data.is_finite else given)
    return min((given or count) / count, 1.0)


def _lift_floors(data: Data, targets: Iterable[Any]) -> None:
    """`targets` has, for each batch, those of each head."""
    for head, own in zip(data.heads, zip(*targets, strict=True), strict=True):
        if isinstance(head.likelihood, Standardized):
            head.likelihood.lift_floor(map(head.as_expectation, own))
