"""Makes the candidates for a budget, from the whole predictor down to a student, and picks one."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfsvi._prediction.ensemble import Ensemble
from tfsvi.export import _litert
from tfsvi.export._budget.judge import Judge
from tfsvi.export._budget.made_up import RowMaker, taken
from tfsvi.export._budget.squeezing import squeezed
from tfsvi.export._budget.student import Distilled, Student
from tfsvi.export._budget.teaching import Teacher
from tfsvi.export._comparison import EXACT, Comparison
from tfsvi.export._converter import convert
from tfsvi.export._draft import Draft, Request
from tfsvi.export._graph import TFLiteGraph
from tfsvi.export._quantizers import QUANTIZERS, FullInt8, NoTrunkError, Quantizer

_FEWEST_ROWS = 32
_JUDGED_SHARE, _FEWEST_JUDGED, _MOST_JUDGED = 8, 8, 256  # one real row in so many, between these
_MOST_ROWS, _MOST_VALUES = 20_000, 2**24  # that it takes of `sample_inputs`
_FEWEST_SAMPLES = 4
_FEWEST_UNITS, _AMPLE_UNITS, _MOST_UNITS = 8, 32, 128
_SPARE_BYTES = 64  # for the padding of a second conversion, which has the new threshold
_NEGLIGIBLE = 0.005  # a loss that no student would beat
_ALARMING = 0.5  # nats of log-likelihood


class Choice(NamedTuple):
    draft: Draft
    text: str
    judge: Judge | None  # None if it is the file that no budget would have given


class Search:
    """`request` has the budget, and `calibration_data` the rows that find a threshold again."""

    def __init__(self, ensemble: Ensemble, request: Request, calibration_data: Any) -> None:
        assert request.max_bytes
        self._request, self._max_bytes = request, request.max_bytes
        self._calibration_data = calibration_data
        self._aim = self._max_bytes - (_SPARE_BYTES if calibration_data else 0)
        self._graph = request.graph(ensemble)
        self._full = convert(self._graph)
        self._sizes: list[int] = []  # of the candidates that were too large

    def best(self) -> Choice:
        """Raises if nothing fits."""
        if whole := self._whole():
            return Choice(whole, _text(whole), None)
        self._require_rows()
        candidates = list(filter(self._fits, self._with_the_network()))
        loss = functools.cache(lambda draft: self._judge.loss(draft.content))
        if self._can_distil and min(map(loss, candidates), default=math.inf) > _NEGLIGIBLE:
            candidates += filter(self._fits, self._students())
        for draft in sorted((each for each in candidates if loss(each) < math.inf), key=loss):
            if self._fits(draft := self._recalibrated(draft)):
                return self._checked(draft)
        if not self._sizes:
            raise RuntimeError("No file that fits has finite answers, so nothing was written.")
        has_draws = self._graph.ensemble.output_draws
        remedy = " Without `output_draws`, it could be less." if has_draws else ""
        raise ValueError(self._least() + remedy)

    def _whole(self) -> Draft | None:
        """The file that an export without a budget writes, if it fits and passes its check."""
        graph, kind = self._graph, QUANTIZERS[self._request.quantize]
        try:
            draft = Draft(self._request, graph, self._full, kind(graph, self._full))
        except NoTrunkError:
            if self._can_distil:
                return None
            raise ValueError(
                '`quantize="full_int8"` needs plain layers before the first variational one, or a '
                "student in their place. But none can stand in for an `OnlinePredictor`, for "
                "`output_draws`, or for outputs with positions. Leave `quantize` out."
            ) from None
        if not (self._fits(draft) and self._fits(draft := self._recalibrated(draft))):
            return None
        actual = _litert.run(draft.content, graph.rows, graph.batch_size)
        is_off = Comparison(draft.graph, actual, kind.tolerance).share > 1
        return None if is_off and self._request.quantize and self._has_rows else draft

    def _with_the_network(self) -> Iterator[Draft]:
        """The whole predictor, and then a quarter of its draws for as long as that saves bytes."""
        graph, original, reduced = self._graph, self._full, None
        with contextlib.suppress(NoTrunkError):
            while True:
                yield (draft := self._squeezed(graph, original, reduced))
                if self._fits(draft) and draft.request.quantize == self._request.quantize:
                    return
                ensemble = graph.ensemble
                samples = max(ensemble.samples // 4, _FEWEST_SAMPLES * len(ensemble.snapshots))
                fewer = dataclasses.replace(ensemble, samples=samples)
                is_smaller = self._bytes(fewer) < 0.9 * self._bytes(ensemble)
                if ensemble.output_draws or not is_smaller:
                    return
                graph, reduced = self._request.graph(fewer), f"{fewer.samples} samples"
                original = convert(graph)

    def _bytes(self, ensemble: Ensemble) -> int:
        return sum(each.constant_bytes() for each in ensemble.methods(self._graph.signature))

    @property
    def _can_distil(self) -> bool:
        """A student takes numbers, gives one answer for each row, and draws no whole functions."""
        graph = self._graph
        are_flat = all(len(head.output_shape) == 2 for head in graph.heads.values())
        are_numbers = all(each.dtype.kind in "fiub" for each in graph.rows.values())
        return are_flat and are_numbers and not (graph.online or graph.ensemble.output_draws)

    def _students(self) -> Iterator[Draft]:
        """The widest that fits in float32 or, if that is narrow, also a wider one in int8."""
        teacher = Teacher(self._graph, self._maker, self._maker.real[self._split[1]])
        design, asked = teacher.design, self._request.quantize

        def drafted(weights: Any, max_bytes: int | None = None) -> Draft:
            student, units = Student(design, weights), len(weights["second"])
            graph = self._request.graph(Distilled.of(self._graph.ensemble, student))
            reduced = f"a student of {units}-{units} units"
            return self._squeezed(graph, convert(graph), reduced, student, max_bytes)

        def widest(bytes_per_weight: int, most: int) -> int:
            options = range(_FEWEST_UNITS, most + 1, 4)
            fitting = (x for x in options if design.bytes(x, bytes_per_weight) <= room)
            return max(fitting, default=_FEWEST_UNITS)

        # The smallest student's file shows what all but its layers take.
        smallest = drafted(design.initial(_FEWEST_UNITS, np.random.default_rng(0)), max_bytes=1)
        least_per_weight = 2 if asked == "float16" else 1
        room = self._aim - len(smallest.content) + design.bytes(_FEWEST_UNITS, least_per_weight)
        widths = [widest(least_per_weight if asked else 4, _MOST_UNITS)]
        if not asked and widths[0] < _AMPLE_UNITS:
            widths.append(widest(1, 2 * _AMPLE_UNITS))
        for units in dict.fromkeys(widths):
            while not self._fits(draft := drafted(teacher.taught(units))) and units > _FEWEST_UNITS:
                units = max(4 * math.floor(0.9 * units / 4), _FEWEST_UNITS)
            yield draft

    def _squeezed(
        self,
        graph: TFLiteGraph,
        original: bytes,
        reduced: str | None,
        student: Student | None = None,
        max_bytes: int | None = None,
    ) -> Draft:
        quantizer = Quantizer(graph, original)
        if self._request.quantize == "full_int8":
            quantizer = FullInt8(graph, original, student.trunk_values if student else None)
        draft = Draft(self._request._replace(reduced=reduced), graph, original, quantizer)
        return squeezed(draft, max_bytes or self._aim, self._judge.loss)

    def _fits(self, draft: Draft) -> bool:
        if not (fits := len(draft.content) <= self._max_bytes):
            self._sizes.append(len(draft.content))
        return fits

    def _recalibrated(self, draft: Draft) -> Draft:
        return draft.recalibrated(*self._calibration_data) if self._calibration_data else draft

    def _checked(self, draft: Draft) -> Choice:
        graph = draft.graph
        converted = _litert.run(draft.original, graph.rows, graph.batch_size)
        Comparison(graph, converted, EXACT).require_within_tolerance()
        if (lost := self._judge.comparison(draft.content).averages["log_likelihood"]) > _ALARMING:
            warnings.warn(
                f"Within `max_bytes={self._max_bytes}`, the best file is far from the predictor: "
                f"it loses {lost:.2f} nats of log-likelihood for each row. Allow more bytes.",
                stacklevel=4,
            )
        return Choice(draft, _text(draft), self._judge)

    # The rows

    @functools.cached_property
    def _rows(self) -> dict[str, Any]:
        """A sample of the user's, in a random order."""
        rows = self._graph.all_rows
        order = np.random.default_rng(0).permutation(len(next(iter(rows.values()))))
        most = _MOST_VALUES // sum(each[:1].size for each in rows.values())
        return taken(rows, order[: np.clip(most, _MOST_JUDGED, _MOST_ROWS)])

    @property
    def _split(self) -> tuple[slice, slice]:
        """Those of `_rows` that judge, and those that teach."""
        count = len(next(iter(self._rows.values()))) // _JUDGED_SHARE
        count = min(max(count, _FEWEST_JUDGED), _MOST_JUDGED)
        return slice(count), slice(count, None)

    @functools.cached_property
    def _maker(self) -> RowMaker:
        graph = self._graph
        return RowMaker(graph, graph.network_rows(graph.signature.pack(list(self._rows.values()))))

    @functools.cached_property
    def _judge(self) -> Judge:
        judged, made_up = self._split[0], None
        rows = self._graph.signature.pack([each[judged] for each in self._rows.values()])
        graph = TFLiteGraph(self._graph.ensemble, rows, self._graph.batch_size, _MOST_JUDGED)
        if self._can_distil:
            maker, random = self._maker, np.random.default_rng(0)
            made_up = maker.inputs(maker.around(maker.real[judged], _MOST_JUDGED, random))
        return Judge(graph, made_up, self._full)

    # Refusals

    @property
    def _has_rows(self) -> bool:
        return self._graph.real_rows >= _FEWEST_ROWS

    def _require_rows(self) -> None:
        if not self._has_rows:
            raise ValueError(
                f"{self._least()} A smaller file is taught and judged on real rows, of which "
                f"`sample_inputs` has {self._graph.real_rows}. Pass the training rows, at least "
                f"{_FEWEST_ROWS}."
            )
        calibration = self._graph.ensemble.calibration
        if calibration and calibration.thresholds and not self._calibration_data:
            raise ValueError(
                f"{self._least()} A smaller file moves the outputs that `predictor` was calibrated "
                "on, so its threshold must be found again. Pass the held-out rows as "
                "`calibration_data=(x, y)`."
            )

    def _least(self) -> str:
        return (
            f"The least size of this file is {min(self._sizes)} bytes, so nothing was written. "
            f"Received: `max_bytes={self._max_bytes}`."
        )


def _text(draft: Draft) -> str:
    quantize = draft.request.quantize
    forms = {None: "in float32", "full_int8": "with layers in integers"}
    form = forms.get(quantize, f"with weights down to {quantize}")
    return f"{draft.request.reduced or 'the whole predictor'}, {form}"
