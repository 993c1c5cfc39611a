"""Quantises a file's weights no further than its budget demands."""

import functools
from collections.abc import Callable, Mapping

from tfsvi.export._draft import Draft
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._graph import ServingGraph
from tfsvi.export._obstacles import find_obstacles
from tfsvi.export._quantizers import Quantizer
from tfsvi.export._quantizers.encodings import Encoding
from tfsvi.export._quantizers.weights import Weight, find_weights, rewrite


class Planned(Quantizer):
    """Applies `inner`, and then stores some of the weights that are still float32 as planned."""

    def __init__(self, inner: Quantizer, plan: Mapping[Weight, Encoding]) -> None:
        self.inner, self.plan = inner, plan

    def apply(self, graph: ServingGraph, content: bytes) -> bytes:
        content = self.inner.apply(graph, content)
        return rewrite(content, self.plan) if self.plan else content

    def storage(self, weight: Weight) -> str:
        return self.plan[weight].label if weight in self.plan else self.inner.storage(weight)


def squeezed(draft: Draft, max_bytes: int, loss: Callable[[bytes], float]) -> Draft:
    """Its most faithful form that fits, or else its smallest.

    The search is greedy. Each weight starts at its smallest encoding. Then the one that loses the
    most for the bytes of its next encoding moves to that, if the file still fits.
    """
    asked, base = draft.request.quantize, draft.quantizer.apply(draft.graph, draft.original)
    is_weights_only = asked in ("float16", "int8")
    if len(draft.content) <= max_bytes and not is_weights_only:
        return draft
    # Unasked, float16 must not be what keeps a file out of TFLite Micro.
    suits_micro = not find_obstacles(Flatbuffer(draft.content))["tflite_micro"]

    def ladder(weight: Weight) -> list[Encoding | None]:
        """In the order of size. None is float32."""
        smaller = [x for x in weight.encodings() if x.size < weight.values.nbytes]
        halves = [x for x in smaller if x.label == "float16"]
        others = [x for x in smaller if x not in halves and not x.rounds_inputs]
        if is_weights_only:
            return [*(halves if asked == "float16" else others or halves)] or [None]
        return [*sorted(others + ([] if suits_micro else halves), key=lambda x: x.size), None]

    def drafted(ladders: Mapping[Weight, list[Encoding | None]]) -> Draft:
        plan = {weight: each[0] for weight, each in ladders.items() if each[0]}
        forms = {each.label for each in plan.values()}
        quantize = asked or ("int8" if forms - {"float16"} else "float16" if forms else None)
        request = draft.request._replace(quantize=quantize)
        return Draft(request, draft.graph, draft.original, Planned(draft.quantizer, plan))

    ladders = {weight: ladder(weight) for weight in find_weights(base)}
    if len((best := drafted(ladders)).content) > max_bytes:
        return min(best, draft, key=lambda x: len(x.content)) if not is_weights_only else best
    least_loss = loss(base)

    @functools.cache
    def gain(weight: Weight, now: Encoding, then: Encoding | None) -> float:
        extra = (then.size if then else weight.values.nbytes) - now.size
        return (loss(rewrite(base, {weight: now})) - least_loss) / max(extra, 1)

    while movable := [weight for weight, each in ladders.items() if len(each) > 1]:
        weight = max(movable, key=lambda weight: gain(weight, *ladders[weight][:2]))
        moved = ladders | {weight: ladders[weight][1:]}
        if len((trial := drafted(moved)).content) <= max_bytes:
            best, ladders = trial, moved
        else:
            del ladders[weight][1:]
    return best
