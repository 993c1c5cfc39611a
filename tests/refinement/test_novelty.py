"""The scale of `novelty`, over many data sets."""

import numpy as np
import pytest
import tensorflow as tf

from tfsvi._refinement.fitting.familiarity import fitted_novelty
from tfsvi._refinement.fitting.judging import Roles
from tfsvi._refinement.novelty import View


@pytest.mark.parametrize("width", [3, 30])
def test_on_average_it_is_the_share_of_fresh_rows_that_are_less_novel(width):
    roles = Roles(np.zeros(200, bool), np.zeros(200, bool), np.arange(200))
    random, shares = np.random.default_rng(0), []
    for _ in range(20):
        known, fresh = random.normal(size=(200, width)), random.normal(size=(2000, width))
        novelty = fitted_novelty([View(known, "inputs")], roles, rank=320)
        found = novelty.rank(novelty.measure([View(tf.constant(fresh), "inputs")]).distances)
        shares.append([np.mean(found > level) for level in (0.8, 0.95)])
    assert np.mean(shares, axis=0) == pytest.approx([0.2, 0.05], rel=0.25)
