"""Which method runs a network, under each of the names that `Predictor` takes."""

from collections.abc import Iterable

from tfsvi._network.signature import Signature
from tfsvi._prediction.local import LocalNoise
from tfsvi._prediction.lookups import LocalLookups
from tfsvi._prediction.method import Method, Sampling
from tfsvi._prediction.moments.method import Moments
from tfsvi._prediction.moments.regression import RegressionMoments, SteadyMoments
from tfsvi._prediction.redrawn import RedrawnLogits
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._prediction.weights import SeparatePasses, WeightDraws

# Under each name, the first that suits a network runs it.
METHODS: dict[str, list[type[Method]]] = {
    "auto": [RegressionMoments, RedrawnLogits, LocalLookups, SeparatePasses],
    "local": [RedrawnLogits, LocalLookups, SeparatePasses],
    "weights": [WeightDraws, SeparatePasses],
    "moments": [Moments],
}
STEADY = Sampling(32, [0], balanced=True)


def method_for(name: str, snapshot: Snapshot, signature: Signature, sampling: Sampling) -> Method:
    return _first_suited(each(snapshot, signature, sampling) for each in METHODS[name])


def steady_method(snapshot: Snapshot, signature: Signature) -> Method:
    """The draws from which refining reads a network's moments, whatever a predictor's options."""
    kinds = SteadyMoments, LocalNoise, SeparatePasses
    return _first_suited(each(snapshot, signature, STEADY) for each in kinds)


def _first_suited(methods: Iterable[Method]) -> Method:
    return next(each for each in methods if each.suits())
