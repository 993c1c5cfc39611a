"""Divides a steered fit's rows into those that train the model and those that are held out.

A `Mask` keeps the second from training, and leaves batches their shapes and epochs their length.
"""

from collections.abc import Iterable

import numpy as np

from tfsvi._data.batch import Batch
from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import are_among
from tfsvi._data.sources import ArrayData, Data
from tfsvi._data.subsets import Subset, even_sample, most_rows, rows_with, size_of
from tfsvi._training.steering.held_out_loss import DRAWS, MonitoredRows
from tfsvi._training.steering.history import History
from tfsvi._utils.arguments import Array

_FEWEST_STEPS = 20  # between two measurements
_COST = 0.6  # the rows that a measurement passes forward, for each row that training does
_FEWEST_TRAINED = 80
_FOUND_AGAIN = 2 / 3  # of the held-out rows, in a second pass; fewer mean augmentation


class Mask:
    """Rows with the `chosen` identities weigh 0, and the others `factor` times more."""

    def __init__(self, chosen: Array, factor: float = 1.0) -> None:
        self._chosen, self._factor = chosen, np.float32(factor)
        self.rows_met = self.rows_masked = 0

    def __call__(self, batch: Batch, ids: Array) -> Batch:
        is_held = are_among(ids, self._chosen)
        self.rows_met += batch.size
        self.rows_masked += int(is_held.sum())
        return self._without(batch, is_held)

    def _without(self, batch: Batch, is_held: Array) -> Batch:
        return batch.scaled(np.where(is_held, 0, self._factor))


class StandIns(Mask):
    """Copies of other rows take their places: of the same batch, or else of the last with any.

    This serves a step that ignores weights, and batches that a held-out group would fill.
    """

    def __init__(self, chosen: Array, spare: Iterable[Batch]) -> None:
        super().__init__(chosen)
        self._spare = {batch.row_shapes: batch for batch in spare}

    def _without(self, batch: Batch, is_held: Array) -> Batch:
        if len(others := np.flatnonzero(~is_held)):
            index = np.arange(batch.size)
            index[is_held] = others[_evenly(batch.size - len(others), among=len(others))]
            self._spare[batch.row_shapes] = filled = batch.take(index)
            return filled
        if (spare := self._spare.get(batch.row_shapes)) is None:
            return super()._without(batch, is_held)
        return spare.take(_evenly(batch.size, among=spare.size))


class Split:
    """With validation rows, those stand for the held-out ones, and every row of `data` trains.

    Attributes:
        data: What to train on, and `count` its N.
        held_out: The identities of the rows that `data` leaves out.
        monitored: The rows to measure the losses on.
        is_fair: Whether the network is known never to have been trained on the held-out rows.
        history: As it will be after the fit.
    """

    def __init__(
        self, data: Data, validation: Data | None, count: int, history: History, uses_weights: bool
    ) -> None:
        self.data, self.count, self.held_out = data, count, NO_ROWS
        self._mask: Mask | None = None
        self._is_augmented = False
        survey = Survey.of(data)
        history = history.recognizing(survey)
        if validation:
            rows = even_sample(validation, most_rows(validation), validation.reach())
            rows = [data.weighted_by_class(batch) for batch in rows]  # as the training loss is
        else:
            rows = self._hold_out(survey, history.choice(survey), uses_weights=uses_weights)
        self.history = history.after(survey, self.held_out)
        self.is_fair = len(self.history.held_out) == len(self.held_out)
        if survey.rows < data.size or self._is_augmented:  # other rows will come than were surveyed
            self.history = self.history._replace(bound=0)
        most = max(size_of(rows), _FEWEST_TRAINED)
        trained = even_sample(self.data, most, data.size)
        self.monitored = MonitoredRows(rows, trained, None if validation else survey)
        if self._mask:  # from here on it counts what training meets
            self._mask.rows_met = self._mask.rows_masked = 0

    def interval(self, steps_per_update: int) -> int:
        """The steps from one measurement to the next."""
        rows_per_update = self.data.batch_size * steps_per_update
        measured_rows = DRAWS * size_of(self.monitored.batches)
        return max(_FEWEST_STEPS, int(measured_rows / (_COST * rows_per_update))) * steps_per_update

    def fresh(self) -> Array:
        """Those of `held_out` that training has never seen."""
        return NO_ROWS if self.has_leaked() else self.history.held_out

    def has_leaked(self) -> bool:
        """Whether a generator's second pass lacked the held-out rows, and so had their twins."""
        if self.data.is_repeatable or not self._mask or self._mask.rows_met < 2 * self.data.size:
            return False
        return self._mask.rows_masked < (1 + _FOUND_AGAIN) * len(self.held_out)

    def _hold_out(self, survey: Survey, chosen: Array, *, uses_weights: bool) -> Subset:
        """Keeps the chosen rows from training and returns them, or none if that cannot be done."""
        data, count = self.data, int(are_among(survey.ids, chosen).sum())
        if count < 2:
            return []
        rows, found_again = rows_with(data, chosen)
        if found_again < max(_FOUND_AGAIN * len(chosen), 2):
            self._is_augmented = True
            return []
        trained_share = 1 - count / data.size
        self._mask = Mask(chosen, 1 / trained_share)
        # Unless rows are shuffled, a group would fill batch after batch with weights of 0.
        is_mixed = survey.groups is None or (isinstance(data, ArrayData) and data.batching.shuffle)
        if not (uses_weights and is_mixed):
            spare = even_sample(data.without(self._mask), _FEWEST_TRAINED, data.size)
            unscaled = np.full(1, trained_share, np.float32)
            self._mask = StandIns(chosen, [batch.scaled(unscaled) for batch in spare])
        self.data, self.held_out = data.without(self._mask), chosen
        self.count = max(round(self.count * trained_share), 1)
        return rows


def _evenly(count: int, among: int) -> Array:
    return np.arange(count) * among // max(count, 1)
