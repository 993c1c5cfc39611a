"""The scale of `novelty`, over many data sets."""

import numpy as np
import pytest
import tensorflow as tf

from tfsvi._refinement.fitting.folds import Folds
from tfsvi._refinement.fitting.novelty import fit_novelty


@pytest.mark.parametrize("width", [3, 30])
def test_on_average_it_is_the_share_of_fresh_rows_that_are_less_novel(width):
    folds = Folds(np.zeros(200, bool), np.zeros(200, bool), np.arange(200))
    random, shares = np.random.default_rng(0), []
    for _ in range(20):
        known, fresh = random.normal(size=(200, width)), random.normal(size=(2000, width))
        novelty = fit_novelty({"inputs": known}, [], folds, rank=320)
        (measure,) = novelty.measure({"inputs": tf.constant(fresh)})
        found = novelty.rank(measure.with_excess)
        shares.append([np.mean(found > level) for level in (0.8, 0.95)])
    assert np.mean(shares, axis=0) == pytest.approx([0.2, 0.05], rel=0.25)
