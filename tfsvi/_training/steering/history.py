"""Which rows the network has been trained on, as far as is known."""

from typing import NamedTuple

import numpy as np

from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import are_among
from tfsvi._utils.arguments import Array

_ABOVE_ALL = 2**62
_UNSAVED_BITS = 2**46 - 1
_FEWEST_REMEMBERED = 2**20


class History(NamedTuple):
    """By default nothing is known, so any row may have been trained on. Arrays are sorted.

    A file keeps only `bound` and `saved_checksum`, since an identity can give a row away.
    """

    held_out: Array = NO_ROWS  # the identities of rows that training has never seen
    trained: Array = NO_ROWS
    bound: int = 0  # any identity below it is unseen too, unless it is in `trained`
    saved_checksum: int = 0  # of the held-out rows of a loaded model, until they are found
    last_rows: int | None = None  # the checksum of the last fit's survey
    last_choice: Array = NO_ROWS

    @classmethod
    def of_new_network(cls) -> "History":
        return cls(bound=_ABOVE_ALL)

    @property
    def is_loaded(self) -> bool:
        """Whether its held-out rows are yet to be found."""
        return self.last_rows is None and bool(self.saved_checksum or self.bound)

    def is_unseen(self, found: Array) -> Array:
        is_new = (found < self.bound) & ~are_among(found, self.trained)
        return is_new | are_among(found, self.held_out)

    def recognizing(self, survey: Survey) -> "History":
        """With a loaded model's held-out rows, if these rows give the very same ones."""
        if self.saved_checksum and _checksum(chosen := survey.choose()) == self.saved_checksum:
            return self._replace(held_out=chosen, saved_checksum=0)
        return self

    def choice(self, survey: Survey) -> Array:
        """The rows to hold out: unseen ones, unless that leaves under half as many."""
        if survey.checksum == self.last_rows and len(self.last_choice):
            return self.last_choice
        usual = survey.choose()
        if (is_unseen := self.is_unseen(survey.ids)).all():
            return usual
        unseen = survey.choose(is_unseen)
        rows, usual_rows = (are_among(survey.ids, each).sum() for each in (unseen, usual))
        return unseen if 2 * rows >= usual_rows else usual

    def after(self, survey: Survey, chosen: Array) -> "History":
        """Once all the surveyed rows but the chosen ones have been trained on."""
        if survey.checksum == self.last_rows and np.array_equal(chosen, self.last_choice):
            return self
        found = np.unique(survey.ids)
        new = found[~are_among(found, chosen) & ~are_among(found, self.trained)]
        trained = np.insert(self.trained, np.searchsorted(self.trained, new), new)
        trained = trained[: max(2 * len(found), _FEWEST_REMEMBERED)]  # the lowest matter most
        held_out = chosen[self.is_unseen(chosen)]
        return History(held_out, trained, self.bound, 0, survey.checksum, chosen)

    def without_identities(self) -> "History":
        """What a file may keep: enough to find the held-out rows again among the same rows."""
        bound = int(min([self.bound, *self.trained[:1]])) & ~_UNSAVED_BITS
        return History(bound=bound, saved_checksum=self.saved_checksum or _checksum(self.held_out))


def _checksum(chosen: Array) -> int:
    """Too short to tell what the rows were."""
    return int(chosen.sum()) % 2**24
