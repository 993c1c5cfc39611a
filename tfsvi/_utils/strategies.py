"""Entering and leaving the scope of a `tf.distribute` strategy."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import tensorflow as tf

Result = TypeVar("Result")


def current_strategy() -> tf.distribute.Strategy | None:
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


def scope_of(strategy: tf.distribute.Strategy | None) -> contextlib.AbstractContextManager[Any]:
    """Enters a strategy again, for variables that are made after the user's `with` block."""
    if strategy is None or tf.distribute.has_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def outside_scope(function: Callable[[], Result]) -> Result:
    """Calls a function outside any strategy: in another thread, since a scope belongs to one."""
    if not tf.distribute.has_strategy():
        return function()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
