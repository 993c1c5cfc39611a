"""The one prediction code, behind `Predictor`, `model.predict`, the estimators and the exports."""

import dataclasses
import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._data.batch import as_given
from tfsvi._data.streams import in_chunks
from tfsvi._heads import Head
from tfsvi._heads.base import Summary
from tfsvi._heads.quantiles import GRID_POINTS, LEAST_LEVEL, quantiles_on_line
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._prediction import guard
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.guided.method import GuidedSamples
from tfsvi._prediction.local import LocalNoise
from tfsvi._prediction.method import Method, Sampling
from tfsvi._prediction.moments.method import Moments
from tfsvi._prediction.redrawn import RedrawnLogits
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._prediction.weights import SeparatePasses, WeightDraws
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._refinement.refined import Refined, refined_method
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import average

# Under each name, the first that suits a network runs it.
METHODS: dict[str, list[type[Method]]] = {
    "local": [GuidedSamples, RedrawnLogits, LocalNoise, SeparatePasses],
    "weights": [WeightDraws, SeparatePasses],
    "moments": [Moments],
}
_MOST_SAMPLES, _MOST_BYTES = 2**20, 2**32
_VALUES_PER_CHUNK = 2**21  # in the widest tensor: 8 MB, whatever the rows and the samples
_EAGER_CALLS = 8  # running this many eagerly is quicker than one trace
_MOMENT_POINTS = 64
_TRACING = threading.RLock()
STEADY = Sampling(32, [0], balanced=True, redraws=False)  # with which refining reads a network

AnyMethod: TypeAlias = Method | Refined


def method_for(name: str, snapshot: Snapshot, signature: Signature, sampling: Sampling) -> Method:
    options = (each(snapshot, signature, sampling) for each in METHODS[name])
    return next(each for each in options if each.suits())


