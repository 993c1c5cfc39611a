"""Which method runs a network, under each of the names that `Predictor` takes."""

from tfsvi._network.signature import Signature
from tfsvi._prediction.local import LocalLookups, LocalNoise, RedrawnLogits
from tfsvi._prediction.method import Method, Sampling
from tfsvi._prediction.moments.method import Moments
from tfsvi._prediction.moments.regression import RegressionMoments, SteadyMoments
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._prediction.weights import SeparatePasses, WeightDraws

# Under each name, the first that suits a network runs it.
METHODS: dict[str, list[type[Method]]] = {
    "auto": [RegressionMoments, RedrawnLogits, LocalLookups, SeparatePasses],
    "local": [RedrawnLogits, LocalLookups, SeparatePasses],
    "weights": [WeightDraws, SeparatePasses],
    "moments": [Moments],
}


def method_for(name: str, snapshot: Snapshot, signature: Signature, sampling: Sampling) -> Method:
    methods = (kind(snapshot, signature, sampling) for kind in METHODS[name])
    return next(each for each in methods if each.suits())


def steady_method(snapshot: Snapshot, signature: Signature) -> Method:
    """The draws from which refining reads a network's moments, whatever a predictor's options."""
    kinds, sampling = (SteadyMoments, LocalNoise, SeparatePasses), Sampling(32, [0], balanced=True)
    methods = (kind(snapshot, signature, sampling) for kind in kinds)
    return next(each for each in methods if each.suits())
