"""Entering and leaving the scope of a `tf.distribute` strategy."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import tensorflow as tf

Result = TypeVar("Result")


def current_strategy() -> tf.distribute.Strategy | None:
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def scope_of(strategy: tf.distribute.Strategy | None) -> Any:
    """For variables that are made late, when the user's `with` block has ended."""
    if strategy is None or tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def outside_scope(function: Callable[[], Result]) -> Result:
    """A scope belongs to its thread, so another thread is the way out of it."""
    if not tf.distribute.has_strategy():
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
