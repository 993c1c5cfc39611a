"""What a refinement reads from one pass through a network, with every kernel at its mean."""

import dataclasses
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Stage:
    """A dense variational layer of the stack that ends the network."""

    layer: int  # its place in the order of calls
    activation: int  # 0 for its own, or else which of the network's activation layers follows it


class Readings(NamedTuple):
    """Tensors or arrays. Where the outputs are a sequence, each position counts as a row."""

    latent: Any  # the outputs before any last activation, `[rows, width]`
    inputs: list[Any]  # of the last layer, and then of each stage below it, `[rows, units]`
    slopes: list[Any]  # of the activations that gave those inputs, where a stage gave them
    location: Any  # where the kernel term sees a row, `[rows, coordinates]`


class View(NamedTuple):
    """One description of a batch, in which novelty measures distances."""

    values: Any  # `[batch, width]`
    kind: str  # "inputs", "channels" or "hidden"
