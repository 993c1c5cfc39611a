"""Which method runs a network, under each of the names that `Predictor` takes."""

from tfsvi._network.signature import Signature
from tfsvi._prediction.guided.method import GuidedSamples
from tfsvi._prediction.local import LocalNoise
from tfsvi._prediction.method import Method, Sampling
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._prediction.weights import SeparatePasses

STEADY = Sampling(32, [0], balanced=True)


def steady_method(snapshot: Snapshot, signature: Signature) -> Method:
    """The draws from which refining reads a network's moments, whatever a predictor's options."""
    options = (x(snapshot, signature, STEADY) for x in (GuidedSamples, LocalNoise, SeparatePasses))
    return next(each for each in options if each.suits())
