"""Skill beside a constant."""

import numpy as np
import pytest

from tfsvi._diagnostics.skill import RegressionTargets


def test_absolute_skill_is_beside_each_outputs_weighted_median():
    values = np.array([[0, 0, 7], [1, 10, 7], [9, 40, 7]])
    weights = np.array([[3, 1, 0], [1, 1, 0], [1, 1, 0]])
    found = RegressionTargets(values, weights).absolute_skill(values + 1.0)
    assert found == pytest.approx(1 - (5 / 10 + 3 / 40) / 2)
