import numpy as np
import pytest

from tfsvi._utils import anonymity


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ((79, 86.75), 80),
        ((18, 10.5), 15),
        ((-3.2, -4.1), -4),
        ((1234.5, -8000), 0),
        ((0.30001, 0.34), 0.32),
        ((0.1, 0.1), 0.1),
        ((3.3e20, 4.2e20), 4e20),
    ],
)
def test_the_roundest_number(ends, expected):
    assert anonymity.roundest(*ends) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_range_holds_the_values_closely_and_is_none_of_them(seed):
    random = np.random.default_rng(seed)
    values = random.lognormal(0, random.uniform(0.01, 2), random.integers(5, 500))
    values *= random.choice([-1, 1]) * 10.0 ** random.integers(-9, 9)
    low, typical, high = found = anonymity.rounded_range(values)
    assert low < values.min() < typical < values.max() < high
    assert high - low <= 1.25 * np.ptp(values)
    assert not np.isin(found, values).any()


def test_a_whole_end_stays_only_if_enough_rows_share_it():
    assert anonymity.rounded_range(np.arange(60) % 12 + 1)[::2] == (1, 12)
    assert anonymity.rounded_range(np.r_[np.arange(18, 78), 93])[::2] == (15, 100)
