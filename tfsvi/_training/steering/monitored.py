"""The rows whose losses steer alpha: the held-out or validation rows, and a few trained ones."""

import numpy as np

from tfsvi._data.held_out import NO_ROWS, Survey
from tfsvi._data.identities import identities
from tfsvi._data.subsets import Subset, joined_by_shape, size_of
from tfsvi._utils.arguments import Array


class MonitoredRows:
    """Both kinds in the same batches, so that a measurement is one call for each shape of row.

    Attributes:
        held_out: The places of the held-out rows in `batches`, in an order that depends only on
            their values. So their losses can be paired with those of an earlier fit.
        trained: The places of the others.
        groups: Of the rows in `held_out`, numbered from 0. Without any, each row is its own.
        checksum: Of the held-out inputs. A file keeps it.
        fingerprint: Equal for the same held-out inputs, targets and weights.
    """

    def __init__(self, held_out: Subset, trained: Subset, survey: Survey | None) -> None:
        """`survey` is that of the data which the held-out rows were taken from, if any."""
        self.batches, order = joined_by_shape([*held_out, *trained])
        ids = np.concatenate([NO_ROWS, *(identities(each.inputs) for each in held_out)])
        whole = np.concatenate([NO_ROWS, *(identities(each.flat()) for each in held_out)])
        by_value = np.argsort(whole, stable=True)
        self.held_out = np.argsort(order)[by_value]
        self.trained = np.flatnonzero(order >= size_of(held_out))
        self.groups = _groups(ids[by_value], survey)
        self.checksum, self.fingerprint = int(ids.sum()) % 2**52, whole[by_value].tobytes()


def _groups(ids: Array, survey: Survey | None) -> Array:
    if survey is None or survey.groups is None:
        return np.arange(len(ids))
    sorter = np.argsort(survey.ids)
    groups = survey.groups[sorter[np.searchsorted(survey.ids, ids, sorter=sorter)]]
    return np.unique(groups, return_inverse=True)[1]
