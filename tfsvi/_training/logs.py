"""The names in the logs of `fit`, and how the logs of many steps become one."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfsvi._data.blocks import Block

Logs = dict[str, tf.Tensor]

TERMS = "loss", "data_loss", "kl", "alpha"  # of the objective, in the order of a progress bar
HEAD_LOSS = "_data_loss"  # follows a head's name


def averaged(names: Iterable[str]) -> list[str]:
    """Those that are means over the steps. Alpha and the metrics keep their last value."""
    return [name for name in names if name in TERMS[:-1] or name.endswith(HEAD_LOSS)]


def as_numbers(logs: dict[str, Any]) -> dict[str, Any]:
    """Floats and arrays in the place of tensors, with the terms first."""
    terms = {name: logs[name] for name in TERMS if name in logs}
    return {name: _as_number(value) for name, value in (terms | logs).items()}


def _as_number(value: Any) -> Any:
    if isinstance(value, dict):
        return as_numbers(value)
    array = value.numpy() if tf.is_tensor(value) else np.asarray(value)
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
        means = {x: (1 - share) * old.get(x, 0.0) + share * logs[x] for x in averaged(logs)}
        self.logs = logs | means