@dataclasses.dataclass(eq=False)
class Ensemble:
    """The equal mixture of one or more snapshots, with the noise and the graphs that run them."""

    snapshots: Sequence[Snapshot]
    samples: int = 64
    seed: int = 0
    method: str = "local"
    balanced: bool = True
    is_kept: bool = False  # if not, it traces only for a large job
    dtype: tf.DType = tf.float32
    is_precise: bool = False  # whether a refinement runs in float64, whatever the `dtype`
    quantiles: tuple[float, ...] = ()
    calibration: Calibration | None = None
    only: str | None = None  # a head that is to stand alone, without its name
    redraws: bool = True

    def __post_init__(self) -> None:
        arguments.choice("method", self.method, METHODS)
        samples = arguments.integer("samples", self.samples, minimum=1, maximum=_MOST_SAMPLES)
        self.samples = math.ceil(samples / len(self.snapshots)) * len(self.snapshots)
        self.seed = arguments.integer("seed", self.seed, minimum=0)
        self._methods: dict[Any, list[AnyMethod]] = {}
        self._functions: dict[Any, Any] = {}
        self._calls = 0

    @property
    def is_refined(self) -> bool:
        """Whether any snapshot is, and so it outputs `novelty`."""
        return any(each.refinement for each in self.snapshots)

    @property
    def has_repaid_a_trace(self) -> bool:
        return self._calls > _EAGER_CALLS

    @property
    def inspector(self) -> Inspector:
        return self.snapshots[0].inspector  # which speaks for all, since they are alike

    @property
    def level(self) -> float | None:
        return self.calibration.level if self.calibration else None

    def heads(self, signature: Signature) -> dict[int, Head]:
        """Those that it answers for, by their places among the network's outputs."""
        heads = dict(enumerate(self.inspector.heads(signature)))
        if self.only is None:
            return heads
        return {i: dataclasses.replace(x, name="") for i, x in heads.items() if x.name == self.only}

    def head(self, signature: Signature) -> Head:
        """For what looks at one head."""
        first, *_ = heads = list(self.heads(signature).values())
        if first.name:
            raise ValueError(
                f"This needs one head of the predictor, which has {[x.name for x in heads]}. Pass "
                f"`predictor[{first.name!r}]`, with that head's targets."
            )
        return first

    def threshold(self, index: int) -> Array | None:
        thresholds = self.calibration and self.calibration.thresholds
        return thresholds[index] if thresholds else None

    def for_each_head(self, x: Any, function: Callable[["Ensemble", Any], Any]) -> Any:
        """`function` of the ensemble of each head alone, in a dict if the heads have names."""
        heads = list(self.heads(self.inspector.signature_for("x", x)).values())
        return as_given(heads, [function(self.narrowed(head.name), x) for head in heads])

    def narrowed(self, name: str) -> "Ensemble":
        if not name:
            return self
        alone = dataclasses.replace(self, only=name)
        vars(alone)["_methods"] = self._methods  # with their noise
        return alone

    def methods(self, signature: Signature, name: str | None = None) -> list[AnyMethod]:
        """One for each snapshot."""
        if (key := (signature, name or self.method)) not in self._methods:
            chosen = [self._method(index, *key) for index in range(len(self.snapshots))]
            self._methods.setdefault(key, chosen)
        return self._methods[key]

    def summarize(self, signature: Signature, *inputs: tf.Tensor) -> Summary:
        """The predictor's outputs, computed or traced in place."""
        draws = self._draws(self.methods(signature), *inputs, for_summary=self._is_brief(signature))
        return self._summary(signature, *draws)

    def function(self, signature: Signature) -> Any:
        """`summarize` as a function of the inputs alone, traced if that pays."""
        self._calls += 1
        # Run eagerly, a recurrent layer takes longer than a trace, so `draws` shares that.
        loops = self.inspector.structure(signature).loops
        if not (self.is_kept or loops or self.has_repaid_a_trace):
            return functools.partial(self.summarize, signature)

        def summarize(*inputs: tf.Tensor) -> Summary:
            if not loops:
                return self.summarize(signature, *inputs)
            return self._summary(signature, *self._traced_draws(signature, self.method)(*inputs))

        return self._traced(signature, summarize, "summary")

    def draws(self, x: Any, method: str | None = None) -> list[tf.Tensor]:
        """Each snapshot's draws of a lone head's output, `[draws, batch, ..., width]`."""
        signature = self.inspector.signature_for("x", x)
        (index,) = self.heads(signature)
        inputs = signature.tensors("x", x)
        function = functools.partial(self._draws, self.methods(signature, method))
        if self.is_kept and self.inspector.structure(signature).loops:
            function = self._traced_draws(signature, method or self.method)

        def guarded(chunk: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            members, alarm, _ = function(*chunk)
            return [guard.with_alarm(each[index], alarm, batch_axis=1) for each in members]

        if not tf.executing_eagerly():
            return guarded(inputs)
        chunks = in_chunks(inputs, self.chunk_rows(signature, inputs, method, for_summary=False))
        members = [tf.concat(parts, axis=1) for parts in zip(*map(guarded, chunks), strict=True)]
        guard.require_finite([each.numpy() for each in members], batch_axis=1)
        return members

    def by_member(
        self,
        x: Any,
        function: Callable[[Snapshot, Head, tf.Tensor], Any],
        method: str | None = None,
    ) -> list[Any]:
        """`function` of each snapshot, its head and its draws, with its copied weights."""
        signature = self.inspector.signature_for("x", x)
        (index,) = self.heads(signature)
        return self._on_members(signature, index, self.draws(x, method), function)

    def expectations(self, x: Any) -> tf.Tensor:
        """The mean or the probabilities under each draw of the weights."""
        members = self.by_member(x, lambda _, head, draws: head.expectation(draws), "weights")
        return tf.concat(members, axis=0)

    def distributions(self, x: Any, *, precise: bool = False) -> list[tfd.Distribution]:
        """Each snapshot's likelihood at its draws, of batch shape `[batch, draws, ...]`."""

        def distribution(snapshot: Snapshot, head: Head, draws: tf.Tensor) -> Any:
            is_wide = precise and head.likelihood.accepts_float64
            outputs = tf.cast(draws, tf.float64) if is_wide else draws
            return _distribution(snapshot, head, tf.experimental.numpy.swapaxes(outputs, 0, 1), 1)

        return self.by_member(x, distribution)

    def predictive(self, x: Any) -> tfd.Distribution:
        return self.head(self.inspector.signature_for("x", x)).predictive(self.distributions(x))

    def chunk_rows(
        self,
        signature: Signature,
        inputs: Sequence[Any],
        method: str | None = None,
        *,
        for_summary: bool = True,
    ) -> int:
        methods = self.methods(signature, method)
        is_brief = for_summary and self._is_brief(signature)
        copies = sum(each.copies(for_summary=is_brief) for each in methods)
        if for_summary:
            grid = self._grid_values(signature) // methods[0].structure.values_per_row
            copies = max(copies, grid)
        values = _VALUES_PER_CHUNK // copies
        return min(each.structure.rows_within(values, inputs, signature) for each in methods)

    def check(self, signature: Signature, summary: Summary, inputs: Sequence[Any]) -> None:
        """Refuses rows without a finite answer, and warns if the draws never differ."""
        guard.require_finite(list(summary.values()))
        heads = self.heads(signature).values()
        is_flat = self.samples > 1 and any(x.has_no_spread(x.summary_in(summary)) for x in heads)
        if is_flat and any(map(np.any, inputs)):  # rows of zeros meet no kernel
            warnings.warn(
                "All of the predictor's draws are the same on these rows, so it reports no "
                "epistemic uncertainty. Look for dead units, a tiny `init_stddev`, or `alpha=0`.",
                stacklevel=4,
            )

    def _grid_values(self, signature: Signature) -> int:
        """The most that the search for quantiles holds at once for a row."""
        sizes = [0]
        for head in self.heads(signature).values():
            levels = len(self.quantiles) + (2 if self.level and head.is_skewed else 0)
            pooled = [_is_pooled(each, head) for each in self.snapshots]
            draws = len(pooled) if all(pooled) else self.samples
            outputs = math.prod(n or 1 for n in head.output_shape[1:])
            sizes.append(0 if head.classifies else GRID_POINTS * levels * draws * outputs)
        return max(sizes)

    def _is_brief(self, signature: Signature) -> bool:
        """Whether the summary's draws need only the right moments.

        A network that loops shares one trace with `draws`, and its exports must draw as that does.
        """
        heads = self.heads(signature).values()
        is_pooled = all(_is_pooled(each, head) for each in self.snapshots for head in heads)
        return (is_pooled or not self.quantiles) and not self.inspector.structure(signature).loops

    def _method(self, index: int, signature: Signature, name: str) -> AnyMethod:
        snapshot = self.snapshots[index]
        share = self.samples // len(self.snapshots)
        sampling = Sampling(share, [self.seed, index], self.balanced, self.redraws)
        method = method_for(name, snapshot, signature, sampling)
        if (refinement := snapshot.refinement) is None:
            return method
        parts = snapshot, signature, tf.float64 if self.is_precise else self.dtype
        if name == "moments":  # which takes no notice of the samples and the seed
            sampling = Sampling(_MOMENT_POINTS, [0], balanced=True)
        balanced = None if sampling.balanced else method_for("local", snapshot, signature, STEADY)
        return refined_method(
            refinement,
            MeanPass(*parts),
            method,
            sampling,
            draws_functions=name == "weights",
            balanced=balanced,
        )

    def _draws(self, methods: list[Any], *inputs: tf.Tensor, for_summary: bool = False) -> Any:
        """For each snapshot a list of each output's draws, the guard's alarm, and any novelties."""
        size = sum(x.row_bytes(for_summary=for_summary) + x.constant_bytes() for x in methods)
        if size > _MOST_BYTES:
            raise ValueError(
                f"`samples` must keep the noise and a row's values in {_MOST_BYTES >> 30} GB. "
                f"Received: {self.samples}, which needs {size / 2**30:,.1f} GB for this network. "
                "Take fewer samples."
            )
        results = [each.draws(inputs, for_summary=for_summary) for each in methods]
        members, features, novelties = zip(*results, strict=True)
        # A table's columns may have holes, so only their features are guarded.
        has_holes = self.inspector.signature and self.inspector.signature.table
        alarm = guard.alarm(() if has_holes else inputs, tf.nest.flatten(features))
        draws = [[tf.cast(each, self.dtype) for each in outputs] for outputs in members]
        return draws, alarm, [tf.cast(each, self.dtype) for each in novelties if each is not None]

    def _summary(
        self, signature: Signature, members: list[Any], alarm: Any, novelties: list[tf.Tensor]
    ) -> Summary:
        outputs: Summary = {}
        for index, head in self.heads(signature).items():
            own = self._head_summary(signature, index, [each[index] for each in members], alarm)
            outputs |= head.labelled(own)
        if novelties:
            outputs["novelty"] = guard.with_alarm(average(novelties), alarm)
        return outputs

    def _head_summary(
        self, signature: Signature, index: int, members: list[tf.Tensor], alarm: Any
    ) -> Summary:
        head: Any = self.inspector.heads(signature)[index]
        by_member = functools.partial(self._on_members, signature, index, members)
        summary = head.summarize(by_member(lambda _, own, draws: own.statistics(draws)))
        tails = []
        if self.level and head.is_skewed:
            tails = [
                max((1 - self.level) / 2, LEAST_LEVEL),
                min((1 + self.level) / 2, 1 - LEAST_LEVEL),
            ]
        if not head.classifies and (levels := [*self.quantiles, *tails]):
            marginals = by_member(lambda *parts: head.marginals(_distribution(*parts)))
            moments = summary["mean"], summary["variance"]
            places = quantiles_on_line(marginals, levels, *moments, head.support)
            if self.quantiles:
                asked = head.value_at(places[: len(self.quantiles)])
                summary["quantiles"] = tf.transpose(asked, [*range(1, asked.shape.rank), 0])
            if tails:
                summary["lower"], summary["upper"] = places[-2], places[-1]
        threshold = self.threshold(index)
        if threshold is not None and head.is_skewed:  # whose floors and bounds could hide an alarm
            summary |= head.conformal(summary, threshold)
        summary = {name: guard.with_alarm(value, alarm) for name, value in summary.items()}
        if threshold is not None and not head.is_skewed:
            summary |= head.conformal(summary, threshold)
        return summary

    def _on_members(
        self,
        signature: Signature,
        index: int,
        members: list[tf.Tensor],
        function: Callable[[Snapshot, Head, tf.Tensor], Any],
    ) -> list[Any]:
        results = []
        for snapshot, draws in zip(self.snapshots, members, strict=True):
            with snapshot.frozen():
                head = snapshot.inspector.heads(signature)[index]
                results.append(function(snapshot, head, draws))
        return results

    def _traced_draws(self, signature: Signature, name: str) -> Any:
        methods = self.methods(signature, name)
        return self._traced(signature, lambda *inputs: self._draws(methods, *inputs), name)

    def _traced(self, signature: Signature, function: Any, name: str) -> Any:
        if (key := (signature, name)) not in self._functions:
            specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs]
            with _TRACING, tf.init_scope():
                if key not in self._functions:
                    traced = tf.function(function, autograph=False)
                    self._functions[key] = traced.get_concrete_function(*specs)
        return self._functions[key]


def _distribution(
    snapshot: Snapshot, head: Head, draws: tf.Tensor, axis: int = 0
) -> tfd.Distribution:
    """The likelihood at the draws, which lie along `axis`."""
    likelihood: Any = head.likelihood
    if _is_pooled(snapshot, head):
        return likelihood.pooled(draws, axis)
    return likelihood.distribution(draws)


def _is_pooled(snapshot: Snapshot, head: Head) -> bool:
    return bool(snapshot.refinement and head.likelihood.has_location_and_scale)
