"""Which rows of a fit train the model, and which judge it."""

import itertools

import numpy as np

from tfsvi._training.data import subsets
from tfsvi._training.data.identities import identities
from tfsvi._training.data.sources import Data
from tfsvi._training.data.subsets import Subset, size_of
from tfsvi._training.steering.gauge import DRAWS
from tfsvi._utils.arguments import Array

_START = '`alpha="auto"` holds some rows of `x` out of training'
_REMEDY = "Pass `validation_data` to steer by, or a number as `alpha`."
UNJUDGED = (
    f"{_START}, but `x` has too few that do not repeat, so it cannot see overfitting. {_REMEDY}"
)
SEEN_BEFORE = (
    f"{_START}, but the network has been trained before. If that was on these rows, it will be too "
    "sure of itself. Pass rows that it has never seen as `validation_data`."
)
OWN_STEP = f"{_START} by their weights, which a `train_step` of your own may not use. {_REMEDY}"
NO_ROWS = np.zeros(0, np.int64)
_FEWEST_STEPS = 20  # between two measurements
_COST = 0.6  # the rows that a measurement passes forward, for each row that training does
_FEWEST_TRAINED = 80


class Split:
    """The judges are validation rows if there are any, and else rows that it holds out.

    Attributes:
        data: What to train on, and `count` its N.
        held_out: The identities of the rows that `data` leaves out.
        measured: The judges and a sample of the trained rows, which `is_judge` tells apart.
        checksum: Of the judges.
    """

    def __init__(self, data: Data, validation: Data | None, count: int) -> None:
        self.data, self.count, self.held_out = data, count, NO_ROWS
        total = data.count(None) if data.is_finite else count
        judges: Subset
        if validation:
            batches = itertools.islice(validation.preview(), validation.steps)
            most, reach = subsets.most_rows(validation), sum(x.size for x in batches)
            judges = [*map(data.weighted_by_class, subsets.even_sample(validation, most, reach))]
        else:
            self.held_out, judges = _held_out(data)
            share = 1 - size_of(judges) / total
            self.data = data.without(self.held_out, 1 / share)
            self.count = max(round(count * share), 1)
        trained = subsets.even_sample(self.data, max(size_of(judges), _FEWEST_TRAINED), total)
        marked = [
            (batch, np.full(batch.size, index < len(judges)))
            for index, batch in enumerate([*judges, *trained])
        ]
        self.measured, marks = zip(*subsets.joined_by_shape(marked), strict=True)
        self.is_judge = np.concatenate(marks)
        self.checksum = sum(int(x) for each in judges for x in identities(each.inputs)) % 2**52

    def interval(self, steps_per_update: int) -> int:
        """The steps from one measurement to the next."""
        rows_per_update = self.data.batch_size * steps_per_update
        affordable = int(DRAWS * len(self.is_judge) / (_COST * rows_per_update))
        return max(_FEWEST_STEPS, affordable) * steps_per_update


def _held_out(data: Data) -> tuple[Array, Subset]:
    if not data.is_repeatable:
        raise ValueError(f"{_START}, and cannot find them again in a generator. {_REMEDY}")
    chosen = subsets.choose_held_out(data)
    judges = subsets.rows_with(data, chosen)
    if 3 * size_of(judges) < 2 * len(chosen):
        raise ValueError(
            f"{_START}, but `x` gives other rows in each pass, as augmentation does. {_REMEDY}"
        )
    if size_of(judges) < 2:
        return NO_ROWS, []
    return chosen, judges
