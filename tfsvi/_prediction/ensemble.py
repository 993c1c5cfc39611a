"""The one prediction code, behind `Predictor`, `model.predict`, the estimators and the exports.

`choosing` finds each snapshot's method, and `mixture` runs them all and summarises their draws. An
`Ensemble` holds the options, and keeps the noise and the graphs that follow from them.
"""

import dataclasses
import functools
import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfsvi._data.batch import as_given, in_chunks
from tfsvi._heads import Head
from tfsvi._heads.base import Summary
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._prediction import guard
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.choosing import METHODS, method_for, steady_method
from tfsvi._prediction.costs import Costs
from tfsvi._prediction.functions import MatchedFunctions
from tfsvi._prediction.groups import Groups
from tfsvi._prediction.method import AnyMethod, Sampling
from tfsvi._prediction.mixture import HeadOutputs, Member, Mixture, MixtureDraws, is_pooled
from tfsvi._prediction.moments.method import FIXED_POINTS, Moments
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._refinement.refined import refined_method
from tfsvi._utils import arguments
from tfsvi._utils.numerics import average

_MOST_SAMPLES = 2**20
_EAGER_CALLS = 8  # running this many eagerly is quicker than one trace
_TRACING = threading.RLock()


@dataclasses.dataclass(eq=False)
class Ensemble:
    """The equal mixture of one or more snapshots."""

    snapshots: Sequence[Snapshot]
    samples: int = 64
    seed: int = 0
    method: str = "auto"
    balanced: bool = True  # see `Sampling`
    is_kept: bool = False  # if not, it traces only for a large job
    dtype: tf.DType = tf.float32
    is_precise: bool = False  # whether a refinement runs in float64, whatever the `dtype`
    quantiles: tuple[float, ...] = ()
    calibration: Calibration | None = None
    only: str | None = None  # a head that is to stand alone, without its name
    costs: Mapping[int, Costs] = dataclasses.field(default_factory=dict)  # by the place of a head
    output_draws: bool = False  # then all outputs come from samples that are whole functions

    def __post_init__(self) -> None:
        arguments.choice("method", self.method, METHODS)
        samples = arguments.integer("samples", self.samples, minimum=1, maximum=_MOST_SAMPLES)
        self.samples = math.ceil(samples / len(self.snapshots)) * len(self.snapshots)
        self.seed = arguments.integer("seed", self.seed, minimum=0)
        self._mixtures: dict[tuple[Signature, str], Mixture] = {}
        self._graphs: dict[tuple[Signature, str], Any] = {}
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

    def groups(self, signature: Signature) -> Groups | None:
        """Those that have thresholds of their own."""
        own = self.calibration
        return Groups(signature, own) if own and own.by and own.thresholds else None

    def thresholds(self, signature: Signature, inputs: Sequence[Any]) -> dict[int, Any]:
        """By the place of each calibrated head, what its `conformal` takes for these rows."""
        found = dict((self.calibration and self.calibration.thresholds) or {})
        if groups := self.groups(signature):
            return {index: groups.thresholds(inputs, each) for index, each in found.items()}
        return found

    # Heads

    def heads(self, signature: Signature) -> dict[int, Head]:
        """Those that it answers for, by their places among the network's outputs."""
        heads = dict(enumerate(self.inspector.heads(signature)))
        if self.only is None:
            return heads
        return {i: dataclasses.replace(x, name="") for i, x in heads.items() if x.name == self.only}

    def head(self, signature: Signature) -> Head:
        """The only head, for what cannot look at several."""
        heads = list(self.heads(signature).values())
        if heads[0].name:
            raise ValueError(
                f"This needs one head of the predictor, which has {[x.name for x in heads]}. Pass "
                f"`predictor[{heads[0].name!r}]`, with that head's targets."
            )
        return heads[0]

    def narrowed(self, name: str) -> "Ensemble":
        """The ensemble of one head, which shares this one's noise."""
        if not name:
            return self
        alone = dataclasses.replace(self, only=name)
        alone._mixtures = self._mixtures  # noqa: SLF001 (its own class)
        return alone

    def for_each_head(self, x: Any, function: Callable[["Ensemble", Any], Any]) -> Any:
        """`function` of the ensemble of each head alone, in a dict if the heads have names."""
        heads = list(self.heads(self.inspector.signature_for("x", x)).values())
        return as_given(heads, [function(self.narrowed(head.name), x) for head in heads])

    # The predictor's outputs

    def summarize(self, signature: Signature, *inputs: tf.Tensor) -> Summary:
        """The predictor's outputs, computed or traced in place."""
        draws = self._mixture(signature).draws(*inputs, for_summary=self._is_brief(signature))
        return self._summary(signature, draws, inputs)

    def function(self, signature: Signature) -> Any:
        """`summarize` as a function of the inputs alone, traced if that pays."""
        self._calls += 1
        summarize = functools.partial(self.summarize, signature)
        if self._loops(signature):
            summarize = functools.partial(self._summarize_traced_draws, signature)
        elif not (self.is_kept or self.has_repaid_a_trace):
            return summarize
        return self._traced(summarize, signature, "summary")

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

    def chunk_rows(self, signature: Signature, inputs: Sequence[Any]) -> int:
        """How many rows like these to summarise at once."""
        grid = 0
        for outputs in self._outputs(signature).values():
            are_pooled = all(is_pooled(each, outputs.head) for each in self.snapshots)
            draws = len(self.snapshots) if are_pooled else self.samples
            grid = max(grid, outputs.grid_values(draws))
        is_brief = self._is_brief(signature)
        return self._mixture(signature).chunk_rows(inputs, for_summary=is_brief, at_least=grid)

    def _outputs(self, signature: Signature) -> dict[int, HeadOutputs]:
        return {
            at: HeadOutputs(head, self.quantiles, self.level, self.costs.get(at), self.output_draws)
            for at, head in self.heads(signature).items()
        }

    def _summary(self, signature: Signature, draws: MixtureDraws, inputs: Sequence[Any]) -> Summary:
        summary: Summary = {}
        thresholds = self.thresholds(signature, inputs)
        for index, outputs in self._outputs(signature).items():
            members = self._mixture(signature).members(index, [x[index] for x in draws.outputs])
            own = outputs.summarize(members, draws.alarm, thresholds.get(index))
            summary |= outputs.head.labelled(own)
        if draws.novelties:
            summary["novelty"] = guard.with_alarm(average(draws.novelties), draws.alarm)
        return summary

    def _is_brief(self, signature: Signature) -> bool:
        """Whether the summary's draws need only the right moments.

        A network that loops shares one trace with `members`, and its exports must draw likewise.
        """
        heads = self.heads(signature).values()
        are_pooled = all(is_pooled(each, head) for each in self.snapshots for head in heads)
        needs_shape = self.output_draws or (self.quantiles and not are_pooled)
        return not (needs_shape or self._loops(signature))

    # The draws of a lone head

    def members(self, x: Any, method: str | None = None) -> list[Member]:
        """Each snapshot's draws, by the ensemble's own method or by another."""
        signature = self.inspector.signature_for("x", x)
        (index,) = self.heads(signature)
        mixture, inputs = self._mixture(signature, method), signature.tensors("x", x)
        draw = mixture.draws
        if self.is_kept and self._loops(signature):
            draw = self._traced_draws(signature, method)

        def guarded(chunk: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            outputs, alarm, _ = draw(*chunk)
            return [guard.with_alarm(each[index], alarm, batch_axis=1) for each in outputs]

        if not tf.executing_eagerly():
            return mixture.members(index, guarded(inputs))
        chunks = in_chunks(inputs, mixture.chunk_rows(inputs, for_summary=False))
        draws = [tf.concat(parts, axis=1) for parts in zip(*map(guarded, chunks), strict=True)]
        guard.require_finite([each.numpy() for each in draws], batch_axis=1)
        return mixture.members(index, draws)

    def expectations(self, x: Any) -> tf.Tensor:
        """The mean or the probabilities under each draw of the weights."""
        members = self.members(x, None if self.output_draws else "weights")
        return tf.concat([each.expectations() for each in members], axis=0)

    def distributions(self, x: Any, *, precise: bool = False) -> list[tfd.Distribution]:
        """Each snapshot's likelihood at its draws, of batch shape `[batch, draws, ...]`."""
        return [each.distribution(batch_first=True, precise=precise) for each in self.members(x)]

    def predictive(self, x: Any) -> tfd.Distribution:
        return self.head(self.inspector.signature_for("x", x)).predictive(self.distributions(x))

    # Methods

    def methods(self, signature: Signature, name: str | None = None) -> Sequence[AnyMethod]:
        """One for each snapshot."""
        return self._mixture(signature, name).methods

    def method_name(self, signature: Signature) -> str:
        """The name of what runs, which for `"auto"` is `"moments"` or `"local"`."""
        if self.method != "auto":
            return self.method
        chosen = (method_for("auto", x, signature, self._sampling(0)) for x in self.snapshots)
        return "moments" if any(isinstance(each, Moments) for each in chosen) else "local"

    def _mixture(self, signature: Signature, name: str | None = None) -> Mixture:
        key = signature, name or self.method
        if key not in self._mixtures:
            methods = [self._method(index, *key) for index in range(len(self.snapshots))]
            mixture = Mixture(self.snapshots, methods, signature, self.samples, self.dtype)
            self._mixtures.setdefault(key, mixture)  # unless another thread was quicker
        return self._mixtures[key]

    def _sampling(self, index: int) -> Sampling:
        samples = self.samples // len(self.snapshots)
        return Sampling(samples, [self.seed, index], self.balanced, self.output_draws)

    def _method(self, index: int, signature: Signature, name: str) -> AnyMethod:
        snapshot = self.snapshots[index]
        sampling = FIXED_POINTS if name == "moments" else self._sampling(index)
        method: Any = method_for(name, snapshot, signature, sampling)
        if self.output_draws and name != "weights":
            sampling = self._sampling(index)
            method = MatchedFunctions(method_for("weights", snapshot, signature, sampling), method)
        if snapshot.refinement is None:
            return method
        return refined_method(
            snapshot.refinement,
            MeanPass(snapshot, signature, tf.float64 if self.is_precise else self.dtype),
            method,
            sampling,
            draws_functions=name == "weights" or self.output_draws,
            balanced=None if sampling.balanced else steady_method(snapshot, signature),
        )

    # Graphs

    def _traced(self, function: Callable[..., Any], signature: Signature, name: str) -> Any:
        """Traces the function of a name once, for all batch sizes and however many threads ask."""
        if (key := (signature, name)) not in self._graphs:
            specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs]
            with _TRACING, tf.init_scope():
                if key not in self._graphs:
                    traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
                    self._graphs[key] = traced.get_concrete_function(*specs)
        return self._graphs[key]

    # Run eagerly, a recurrent layer takes longer than a trace, so all uses share one of the draws.

    def _loops(self, signature: Signature) -> bool:
        return self.inspector.structure(signature).loops

    def _traced_draws(self, signature: Signature, name: str | None = None) -> Any:
        return self._traced(self._mixture(signature, name).draws, signature, name or self.method)

    def _summarize_traced_draws(self, signature: Signature, *inputs: tf.Tensor) -> Summary:
        return self._summary(signature, self._traced_draws(signature)(*inputs), inputs)
