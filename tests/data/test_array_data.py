"""The order in which rows in memory are served."""

import numpy as np
import pytest

from tests.data.rows import data_of
from tfsvi._data.blocks import BlockSizer


@pytest.mark.parametrize("shuffle", [True, False])
def test_epochs_of_a_given_length_go_through_whole_passes(shuffle):
    """The steps reach from one round of passes that are shuffled together into the next."""
    rows = 20_000
    x, y = np.zeros((rows, 3)), np.arange(rows, dtype=float)
    data = data_of(x, y, batch_size=8000, steps=3, shuffle=shuffle)
    epochs = (data.training_blocks(0, step, 0, BlockSizer()) for step in range(0, 15, 3))
    served = [block.arrays[1][: block.batches] for blocks in epochs for block in blocks]
    passes = np.concatenate(served).reshape(6, rows)
    assert (np.sort(passes) == y).all()
    assert len({each.tobytes() for each in passes}) == (6 if shuffle else 1)
