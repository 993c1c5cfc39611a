"""Means and variances from a model's posterior."""

import copy
import functools
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi import _arguments, _private_tfp
from tfsvi._arguments import Array, Shape
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature, require_same_length
from tfsvi._prediction import conformal, guard
from tfsvi._prediction.chunks import in_chunks, predict_in_chunks
from tfsvi._prediction.mixture import inspect_members, require_alike
from tfsvi._prediction.snapshot import Snapshot
from tfsvi.likelihoods._base import Draws

_VALUES_PER_CHUNK = 2**21  # in the widest tensor: 8 MB, whatever the rows and the samples
_EAGER_CHUNKS = 8  # running this many eagerly is quicker than one trace
_MOST_SAMPLES = 2**20
_TRACING = threading.RLock()


class Predictor:
    """A snapshot of a model's posterior, with its noise drawn once.

    Further training does not change it. A row's answer repeats, and does not depend on the other
    rows of its batch. Dropout is off and BatchNormalization uses its moving statistics.

    Args:
        model: A `BayesianModel`, or anything else with a `network` and a `likelihood`. A list of
            them gives the equal mixture of their posteriors.
        samples: The number of posterior samples. A mixture rounds it up to share them equally.
        seed: Fixes the noise.
        method: `"weights"` draws whole kernels. `"local"` draws a layer's outputs where that has
            the same distribution, and so needs no copy of the kernel for each sample. For a
            regression on a stack of dense layers, it integrates much of the noise instead.
            `"moments"` passes means and variances through a dense network instead, which is quicker
            and approximate; `samples` and `seed` then affect only `draws`.
    """

    def __init__(
        self, model: Any, *, samples: int = 64, seed: int = 0, method: str = "local"
    ) -> None:
        members = inspect_members(model)
        for member in members:
            member.likelihood._measure_noise()
        self._take(members, samples, seed, method)
        require_alike(members)
        if method == "moments" and (signature := self._inspector.signature):
            self._function(signature)  # refuses now what it cannot handle
        for member in members:
            member.likelihood._warn_if_untrained()
        if self.samples == 1 and method != "moments":
            warnings.warn(
                "`samples=1` has no spread, so the epistemic uncertainty will be 0. Take more "
                'samples, or use `method="moments"`.',
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_functions": {}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Predictor":
        return copy.copy(self)  # nothing in it ever changes

    @property
    def _inspector(self) -> Inspector:
        return self._snapshots[0].inspector  # which speaks for all, since they are alike

    @property
    def _likelihood(self) -> Any:
        return self._snapshots[0].likelihood

    def _take(
        self, members: list[Inspector], samples: int, seed: int, method: str, balanced: bool = True
    ) -> None:
        _arguments.choice("method", method, ("local", "weights", "moments"))
        share = math.ceil(
            _arguments.integer("samples", samples, minimum=1, maximum=_MOST_SAMPLES) / len(members)
        )
        self._seed = _arguments.integer("seed", seed, minimum=0)
        self._method = method
        self._snapshots = [
            Snapshot(member, samples=share, seed=[seed, index], balanced=balanced)
            for index, member in enumerate(members)
        ]
        self._level: float | None = None
        self._threshold: Array | None = None
        self._functions: dict[Any, Any] = {}

    @property
    def samples(self) -> int:
        return sum(snapshot.samples for snapshot in self._snapshots)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def method(self) -> str:
        return self._method

    @property
    def level(self) -> float | None:
        """The coverage that `calibrate` was asked for, if this predictor came from it."""
        return self._level

    @tf.autograph.experimental.do_not_convert
    def __call__(self, x: Any) -> dict[str, tf.Tensor]:
        """Runs the predictor's `tf.function`, which is traced once for all batch sizes.

        Returns:
            For regression `mean`, `variance`, `epistemic_variance` and `aleatoric_variance`, each
            `[batch, outputs]`. For classification `probabilities`, `[batch, classes]`, and
            `entropy` and `mutual_information`, `[batch]`. `calibrate` adds to them.
        """
        signature = self._inspector.signature_for("x", x)
        inputs = signature.tensors("x", x)
        outputs = _private_tfp.call_unchecked(self._function(signature), inputs)
        if tf.executing_eagerly():
            self._check({name: each.numpy() for name, each in outputs.items()}, inputs)
        return outputs

    def predict(self, x: Any, batch_size: int | None = None, verbose: int = 0) -> dict[str, Array]:
        """The same outputs as NumPy arrays, for any number of rows in bounded memory.

        `x` may also be a `tf.data.Dataset`, a `PyDataset` or a generator of batches.
        """
        return predict_in_chunks(self, x, batch_size=batch_size, verbose=verbose)

    @tf.autograph.experimental.do_not_convert
    def draws(self, x: Any) -> tf.Tensor:
        """Means or probabilities, `[samples, batch, outputs]`: one set of weights for all rows."""
        expectations = []
        for snapshot, outputs in zip(self._snapshots, self._outputs(x, "weights"), strict=True):
            with snapshot.frozen():
                expectations.append(snapshot.likelihood._expectation(outputs))
        return tf.concat(expectations, axis=0)

    @tf.autograph.experimental.do_not_convert
    def distribution(self, x: Any) -> tfp.distributions.Distribution:
        """The predictive distribution, from the same noise as the outputs.

        Its `log_prob(y)` has one value for each row.
        """
        return self._likelihood._distribution(self._pooled(self._outputs(x, self.method)))

    def calibrate(self, x: Any, y: Any, level: float = 0.9) -> "Predictor":
        """A copy that also outputs `lower` and `upper`, or a boolean `prediction_set`.

        By split conformal prediction, they hold a new target with probability at least `level`.
        That is an average over rows like these, for each output on its own.

        Args:
            x: Rows that training has not seen, not even for early stopping.
            y: Their targets.
            level: Needs at least `level / (1 - level)` rows, and is steady with ten times that.
        """
        return self._calibrated(x, y, _arguments.fraction("level", level), self.predict)

    def _calibrated(self, x: Any, y: Any, level: float, predict: Any) -> "Predictor":
        inputs, targets = self._labelled_rows(x, y)
        conformal.require_calibratable(self._output_shape(x), len(targets), level)
        scores = self._likelihood._nonconformity(targets, predict(inputs))
        calibrated = copy.copy(self)
        calibrated._level, calibrated._threshold = level, conformal.threshold(scores, level)
        calibrated._functions = {}
        return calibrated

    def _reseeded(self, seed: int) -> "Predictor":
        """The same posterior with other noise."""
        other = copy.copy(self)
        other._seed, other._functions = seed, {}
        other._snapshots = [each.reseeded([seed, i]) for i, each in enumerate(self._snapshots)]
        return other

    def _output_shape(self, x: Any) -> Shape:
        return self._inspector.survey(self._inspector.signature_for("x", x)).output_shape

    def _labelled_rows(self, x: Any, y: Any) -> tuple[Any, Array]:
        """`x` and `y` as checked arrays."""
        signature = self._inspector.signature_for("x", x)
        inputs = signature.arrays("x", x)
        y = signature.targets_in_order("y", y)
        targets = self._likelihood._clean_targets("y", y, self._output_shape(x))
        require_same_length("y", targets, "x", inputs[0])
        return signature.pack(inputs), targets

    def _summarize(self, signature: Signature, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        return self._summary_of(*self._raw(signature, self.method, True, *inputs))

    def _raw(
        self, signature: Signature, method: str, for_summary: bool, *inputs: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """Each member's raw outputs, and the guard's alarm."""
        results = [each.outputs(signature, inputs, method, for_summary) for each in self._snapshots]
        alarm = guard.alarm(inputs, [each for _, features in results for each in features])
        return [tf.cast(outputs, tf.float32) for outputs, _ in results], alarm

    def _summary_of(
        self, outputs: list[tf.Tensor], alarm: tf.Tensor | None
    ) -> dict[str, tf.Tensor]:
        summary = self._likelihood._summarize(self._pooled(outputs))
        summary = {name: guard.with_alarm(value, alarm) for name, value in summary.items()}
        if self._threshold is not None:
            summary |= self._likelihood._conformal(summary, self._threshold)
        return summary

    def _check(self, summary: dict[str, Array], inputs: Sequence[Any]) -> None:
        """Refuses rows without a finite answer, and warns if the draws never differ."""
        guard.require_finite(list(summary.values()))
        # Rows of zeros meet no kernel, so they say nothing about the model.
        if (
            self.samples > 1
            and self._likelihood._has_no_spread(summary)
            and any(map(np.any, inputs))
        ):
            warnings.warn(
                "All of the predictor's draws are the same on these rows, so it reports no "
                "epistemic uncertainty. Look for dead units, a tiny `init_stddev`, or `alpha=0`.",
                stacklevel=3,
            )

    def _pooled(self, outputs: list[tf.Tensor]) -> Draws:
        members = []
        for snapshot, each in zip(self._snapshots, outputs, strict=True):
            with snapshot.frozen():
                members.append(snapshot.likelihood._draws(each))
        return self._likelihood._pool(members) if len(members) > 1 else members[0]

    def _function(self, signature: Signature) -> Any:
        def predict(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._summary_of(*self._raw_function(signature, self.method, True)(*inputs))

        return self._traced(signature, predict)

    def _raw_function(self, signature: Signature, method: str, for_summary: bool) -> Any:
        for_summary = for_summary and any(s._is_guided(signature, method) for s in self._snapshots)
        raw = functools.partial(self._raw, signature, method, for_summary)
        return self._traced(signature, lambda *inputs: raw(*inputs), method, for_summary)

    def _traced(self, signature: Signature, function: Any, *variant: Any) -> Any:
        if (key := (signature, *variant)) not in self._functions:
            specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs]
            with _TRACING, tf.init_scope():
                if key not in self._functions:
                    traced = tf.function(function, autograph=False)
                    self._functions[key] = traced.get_concrete_function(*specs)
        return self._functions[key]

    def _chunk_rows(
        self, signature: Signature, inputs: Sequence[Any], for_summary: bool = True
    ) -> int:
        surveys = [each.inspector.survey(signature) for each in self._snapshots]
        copies = sum(each.copies(signature, self.method, for_summary) for each in self._snapshots)
        values = _VALUES_PER_CHUNK // copies
        return min(survey.rows_within(values, inputs, signature) for survey in surveys)

    def _outputs(self, x: Any, method: str) -> list[tf.Tensor]:
        """Each member's raw outputs."""
        signature = self._inspector.signature_for("x", x)
        inputs = signature.tensors("x", x)
        raw = self._raw_function(signature, method, False)

        def outputs_of(chunk: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            members, alarm = raw(*chunk)
            return [guard.with_alarm(each, alarm, batch_axis=1) for each in members]

        if not tf.executing_eagerly():
            return outputs_of(inputs)
        chunks = in_chunks(inputs, self._chunk_rows(signature, inputs, for_summary=False))
        outputs = [tf.concat(parts, axis=1) for parts in zip(*map(outputs_of, chunks), strict=True)]
        guard.require_finite([each.numpy() for each in outputs], batch_axis=1)
        return outputs

    def _run(self, signature: Signature, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        return self._function(signature)(*inputs)


class PassingPredictor(Predictor):
    """For one use, by a model whose weights go on changing. It traces only for a large job."""

    def __init__(
        self, inspector: Inspector, *, samples: int = 64, seed: int = 0, balanced: bool = True
    ) -> None:
        self._take([inspector], samples, seed, "local", balanced)
        self._chunks_run = 0

    def _traced(self, signature: Signature, function: Any, *variant: Any) -> Any:
        self._chunks_run += not variant
        # Run eagerly, a recurrent layer takes about as long as a trace.
        if self._chunks_run <= (1 if self._inspector.survey(signature).loops else _EAGER_CHUNKS):
            return function
        return super()._traced(signature, function, *variant)
