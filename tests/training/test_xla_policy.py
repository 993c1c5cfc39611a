"""Which blocks run under XLA."""

import numpy as np

from tfsvi._data.blocks import BlockSizer, blocks_by_index
from tfsvi._training.compiled_loop import Plan, XlaPolicy


def tiny(*, is_asked_for=False):
    return XlaPolicy(lambda rows: 0, is_asked_for=is_asked_for)


def compiled_steps(policy, rows, batch_size, epochs=1):
    """The batch size of each step of a fit that runs under XLA."""
    found, plan, sizer = [], Plan(epochs, -(-rows // batch_size)), BlockSizer()
    sizer.count = 256
    for _ in range(epochs):
        blocks = blocks_by_index([np.zeros(rows)], np.arange(rows), batch_size, sizer)
        for index, block in enumerate(blocks):
            if policy.compiles(block, plan, starts_pass=index == 0):
                found += [block.arrays[0].shape[1]] * block.batches
    return found


def test_a_shape_is_compiled_once_it_has_enough_steps_ahead_or_behind():
    policy = tiny()
    assert compiled_steps(policy, 4403, 4, epochs=4) == []
    assert compiled_steps(policy, 4403, 4, epochs=3) == [4] * 2200  # from an epoch's start
    assert compiled_steps(policy, 5503, 5, epochs=5) == [5] * 5500  # the last batch is too rare
    # A last batch costs more than a step, since it has a call of its own.
    assert compiled_steps(policy, 13, 6, epochs=1375) == [1] * 1375


def test_a_large_network_is_compiled_sooner():
    large = XlaPolicy(lambda rows: 10**7 * rows, is_asked_for=False)
    assert compiled_steps(large, 20, 4) == [4] * 5


def test_even_on_request_xla_compiles_only_a_few_shapes():
    policy = tiny(is_asked_for=True)
    sizes = [size for rows in range(4, 30) for size in compiled_steps(policy, rows, rows)]
    assert sizes == list(range(4, 12))
    assert compiled_steps(policy, 40 * 6000, 40) == [40] * 6000  # long enough to be worth it
