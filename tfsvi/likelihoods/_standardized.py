"""Likelihoods under which the network works on standardised targets."""

import contextlib
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfsvi._saving import migrations
from tfsvi._utils.arguments import Array, Shape
from tfsvi._utils.named_weights import entries_of
from tfsvi.likelihoods._base import BuiltIn, TrainingTargets
from tfsvi.likelihoods._standardization import FEWEST_ROWS, Tally, require_float32, units_within

_FAR = 10  # spreads

Floor = float | Sequence[float] | None


def floor_under(y: Array, floor: Floor = 0.0) -> Floor:
    """What is left of `floor` beside these targets, `[rows, k]`."""
    if floor is None or not (holds := (y >= floor).all(axis=0) & np.isfinite(floor)).any():
        return None
    return floor if holds.all() else tuple(np.where(holds, floor, -np.inf).tolist())


class Standardized(BuiltIn):
    """Keeps each target's mean and scale, which the first `fit` measures.

    An estimator sets `floor`, at which quantiles and intervals are cut off: one for all targets, or
    one for each. For fractions it sets a `ceiling` too, which is one for all.
    """

    def __init__(
        self, *, standardize: bool, floor: Floor = None, ceiling: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.floor, self.ceiling = floor, ceiling
        self.standardize = bool(standardize)
        self._measured_rows: float = math.inf  # unless `fit` found the units, they are final
        self._single_batches = Tally()

    def get_config(self) -> dict[str, Any]:
        limits = {"floor": self.floor, "ceiling": self.ceiling}
        limits = {name: value for name, value in limits.items() if value is not None}
        return {**super().get_config(), **limits, "standardize": self.standardize}

    def build(self, input_shape: Shape) -> None:
        self._targets = (input_shape[-1] or 0) // self.outputs_per_target
        self._target_mean = self._add_state("target_mean", 0.0)
        self._target_scale = self._add_state("target_scale", 1.0)
        self._adapted = self.add_weight((), "zeros", name="adapted", trainable=False)

    def fitting(self, targets: TrainingTargets) -> contextlib.AbstractContextManager[None]:
        if self.standardize:
            self._measure_units(targets)
        if self.floor is not None:
            self.lift_floor(y for y, _ in targets.read())
        return super().fitting(targets)

    def is_fitted(self) -> bool:
        return not self.standardize or bool(self._adapted.numpy())

    def lift_floor(self, targets: Iterable[Array]) -> None:
        """Takes it away for any target that lies below it, and the ceiling for any outside both."""
        for y in targets if self.floor is not None else ():
            if self.ceiling is not None and ((y > self.ceiling) | (y < self.floor)).any():
                self.ceiling = None
            self.floor = floor_under(y, self.floor)

    def set_units(self, mean: Array, spread: Array) -> None:
        """Standardises each target by this mean and spread."""
        self._target_mean.assign(mean)
        self._target_scale.assign(np.where(spread > 0, spread, 1.0))
        self._adapted.assign(1.0)

    def keep_units(self) -> None:
        """No later `fit` measures them again."""
        self._measured_rows = math.inf

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["measured_rows"] = np.array(self._measured_rows)
        store["format_version"] = np.array(migrations.FORMAT_VERSION)

    def load_own_variables(self, store: Any) -> None:
        values = migrations.upgraded("likelihood", entries_of(store))
        self._measured_rows = float(values.pop("measured_rows"))
        super().load_own_variables(values)

    def _add_state(self, name: str, value: float, *, trainable: bool = False) -> keras.Variable:
        initializer = keras.initializers.Constant(float(value))
        return self.add_weight([self._targets], initializer, name=name, trainable=trainable)

    def _measure_units(self, targets: TrainingTargets) -> None:
        """Measures the targets' units, and again once there are twice the rows to go by."""
        is_first = not self._adapted.numpy()
        enough = 0 if is_first else 2 * self._measured_rows
        tally = self._single_batches if targets.is_one_batch else Tally()
        if targets.rows < enough or tally.add(targets.read()).rows < enough:
            return self._warn_if_far(*targets.first())
        mean, spread = units_within(*tally.mean_and_spread(), targets)
        scale = np.where(spread > 0, spread, 1.0)
        shift = (self._target_mean.numpy() - mean) / scale
        ratio = self._target_scale.numpy() / scale
        if is_first or (np.abs(shift) > 0.5).any() or (np.abs(np.log2(ratio)) > 1).any():
            require_float32("y", mean, spread)
            self.set_units(mean, spread)
        self._measured_rows = tally.rows

    def _warn_if_far(self, y: Array, weights: Array) -> None:
        mean, scale = self._target_mean.numpy(), self._target_scale.numpy()
        is_far = (np.abs(y - mean) > _FAR * scale) & (weights > 0)
        far, known = (each.reshape(-1, len(mean)).sum(axis=0) for each in (is_far, weights > 0))
        if ((known >= FEWEST_ROWS) & (2 * far > known)).any():
            warnings.warn(
                f"Most of `y` is over {_FAR} spreads from the targets that this model was first "
                f"fitted on (mean {mean}, spread {scale}), so it will fit badly. Use the same "
                "units, or make a new model with a new likelihood.",
                stacklevel=6,
            )
