"""Which shapes of block repay the seconds that XLA takes to compile a loop for them."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from tfsvi._data.blocks import Block
from tfsvi._utils.arguments import Shape

# Compiling a shape takes as long as this many steps of a tiny network lose outside XLA. A step
# loses as much again for each `_VALUES` of its weights and activations.
_STEPS_TO_BREAK_EVEN, _VALUES = 5500, 20_000
_STEPS_FOR_LONE_CALL = 4  # what a call for one rare batch loses
_SHAPES_AT_ONCE = 8  # under `jit_compile=True`; data of ever new sizes must earn the rest


class Plan(NamedTuple):
    """How much a call of `fit` or `evaluate` is to run."""

    passes: float = 1
    steps: int | None = 1  # in a pass, if that is known


class XlaPolicy:
    """Compiles a shape once it has enough steps ahead of it, or behind it.

    It goes by counts and never by a clock, and changes only between passes. XLA rounds in its own
    way, so anything else would make a seed's results vary.
    """

    def __init__(self, values: Callable[[int], int], *, is_asked_for: bool) -> None:
        """`values` gives the size of a step, for a number of rows."""
        self._values, self._is_asked_for = values, is_asked_for
        self._compiled = set[tuple[Shape, ...]]()
        self._steps = collections.Counter[tuple[Shape, ...]]()
        self._steps_before_pass = self._steps.copy()

    def compiles(self, block: Block, plan: Plan, *, starts_pass: bool) -> bool:
        """Whether to run this block under XLA. It must be asked of every block."""
        shapes = tuple(array.shape for array in block.arrays)
        if starts_pass:
            self._steps_before_pass = self._steps.copy()
        if shapes not in self._compiled:
            least = 1 if block.is_regular else _STEPS_FOR_LONE_CALL
            self._steps[shapes] += max(block.batches, least)
            ahead = plan.passes * ((plan.steps or 1) if block.is_regular else least)
            needed = _STEPS_TO_BREAK_EVEN / (1 + self._values(shapes[0][1]) / _VALUES)
            is_free = self._is_asked_for and len(self._compiled) < _SHAPES_AT_ONCE
            if is_free or max(ahead, self._steps_before_pass[shapes]) >= needed:
                self._compiled.add(shapes)
        return shapes in self._compiled
