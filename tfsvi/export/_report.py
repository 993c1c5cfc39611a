"""What an export wrote, and how closely it follows its predictor."""

import dataclasses
import json
import os
import textwrap
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from _tfsvi_light.description import type_text
from tfsvi._utils.arguments import Shape
from tfsvi.export._comparison import Comparison, monte_carlo_errors

_TIMING_SECONDS = 0.02
_COSTS = {
    "log_likelihood": "{:.3f} nats of log-likelihood lost",
    "coverage": "coverage {:+.1%}",
    "novelty": "novelty off by {:.3f}",
}
_PLACES = {"gpu_delegate": "on the GPU delegate", "tflite_micro": "in TFLite Micro"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What an export wrote and how its check went. Print it, or keep its `to_json()`.

    Attributes:
        path: What was written.
        size: Its size in bytes.
        inputs: The shape and type of each input, by name. `None` is an axis of any length.
        outputs: Likewise for the outputs.
        ops: How often each op occurs. The printed report leaves them out.
        latency: The seconds that one row, or one fixed batch, took at best on this machine.
        real_rows: How many of the user's rows the errors come from. 0 means made-up ones.
        errors: For each output, the largest difference from the predictor on the checked rows:
            in standard deviations for a mean or a bound, relative for a variance, else absolute.
        moment_errors: The 95th percentile of rows, for `mean` in standard deviations, and for
            `stddev` and `epistemic_stddev` relative.
        monte_carlo_errors: The same measures of the predictor's own sampling error.
        method: The predictor's. The approximation of `"moments"` is in none of these errors.
        weights: For a quantised file, how each large constant is stored.
        average_errors: For `"full_int8"` or `max_bytes`, over the rows: the `log_likelihood` that
            the file loses, the relative shift of `epistemic_stddev`, and the error of `novelty`.
            `max_bytes` adds the change in the `coverage` of 90% intervals or sets.
        max_bytes: The budget, if there was one.
        choice: What was written to fit it. The errors are still from the whole predictor.
        description: What the file says about itself: labels, ranges, vocabularies and settings.
        arena_bytes: The memory in which TFLite Micro ran the file. None if it could not, or is not
            installed.
        obstacles: For a TFLite file, why it does not suit `gpu_delegate` and `tflite_micro`. An
            empty list means that none is known.
    """

    path: Path
    size: int
    inputs: dict[str, tuple[Shape, str]]
    outputs: dict[str, tuple[Shape, str]]
    ops: dict[str, int]
    latency: float
    real_rows: int
    errors: dict[str, float]
    moment_errors: dict[str, float]
    monte_carlo_errors: dict[str, float]
    method: str = "local"
    weights: dict[str, str] = dataclasses.field(default_factory=dict)
    average_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    max_bytes: int | None = None
    choice: str | None = None
    description: dict[str, Any] = dataclasses.field(default_factory=dict)
    arena_bytes: int | None = None
    obstacles: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def to_json(self) -> str:
        """An object with the attributes as its keys."""
        return json.dumps(dataclasses.asdict(self), indent=2, default=os.fspath)

    def __str__(self) -> str:
        lines = [str(self.path)]
        for label, text in self._headlines():
            start, indent = f"  {label:<7}", " " * 9
            lines += textwrap.wrap(text, 100, initial_indent=start, subsequent_indent=indent)
        return "\n".join([*lines, "", *self._details()])

    @property
    def _rows(self) -> str:
        return f"{self.real_rows} real rows" if self.real_rows else "made-up rows"

    def _headlines(self) -> Iterator[tuple[str, str]]:
        budget = f", of the {self.max_bytes / 1000:,.1f} kB allowed" if self.max_bytes else ""
        yield "size", f"{self.size / 1000:,.1f} kB{budget}"
        yield "time", f"{self.latency * 1e6:,.1f} us a call"
        if self.choice:
            yield "chose", self.choice
        yield "error", f"{self._error()}, on {self._rows}"
        places = ["in LiteRT"] if self.obstacles else ["in TensorFlow", "in TF Serving"]
        unsuitable = []
        for target, reasons in self.obstacles.items():
            place = _PLACES.get(target, target)
            if binding := [each for each in reasons if "OpenGL" not in each]:
                unsuitable.append(f"{place}, since {'; '.join(binding)}")
            elif reasons:
                places.append(f"{place} (OpenCL and Metal)")
            elif target == "tflite_micro" and self.arena_bytes:
                places.append(f"{place} with an arena of {self.arena_bytes:,} bytes")
            else:
                places.append(place)
        yield "runs", ", ".join(places)
        yield from (("not", each) for each in unsuitable)

    def _error(self) -> str:
        if not self.average_errors:
            worst = max(self.errors, key=self.errors.__getitem__)
            return f"at most {self.errors[worst]:.0e}, in `{worst}`"
        costs = (
            x.format(self.average_errors[k]) for k, x in _COSTS.items() if k in self.average_errors
        )
        return ", ".join(costs)

    def _details(self) -> Iterator[str]:
        width = max(map(len, [*self.inputs, *self.outputs]))
        for name, spec in self.inputs.items():
            yield f"  in  {name:<{width}}  {type_text(*spec)}"
        for name, spec in self.outputs.items():
            error = f"  error {self.errors[name]:.0e}" if name in self.errors else ""
            yield f"  out {name:<{width}}  {type_text(*spec)}{error}"
        yield f"  {'95th percentile of ' + self._rows:<34}{'file':>7}{'sampling':>10}"
        for name, value in self.moment_errors.items():
            yield f"    {name:<32}{value:>7.2%}{self.monte_carlo_errors[name]:>10.2%}"
        if self.method == "moments":
            yield "    neither holds the approximation of moments: compare with many samples"
        if self.average_errors:
            yield "  average of the same rows"
            yield from (f"    {name:<32}{x:>7.4f}" for name, x in self.average_errors.items())
        if self.weights:
            yield "  weights"
            yield from (f"    {storage:<17}{name}" for name, storage in self.weights.items())


def checked_report(comparison: Comparison, call: Callable[[], object], **fields: Any) -> Report:
    """Raises if the file is out of tolerance. `call` runs it once, to be timed."""
    comparison.require_within_tolerance()
    graph = comparison.graph
    return Report(
        inputs=graph.inputs(),
        latency=_best_seconds(call),
        real_rows=graph.real_rows,
        errors=comparison.worst,
        moment_errors=comparison.moments,
        average_errors=comparison.averages,
        monte_carlo_errors=monte_carlo_errors(graph),
        method=graph.ensemble.method_name(graph.signature),
        **fields,
    )


def _best_seconds(call: Callable[[], object]) -> float:
    timer, deadline = timeit.Timer(call), time.perf_counter() + _TIMING_SECONDS
    times = timer.repeat(repeat=3, number=1)
    while time.perf_counter() < deadline:
        times.append(timer.timeit(1))
    return min(times)
