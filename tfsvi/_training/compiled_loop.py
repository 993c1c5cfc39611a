"""Runs a block of batches in one call. For a small network, calls cost more than arithmetic."""

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_tfp
from tfsvi._data.blocks import Block
from tfsvi._training.objective import HEAD_LOSS
from tfsvi._utils.interrupts import uninterrupted

# Compiling a shape takes as long as this many steps of a tiny network lose outside XLA. A step
# loses as much again for each `_VALUES` of its weights and activations.
_STEPS_TO_BREAK_EVEN, _VALUES = 5500, 20_000
_STEPS_FOR_LONE_CALL = 4  # what a call for one rare batch loses
_SHAPES_AT_ONCE = 8  # under `jit_compile=True`; data of ever new sizes must earn the rest
_MEANS = ("loss", "data_loss", "kl")  # with the heads' losses; other logs keep their last value

# (one batch of each array, the number of its first row) -> logs
Step = Callable[[list[tf.Tensor], tf.Tensor], dict[str, tf.Tensor]]


class Plan(NamedTuple):
    """How much a call of `fit` or `evaluate` is to run."""

    passes: float
    steps: int | None  # in a pass, if that is known


_ONCE = Plan(1, 1)


class CompiledLoop:
    """Traces `step` once for all shapes, and compiles the loop around it for those where that pays.

    If a block makes its loss or one of `guarded` infinite or NaN, they go back to how they were.
    `values` gives the size of a step, for a number of rows.
    """

    def __init__(
        self,
        step: Step,
        results: Callable[[], dict[str, tf.Tensor]],
        specs: Sequence[tf.TensorSpec],
        *,
        guarded: Sequence[keras.Variable],
        eager: bool,
        xla: bool | str,
        values: Callable[[int], int] = lambda rows: 0,
    ) -> None:
        self._results = results
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self._guarded = list(guarded)
        self._xla = xla
        self._eager = eager
        self._values = values
        self._compiled_shapes: set[Any] = set()
        self._steps_by_shape: collections.Counter[Any] = collections.Counter()
        self._earlier_steps = self._steps_by_shape.copy()
        self._compiled: Any = None
        blocks = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in specs]
        self._block_specs = [*blocks, tf.TensorSpec([2], tf.int32)]
        self._step: Any = step if eager else self._prepared(step, specs)

    def _prepared(self, step: Step, specs: Sequence[tf.TensorSpec]) -> Any:
        function = tf.function(step, autograph=False)
        return function.get_concrete_function(list(specs), tf.TensorSpec((), tf.int32))

    def _zero_logs(self) -> dict[str, tf.Tensor]:
        outputs = self._step.structured_outputs
        return tf.nest.map_structure(lambda each: tf.zeros(each.shape, each.dtype), outputs)

    def __call__(self, block: Block, first_row: int, plan: Plan = _ONCE) -> dict[str, Any]:
        """The logs. Those in `_MEANS` are means over the block's batches."""
        arrays = [
            tf.constant(array.astype(dtype, copy=False))
            for array, dtype in zip(block.arrays, self._dtypes, strict=True)
        ]
        arguments = (*arrays, tf.constant(np.array([block.batches, first_row % 2**31], np.int32)))
        if self._eager:
            with uninterrupted():  # a graph's call cannot be cut short anyway
                logs = self._run(*arguments)
        elif self._xla and self._is_worth_compiling(block, first_row, plan):
            logs = self._run_compiled(*arguments)
        else:
            logs = self._graph(*arguments)
        return {name: _plain(logs[name]) for name in sorted(logs, key=_log_order)}

    def _is_worth_compiling(self, block: Block, first_row: int, plan: Plan) -> bool:
        """By counts and never by a clock, and only between passes: XLA rounds in its own way."""
        shapes = tuple(array.shape for array in block.arrays)
        if not first_row:
            self._earlier_steps = self._steps_by_shape.copy()
        if shapes not in self._compiled_shapes:
            if block.is_regular:
                steps, in_a_pass = block.batches, plan.steps or 1
            else:
                steps, in_a_pass = max(block.batches, _STEPS_FOR_LONE_CALL), _STEPS_FOR_LONE_CALL
            self._steps_by_shape[shapes] += steps
            planned = plan.passes * in_a_pass
            needed = _STEPS_TO_BREAK_EVEN / (1 + self._values(shapes[0][1]) / _VALUES)
            is_asked_for = self._xla is True and len(self._compiled_shapes) < _SHAPES_AT_ONCE
            if is_asked_for or max(planned, self._earlier_steps[shapes]) >= needed:
                self._compiled_shapes.add(shapes)
        return shapes in self._compiled_shapes

    @functools.cached_property
    def _graph(self) -> Any:
        return self._trace(xla=False)

    def _run_compiled(self, *arguments: tf.Tensor) -> dict[str, tf.Tensor]:
        if self._compiled is not None:
            return private_tfp.call_unchecked(self._compiled, arguments)
        compiled = self._trace(xla=True)
        try:
            logs = compiled(*arguments)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if self._xla != "auto":
                raise
            logs = self._graph(*arguments)  # raises again if the fault is not XLA's
            self._xla = False
            warnings.warn(
                "XLA cannot compile this model, so it runs as an ordinary graph, which is slower. "
                f"Pass `jit_compile=False` to `compile` to skip the attempt. {error.message[:400]}",
                stacklevel=2,
            )
            return logs
        self._compiled = compiled
        return logs

    def _trace(self, *, xla: bool) -> Any:
        function = tf.function(self._run, autograph=False, jit_compile=xla)
        with uninterrupted():
            return function.get_concrete_function(*self._block_specs)

    def _run(self, *arguments: tf.Tensor) -> Any:
        *arrays, numbers = arguments
        count, first_row = tf.unstack(numbers)
        before = [tf.identity(variable.value) for variable in self._guarded]
        rows = tf.shape(arrays[0])[1]

        def take_step(index: tf.Tensor, totals: dict[str, tf.Tensor]) -> Any:
            logs = self._step([array[index] for array in arrays], first_row + index * rows)
            sums = {name: totals.get(name, 0.0) + logs[name] for name in _means_among(logs)}
            return index + 1, {**logs, **sums}

        if self._eager:
            logs: dict[str, tf.Tensor] = {}
            for index in tf.range(count):
                logs = take_step(index, logs)[1]
        else:
            zeros = self._zero_logs()
            logs = tf.while_loop(
                lambda index, _: index < count, take_step, (0, zeros), parallel_iterations=1
            )[1]
        logs |= {name: logs[name] / tf.cast(count, tf.float32) for name in _means_among(logs)}
        if self._guarded:
            logs["loss"] = self._guard(logs.get("loss", tf.constant(0.0)), before)
        return {**self._results(), **logs}

    def _guard(self, loss: tf.Tensor, before: list[tf.Tensor]) -> tf.Tensor:
        """The loss, or NaN after undoing the block."""
        after = [tf.convert_to_tensor(variable.value) for variable in self._guarded]
        sound = [
            tf.reduce_all(tf.math.is_finite(new) | ~tf.math.is_finite(old))
            for new, old in zip(after, before, strict=True)
            if old.dtype.is_floating
        ]
        finite = tf.reduce_all([tf.math.is_finite(loss), *sound])
        for variable, new, old in zip(self._guarded, after, before, strict=True):
            variable.assign(tf.where(finite, new, old))
        return tf.where(finite, loss, np.nan)


def _means_among(logs: dict[str, Any]) -> list[str]:
    return [name for name in logs if name in _MEANS or name.endswith(HEAD_LOSS)]


def _log_order(name: str) -> int:
    own = (*_MEANS, "alpha")
    return own.index(name) if name in own else len(own)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    array = value.numpy() if tf.is_tensor(value) else np.asarray(value)
    return array if array.ndim else float(array)


class Averages:
    """Combines the logs of blocks into those of an epoch."""

    def __init__(self) -> None:
        self.rows = 0
        self.steps = 0
        self.logs: dict[str, Any] = {}

    def add(self, block: Block, logs: dict[str, Any]) -> None:
        rows = block.batches * block.arrays[0].shape[1]
        self.rows += rows
        self.steps += block.batches
        share = rows / self.rows
        means = {
            name: (1 - share) * self.logs.get(name, 0.0) + share * logs[name]
            for name in _means_among(logs)
        }
        self.logs = logs | means
