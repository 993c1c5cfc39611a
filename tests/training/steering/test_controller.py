"""The rule that moves alpha, on simulated losses."""

import math

import numpy as np
import pytest

from tests.helpers import assert_same
from tfsvi._training.steering.controller import Controller


def settled(losses_at, kl_per_row=1e4):
    """The alphas of the last steps, for a model whose losses follow alpha with a lag."""
    controller, log_alpha, alphas = Controller(), 0.0, []
    spread = np.resize([-0.7, 0.7], 100)
    for _ in range(400):
        log_alpha += 0.1 * (math.log(controller.alpha) - log_alpha)
        held_out, trained = losses_at(log_alpha)
        controller = controller.after(held_out + spread, trained + spread, kl_per_row)
        alphas.append(controller.alpha)
    return np.array(alphas[-50:])


@pytest.mark.parametrize("luck", [-0.3, 0, 0.3, 3])
def test_alpha_settles_near_the_best_held_out_loss_however_hard_those_rows_are(luck):
    def losses_at(log_alpha):
        trained = 0.4 * log_alpha
        return luck + 0.2 * (log_alpha + 2) ** 2 - 0.7, trained

    held_out = np.array([losses_at(math.log(each))[0] for each in settled(losses_at)])
    assert held_out.max() < losses_at(-2)[0] + 0.7 / math.sqrt(100)  # its standard error


@pytest.mark.parametrize(("kl_per_row", "alpha"), [(0.01, 1), (3, 0.05)])
def test_a_network_that_cannot_overfit_keeps_a_weight_on_its_kl(kl_per_row, alpha):
    assert_same(settled(lambda each: (each, each), kl_per_row), np.full(50, alpha))


def test_a_loss_that_is_not_finite_is_passed_over():
    before = Controller().after(np.ones(5), np.ones(5), 100)
    after = before.after(np.array([1, np.inf]), np.ones(5), 100)
    assert after[2:] == before[2:]
    assert after.log_base == before.log_base
