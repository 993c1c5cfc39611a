"""Runs a block of batches in one call. For a small network, calls cost more than arithmetic."""

import collections
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_tfp
from tfsvi._data.blocks import Block
from tfsvi._training.objective import HEAD_LOSS, TERMS, Logs
from tfsvi._utils.arguments import Shape
from tfsvi._utils.interrupts import uninterrupted

# Compiling a shape takes as long as this many steps of a tiny network lose outside XLA. A step
# loses as much again for each `_VALUES` of its weights and activations.
_STEPS_TO_BREAK_EVEN, _VALUES = 5500, 20_000
_STEPS_FOR_LONE_CALL = 4  # what a call for one rare batch loses
_SHAPES_AT_ONCE = 8  # under `jit_compile=True`; data of ever new sizes must earn the rest

# (one batch of each array, the number of its first row) -> logs
Step = Callable[[list[tf.Tensor], tf.Tensor], Logs]


class Plan(NamedTuple):
    """How much a call of `fit` or `evaluate` is to run."""

    passes: float
    steps: int | None  # in a pass, if that is known


class XlaPolicy:
    """Compiles a shape of block once enough steps lie ahead of it or behind it to repay that.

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


class CompiledLoop:
    """Traces `step` once for all shapes, and compiles the loop around it for those where that pays.

    Args:
        results: Gives the metrics' logs, at the end of a block.
        specs: Of one batch of each array.
        guarded: If a block makes its loss or one of these infinite or NaN, it is undone.
        xla: With "auto", a step that XLA refuses runs as an ordinary graph.
        values: Gives the size of a step, for a number of rows.
    """

    def __init__(
        self,
        step: Step,
        results: Callable[[], Logs],
        specs: Sequence[tf.TensorSpec],
        *,
        guarded: Sequence[keras.Variable],
        eager: bool,
        xla: bool | str,
        values: Callable[[int], int],
    ) -> None:
        self._results, self._specs, self._guarded = results, specs, guarded
        self._eager, self._xla = eager, xla
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self._policy = XlaPolicy(values, is_asked_for=xla is True)
        self._compiled: Callable[..., Logs] | None = None
        self._step, self._zero_logs = (step, dict) if eager else self._prepared(step)

    def __call__(self, block: Block, first_row: int, plan: Plan) -> dict[str, Any]:
        """The logs, with the losses as means over the block's batches."""
        arrays = [
            tf.constant(array.astype(dtype, copy=False))
            for array, dtype in zip(block.arrays, self._dtypes, strict=True)
        ]
        arguments = (*arrays, tf.constant(np.array([block.batches, first_row % 2**31], np.int32)))
        if self._eager:
            with uninterrupted():  # a graph's call cannot be cut short anyway
                return _as_numbers(self._run(*arguments))
        if self._xla and self._policy.compiles(block, plan, starts_pass=not first_row):
            return _as_numbers(self._run_compiled(*arguments))
        return _as_numbers(self._graph(*arguments))

    def _prepared(self, step: Step) -> tuple[Step, Callable[[], Logs]]:
        """The step as the loop calls it, and what makes zeros in the form of its logs."""
        function = tf.function(step, autograph=False)
        traced = function.get_concrete_function(list(self._specs), tf.TensorSpec((), tf.int32))
        logs = traced.structured_outputs
        return traced, lambda: tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), logs)

    @functools.cached_property
    def _graph(self) -> Callable[..., Logs]:
        return self._trace(xla=False)

    def _run_compiled(self, *arguments: tf.Tensor) -> Logs:
        if self._compiled is not None:
            return private_tfp.call_unchecked(self._compiled, arguments)
        compiled = self._trace(xla=True)
        try:
            logs = compiled(*arguments)
            self._compiled = compiled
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

    def _trace(self, *, xla: bool) -> Callable[..., Logs]:
        blocks = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in self._specs]
        function = tf.function(self._run, autograph=False, jit_compile=xla)
        with uninterrupted():
            return function.get_concrete_function(*blocks, tf.TensorSpec([2], tf.int32))

    def _run(self, *arguments: tf.Tensor) -> Logs:
        *arrays, numbers = arguments
        count, first_row = tf.unstack(numbers)
        before = [tf.identity(variable.value) for variable in self._guarded]
        rows = tf.shape(arrays[0])[1]

        def take_step(index: tf.Tensor, totals: Logs) -> tuple[tf.Tensor, Logs]:
            logs = self._step([array[index] for array in arrays], first_row + index * rows)
            sums = {name: totals.get(name, 0.0) + logs[name] for name in _averaged(logs)}
            return index + 1, {**logs, **sums}

        logs = self._zero_logs()
        if self._eager:  # where the logs' names are not known beforehand
            for index in tf.range(count):
                _, logs = take_step(index, logs)
        else:
            _, logs = tf.while_loop(
                lambda index, _: index < count, take_step, (0, logs), parallel_iterations=1
            )
        logs |= {name: logs[name] / tf.cast(count, tf.float32) for name in _averaged(logs)}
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


def _averaged(names: Iterable[str]) -> list[str]:
    """Those that are means over the steps. Alpha and the metrics keep their last value."""
    return [name for name in names if name in TERMS[:-1] or name.endswith(HEAD_LOSS)]


def _as_numbers(logs: Any) -> Any:
    """Floats and arrays in the place of tensors, with the terms first."""
    if isinstance(logs, dict):
        terms = {name: logs[name] for name in TERMS if name in logs}
        return {name: _as_numbers(value) for name, value in (terms | logs).items()}
    array = logs.numpy() if tf.is_tensor(logs) else np.asarray(logs)
    return array if array.ndim else float(array)


class Averages:
    """Combines the logs of blocks into those of an epoch."""

    def __init__(self) -> None:
        self.rows = self.steps = 0
        self.logs: dict[str, Any] = {}

    def add(self, block: Block, logs: dict[str, Any]) -> None:
        rows = block.batches * block.arrays[0].shape[1]
        self.rows += rows
        self.steps += block.batches
        share, old = rows / self.rows, self.logs
        means = {x: (1 - share) * old.get(x, 0.0) + share * logs[x] for x in _averaged(logs)}
        self.logs = logs | means
