"""A prediction method says what a call does to values that depend on the weights."""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tfsvi._network.graph import Call, is_variational, run, symbols_after
from tfsvi._network.signature import Signature
from tfsvi._network.structure import Structure
from tfsvi._prediction.snapshot import Snapshot
from tfsvi.layers._base import VariationalLayer


class Sampling(NamedTuple):
    samples: int
    seed: Sequence[int]
    balanced: bool  # whether the noise is arranged to cut the error, or independent
    pools_lookups: bool = False  # whether embeddings take their noise from a pool of values


class Draws(NamedTuple):
    outputs: list[tf.Tensor]  # each `[draws, batch, ...]`
    features: list[tf.Tensor]  # what the first variational dense layers took, for the guard
    novelty: tf.Tensor | None = None  # `[batch]`, of a refined model


class AnyMethod(Protocol):
    """What an ensemble asks of a `Method`, or of a refinement that wraps one."""

    structure: Structure

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws: ...

    def copies(self, *, for_summary: bool) -> int: ...

    def row_bytes(self, *, for_summary: bool) -> int: ...

    def constant_bytes(self) -> int: ...


class Method(abc.ABC):
    """Takes a batch through a snapshot's graph. Calls that no kernel's noise reaches run as ever.

    Making one is cheap: it draws its noise when it first runs.
    """

    def __init__(self, snapshot: Snapshot, signature: Signature, sampling: Sampling) -> None:
        self.snapshot, self.posteriors = snapshot, snapshot.posteriors
        self.samples, self.seed, self.balanced, self.pools_lookups = sampling
        self.graph = snapshot.inspector.graph(signature)
        self.structure = snapshot.inspector.structure(signature).with_layers(snapshot.own)
        self.heads = snapshot.inspector.heads(signature)
        self.uncertain = symbols_after(self.graph, is_variational)

    def suits(self) -> bool:
        """Whether it can run this network. If not, the next method of its name is tried."""
        return True

    @abc.abstractmethod
    def apply(self, call: Call, args: Any, kwargs: Any, features: list[tf.Tensor]) -> Any:
        """The outputs of a call that is variational or has an uncertain input.

        If the call hides the first variational dense layer, it adds its inputs to `features`.
        """

    @abc.abstractmethod
    def finish(self, output: Any) -> tf.Tensor:
        """Turns the value of one of the network's outputs into draws, `[draws, batch, ...]`."""

    @abc.abstractmethod
    def extra_values(self, layer: VariationalLayer) -> int:
        """About how many constants a graph holds for a layer, beyond its means and scales."""

    def copies(self, *, for_summary: bool) -> int:
        """The most values held at once for each value of a plain pass."""
        return self.samples

    def draws(self, inputs: Sequence[tf.Tensor], *, for_summary: bool) -> Draws:
        """Runs a batch. `for_summary` says that the draws serve only the predictor's outputs."""
        outputs, features = self.walk(inputs)
        return Draws(list(map(self.finish, outputs)), features)

    def walk(self, inputs: Sequence[tf.Tensor]) -> tuple[list[Any], list[tf.Tensor]]:
        """The values of the network's outputs, as `apply` gives them, and the guard's features."""
        features = []

        def visit(call: Call, args: Any, kwargs: Any) -> Any:
            if not self.is_uncertain(call):
                return run(call, args, kwargs)
            if call.operation in self.structure.once_per_row and not self.takes_uncertain(call):
                features.extend(keras.tree.flatten(args or kwargs["inputs"]))
            return self.apply(call, args, kwargs, features)

        with self.snapshot.frozen():
            return self.graph.walk(inputs, visit), features

    def is_uncertain(self, call: Call) -> bool:
        """Whether any kernel's noise reaches its outputs."""
        return id(call.outputs[0]) in self.uncertain

    def takes_uncertain(self, call: Call) -> bool:
        return any(id(x) in self.uncertain for x in keras.tree.flatten((call.args, call.kwargs)))

    def row_bytes(self, *, for_summary: bool) -> int:
        """About what one row takes in the widest tensor that depends on the weights."""
        widest = max(math.prod(n or 1 for n in x.shape[1:]) for x in self.uncertain.values())
        return 4 * widest * self.copies(for_summary=for_summary)

    def constant_bytes(self) -> int:
        """About what a graph of `draws` holds, found before any noise is drawn."""
        return self.snapshot.state_bytes + 4 * sum(map(self.extra_values, self.posteriors))

    def seed_of(self, layer: VariationalLayer) -> list[int]:
        return [*self.seed, 1 + list(self.posteriors).index(layer)]
