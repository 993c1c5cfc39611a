"""Runs a block of batches in one call. For a small network, calls cost more than arithmetic."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._compat import private_tfp
from tfsvi._data.blocks import Block
from tfsvi._training.logs import Logs, as_numbers, averaged
from tfsvi._training.xla_policy import Plan, XlaPolicy
from tfsvi._utils.interrupts import uninterrupted

# (one batch of each array, the number of its first row) -> logs
Step = Callable[[list[tf.Tensor], tf.Tensor], Logs]

_ONCE = Plan()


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
        values: Callable[[int], int] = lambda rows: 0,
    ) -> None:
        self._results, self._specs, self._guarded = results, specs, guarded
        self._eager, self._xla = eager, xla
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self._policy = XlaPolicy(values, is_asked_for=xla is True)
        self._compiled: Callable[..., Logs] | None = None
        self._step, self._zero_logs = (step, dict) if eager else self._prepared(step)

    def __call__(self, block: Block, first_row: int, plan: Plan = _ONCE) -> dict[str, Any]:
        """The logs, with the losses as means over the block's batches."""
        arrays = [
            tf.constant(array.astype(dtype, copy=False))
            for array, dtype in zip(block.arrays, self._dtypes, strict=True)
        ]
        arguments = (*arrays, tf.constant(np.array([block.batches, first_row % 2**31], np.int32)))
        if self._eager:
            with uninterrupted():  # a graph's call cannot be cut short anyway
                return as_numbers(self._run(*arguments))
        if self._xla and self._policy.compiles(block, plan, starts_pass=not first_row):
            return as_numbers(self._run_compiled(*arguments))
        return as_numbers(self._graph(*arguments))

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
            sums = {name: totals.get(name, 0.0) + logs[name] for name in averaged(logs)}
            return index + 1, {**logs, **sums}

        logs = self._zero_logs()
        if self._eager:  # where the logs' names are not known beforehand
            for index in tf.range(count):
                _, logs = take_step(index, logs)
        else:
            _, logs = tf.while_loop(
                lambda index, _: index < count, take_step, (0, logs), parallel_iterations=1
            )
        logs |= {name: logs[name] / tf.cast(count, tf.float32) for name in averaged(logs)}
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
