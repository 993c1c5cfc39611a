"""Chooses how to store each weight: as small as the measured error of the outputs allows."""

import functools
import warnings

from tfsvi.export import _litert
from tfsvi.export._encodings import Encoding
from tfsvi.export._errors import share_of_tolerance
from tfsvi.export._graph import ServingGraph
from tfsvi.export._weights import Weight, find_weights, rewrite

CHECKED_ROWS = 512
_FEWEST_ROWS = 32  # a 95th percentile of fewer says little
_AIM = 0.6  # of the tolerance, which leaves room for rows that were not checked


def choose_encodings(graph: ServingGraph, content: bytes, quantize: str) -> dict[Weight, Encoding]:
    """A weight that is left out stays in float32."""
    has_evidence = graph.real_rows >= _FEWEST_ROWS
    if quantize == "int8" and not has_evidence:
        warnings.warn(
            f'`quantize="int8"` has {graph.real_rows} real rows to measure its error on, so the '
            "file may be out of tolerance on real data, and variances stay in float16. Pass at "
            f"least {_FEWEST_ROWS} rows as `sample_inputs`, and a few hundred if you have them.",
            stacklevel=3,
        )
    ladders = {each: _ladder(each, quantize, has_evidence) for each in find_weights(content)}

    @functools.cache
    def excess(*plan: tuple[Weight, Encoding]) -> float:
        outputs = _litert.run(rewrite(content, dict(plan)), graph.rows, graph.batch_size)
        return share_of_tolerance(graph, outputs, quantize) / _AIM

    while (plan := [(w, ladder[0]) for w, ladder in ladders.items() if ladder]) and (
        excess(*plan) > 1
    ):
        alone = {weight: excess((weight, encoding)) for weight, encoding in plan}
        # Errors add in squares, so this buys the most accuracy for its price.
        best_buy, _ = max(plan, key=lambda step: alone[step[0]] ** 2 / _price_of_leaving(*step))
        for weight in [each for each in alone if alone[each] > 1] or [best_buy]:
            del ladders[weight][0]
    return dict(plan)


def describe(content: bytes, plan: dict[Weight, Encoding]) -> dict[str, str]:
    """How each weight of the float32 file `content` is stored under `plan`."""
    labels: dict[str, str] = {}
    for weight in find_weights(content):
        name = f"{weight.name} {list(weight.values.shape)}"
        while name in labels:
            name += "'"
        labels[name] = plan[weight].label if weight in plan else "float32"
    return labels


def _price_of_leaving(weight: Weight, encoding: Encoding) -> int:
    """Without its integer product, a kernel is read as four bytes a value in every call."""
    return weight.values.size * (4 if encoding.rounds_inputs else 1)


def _ladder(weight: Weight, quantize: str, has_evidence: bool) -> list[Encoding]:
    """From the smallest and quickest encoding to the most exact."""
    encodings = weight.encoder(weight.values) if weight.encoder else []
    # float16 bounds the relative error of a product of positive numbers on any row; int8 does not.
    if quantize == "float16" or (not has_evidence and weight.values.min() >= 0):
        encodings = [each for each in encodings if each.label == "float16"]
    elif not has_evidence:
        encodings = [each for each in encodings if not each.rounds_inputs]
    limit = min([weight.values.nbytes, *(each.size for each in encodings[-1:])])
    return [each for each in encodings if each.size <= limit]
