"""Which rows of a fit train the model, and which judge it."""

import numpy as np

from tfsvi._data import subsets
from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import are_among, identities
from tfsvi._data.masks import Mask, StandIns
from tfsvi._data.sources import ArrayData, Data
from tfsvi._data.subsets import Subset, size_of
from tfsvi._training.steering.gauge import DRAWS
from tfsvi._training.steering.history import History
from tfsvi._utils.arguments import Array

_FEWEST_STEPS = 20  # between two measurements
_COST = 0.6  # the rows that a measurement passes forward, for each row that training does
_FEWEST_TRAINED = 80
_FOUND_AGAIN = 2 / 3  # of the held-out rows, in a second pass; fewer mean augmentation


class Split:
    """The judges are validation rows if there are any, and else rows that it holds out.

    Attributes:
        data: What to train on, and `count` its N.
        held_out: The identities of the rows that `data` leaves out.
        measured: The judges and a sample of the trained rows, which `is_judge` tells apart.
        checksum: Of the judges' inputs.
        order: The judges' places in `measured`, sorted by `judged`, the hashes of the whole rows.
        groups: Of the rows in `order`, numbered from 0. Rows without one are each their own.
        is_fair: Whether the network is known never to have been trained on the judges.
        history: As it will be after the fit.
    """

    def __init__(
        self,
        data: Data,
        validation: Data | None,
        count: int,
        history: History,
        *,
        uses_weights: bool = True,
    ) -> None:
        self.data, self.count, self.held_out = data, count, NO_ROWS
        self._mask: Mask | None = None
        self._is_augmented = False
        survey, total = Survey.of(data), data.size
        history = history.recognizing(survey)
        judges: Subset
        if validation:
            sample = subsets.even_sample(
                validation, subsets.most_rows(validation), validation.reach()
            )
            judges = [*map(data.weighted_by_class, sample)]
        else:
            judges = self._hold_out(survey, history.choice(survey), uses_weights)
        self.history = history.after(survey, self.held_out)
        self.is_fair = len(self.history.held_out) == len(self.held_out)
        if survey.rows < total or self._is_augmented:  # other rows will come than were surveyed
            self.history = self.history._replace(bound=0)
        trained = subsets.even_sample(self.data, max(size_of(judges), _FEWEST_TRAINED), total)
        marked = [
            (batch, np.full(batch.size, index < len(judges)))
            for index, batch in enumerate([*judges, *trained])
        ]
        joined = subsets.joined_by_shape(marked)
        self.measured = [batch for batch, _ in joined]
        self.is_judge = np.concatenate([np.zeros(0, bool), *(marks for _, marks in joined)])
        self.checksum = sum(int(identities(each.inputs).sum()) for each in judges) % 2**52
        whole = np.concatenate([NO_ROWS, *(identities(each.flat()) for each in judges)])
        # Batches of judges come first, so joining them by shape has kept their order.
        self.order = np.flatnonzero(self.is_judge)[np.argsort(whole, stable=True)]
        self.judged, self.groups = np.sort(whole), np.arange(len(whole))
        if survey.groups is not None and len(self.held_out):
            found = np.concatenate([identities(each.inputs) for each in self.measured])[self.order]
            sorter = np.argsort(survey.found)
            groups = survey.groups[sorter[np.searchsorted(survey.found, found, sorter=sorter)]]
            self.groups = np.unique(groups, return_inverse=True)[1]
        if self._mask:
            self._mask.rows = self._mask.hits = 0

    def interval(self, steps_per_update: int) -> int:
        """The steps from one measurement to the next."""
        rows_per_update = self.data.batch_size * steps_per_update
        affordable = int(DRAWS * len(self.is_judge) / (_COST * rows_per_update))
        return max(_FEWEST_STEPS, affordable) * steps_per_update

    def fresh(self) -> Array:
        """Those of `held_out` that training has never seen."""
        return NO_ROWS if self.has_leaked() else self.history.held_out

    def has_leaked(self) -> bool:
        """Whether a generator's second pass lacked the held-out rows, and so had their twins."""
        if self.data.is_repeatable or not self._mask or self._mask.rows < 2 * self.data.size:
            return False
        return self._mask.hits < (1 + _FOUND_AGAIN) * len(self.held_out)

    def _hold_out(self, survey: Survey, chosen: Array, uses_weights: bool) -> Subset:
        """Gives the judges, or none if no rows can be kept from training."""
        data, rows = self.data, int(are_among(survey.found, chosen).sum())
        if rows < 2:
            return []
        judges, found_again = subsets.rows_with(data, chosen)
        if found_again < max(_FOUND_AGAIN * len(chosen), 2):
            self._is_augmented = True
            return []
        share = 1 - rows / data.size
        # Unless rows are shuffled, a group would fill batch after batch with weights of 0.
        is_mixed = survey.groups is None or (isinstance(data, ArrayData) and data.batching.shuffle)
        self._mask = Mask(chosen, 1 / share)
        if not (uses_weights and is_mixed):
            spare = subsets.even_sample(data.without(self._mask), _FEWEST_TRAINED, data.size)
            self._mask = StandIns(
                chosen, [batch.scaled(np.full(1, share, np.float32)) for batch in spare]
            )
        self.data, self.held_out = data.without(self._mask), chosen
        self.count = max(round(self.count * share), 1)
        return judges
