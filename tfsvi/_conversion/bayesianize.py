"""From a plain Keras network to a Bayesian copy, and back."""

import textwrap
from collections.abc import Callable, Collection
from typing import Any

import keras
import numpy as np

from tfsvi import priors
from tfsvi._compat import private_keras
from tfsvi._conversion.logits import activation_owner, final_squash
from tfsvi._conversion.rebuilding import layers_in, rebuilt, require_graph, require_same_outputs
from tfsvi._network.graph import require_outputs
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.copying import blank_copy, converted_copy, copy_state
from tfsvi.layers import Conv1DFlipout, Conv2DFlipout, DenseLocalReparameterization, Variational
from tfsvi.layers._base import (
    VariationalLayer,
    checked_prior,
    require_variational_layers,
    variational_layers,
)
from tfsvi.layers._wrapper import kernels_of, obstacle_in

Selection = str | Collection[str] | Callable[[keras.Layer], bool]

_TWINS = {x.plain_class: x for x in (DenseLocalReparameterization, Conv1DFlipout, Conv2DFlipout)}
# A short fit moves scales little, and a classifier's head has wide ones at the ELBO's optimum.
_SHARE, _HEAD_SHARE = 0.1, 0.5
_FLOOR = 0.1  # a weight counts as at least this share of its kernel's root mean square
_ZERO_KERNEL_SIZE = 0.01
_MOST_NAMES = 8


def bayesianize(
    network: keras.Model,
    *,
    layers: Selection = "last",
    freeze: bool = False,
    relative_stddev: float | None = None,
    prior: priors.Prior | None = None,
    center_prior: bool = False,
    logits: bool = True,
    verbose: bool = True,
) -> keras.Model:
    """A copy of a trained network, in which the chosen layers have a posterior about their weights.

    The copy needs training in a `BayesianModel` before its uncertainty means anything.

    Args:
        network: A Sequential or Functional model, which may hold others. It is not changed.
        layers: `"last"` or `"all"` of the layers that have kernels, a list of the names of layers
            and nested models, or a function that says of a layer whether to convert it.
        freeze: Leaves only the converted layers trainable.
        relative_stddev: Each weight's standard deviation before training, as a share of its size.
            By default 0.1, or 0.5 in the last layer of a classifier.
        prior: That of every converted layer. `None` leaves it unset, as in a new layer.
        center_prior: Moves the prior from 0 to the trained weights.
        logits: Leaves out a final softmax or sigmoid, as the likelihoods for classes need.
        verbose: Prints what was converted and what was skipped.

    Example:
        ```python
        trained = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
        copy = tfsvi.bayesianize(trained, layers="last")
        ```
    """
    graph = require_graph(
        network,
        "Start it with `keras.Input`. For a subclassed model, convert its parts, or wrap the whole "
        "in `tfsvi.layers.Variational`.",
    )
    require_outputs(len(graph.outputs))
    if relative_stddev is not None:
        relative_stddev = arguments.number(
            "relative_stddev", relative_stddev, minimum=0, inclusive=False
        )
    options = {
        "prior": keras.saving.serialize_keras_object(checked_prior(prior)),
        "prior_is_centered": bool(center_prior),
    }
    sources = layers_in(network)
    chosen = _choose(network, sources, layers)
    squash = final_squash(network) if logits else None

    twins = {
        id(each): _variational_twin(each, options) if each in chosen else blank_copy(each)
        for each in sources
    }
    if squash and activation_owner(squash[0]) is None:
        twins[id(squash[0])] = keras.layers.Identity(name=squash[0].name)
    copy = rebuilt(network, twins)
    head = _last_with_kernel(sources) if squash else []
    for source in sources:
        twin = twins[id(source)]
        if source in chosen:
            share = _HEAD_SHARE if source in head else _SHARE
            _start_posterior(source, twin, relative_stddev or share)
        else:
            copy_state(source, twin)
        if freeze or source in chosen:
            twin.trainable = source in chosen
    if squash and activation_owner(squash[0]) is not None:
        _innermost(twins[id(squash[0])]).activation = keras.activations.linear
    require_same_outputs(network, copy, *squash[1:] if squash else ())
    if verbose:
        print(_account(sources, chosen, twins, squash, freeze))
    return copy


def mean_network(network: keras.Model) -> keras.Model:
    """A plain Keras copy of a Bayesian network, with the posterior's means as its kernels.

    It outputs what `network` does, such as logits or standardised targets. Its answer is that of
    the mean weights, which differs from the mean answer that a `Predictor` gives. It loads without
    tfsvi, unless it has a `Columns` layer. That stays, and takes a dict of tensors, not a table.

    Args:
        network: A Sequential or Functional model with layers from `tfsvi.layers`.

    Example:
        ```python
        tfsvi.mean_network(model.network).save("plain.keras")
        ```
    """
    require_graph(network, "Start it with `keras.Input`; of a `BayesianModel`, pass `.network`.")
    require_variational_layers(network)
    sources = layers_in(network)
    for each in sources:
        if variational_layers(each) and not isinstance(each, VariationalLayer):
            raise ValueError(
                f"Layer '{each.name}' ({type(each).__name__}) of `network` calls variational "
                "layers in code of its own, where they cannot be replaced. Build it as a "
                "Functional model."
            )
    twins = {
        id(each): each.plain_twin() if isinstance(each, VariationalLayer) else blank_copy(each)
        for each in sources
    }
    copy = rebuilt(network, twins)
    for source in sources:
        if isinstance(source, VariationalLayer):
            source.give_weights(twins[id(source)])
        else:
            copy_state(source, twins[id(source)])
    require_same_outputs(network, copy)
    return copy


def _choose(network: keras.Model, sources: list[keras.Layer], layers: Any) -> list[keras.Layer]:
    able = [each for each in sources if not obstacle_in(each)]
    if isinstance(layers, str) and layers in ("last", "all"):
        # The last with a kernel, not the last that can be converted, which would be a residual.
        chosen = able if layers == "all" else _require_able(_last_with_kernel(sources))
    elif isinstance(layers, list | tuple | set) and all(isinstance(each, str) for each in layers):
        named = [layer for name in layers for layer in _layers_named(network, sources, name)]
        chosen = [each for each in able if each in named]
    elif callable(layers) and not isinstance(layers, keras.Layer | type):
        chosen = list(filter(layers, able))
    else:
        raise ValueError(
            '`layers` must be "last", "all", a list of names, or a function of a layer. Received: '
            f'{layers!r}. For one layer, pass `["its_name"]`.'
        )
    if not chosen:
        raise ValueError(
            f"`layers` selects no layer that has a kernel. Received: {layers!r}. Those that can be "
            f"converted are: {_names(able)}."
        )
    return chosen


def _last_with_kernel(sources: list[keras.Layer]) -> list[keras.Layer]:
    return [each for each in sources if kernels_of(each)][-1:]


def _layers_named(network: keras.Model, sources: list[keras.Layer], name: str) -> list[keras.Layer]:
    found = _require_able([each for each in sources if each.name == name])
    for each in private_keras.all_layers(network):
        if each.name == name and private_keras.graph_of(each):
            found += layers_in(each)
    if not found:
        raise ValueError(
            f"`layers` names '{name}', but `network` has no such layer. Those that have kernels "
            f"are: {_names(list(filter(kernels_of, sources)))}."
        )
    return found


def _require_able(layers: list[keras.Layer]) -> list[keras.Layer]:
    for layer in layers:
        if obstacle := obstacle_in(layer):
            raise ValueError(
                f"`layers` selects '{layer.name}' ({type(layer).__name__}), which {obstacle}. "
                "Name other layers."
            )
    return layers


def _variational_twin(layer: keras.Layer, options: dict[str, Any]) -> VariationalLayer:
    if twin_class := _TWINS.get(type(layer)):  # by exact type: a subclass may compute anything
        return converted_copy(layer, twin_class, ["quantization_config"], **options)
    return Variational.from_config({"layer": blank_copy(layer), "name": layer.name, **options})


def _start_posterior(source: keras.Layer, twin: VariationalLayer, share: float) -> None:
    twin.take_weights(source)
    mean = twin.posterior().mean.numpy()
    sizes = np.concatenate([_floored_sizes(each.numpy()).ravel() for each in kernels_of(source)])
    twin.set_kernel_posterior(mean, np.maximum(share * sizes, 1e-30).reshape(mean.shape))
    if twin.prior_is_centered:
        twin.prior_center.assign(mean)


def _floored_sizes(kernel: Array) -> Array:
    """The weights' sizes, above 0: a scale of 0 has an infinite KL, and could never grow."""
    typical = np.sqrt(np.mean(np.square(kernel, dtype=float))) or _ZERO_KERNEL_SIZE
    return np.maximum(np.abs(kernel), _FLOOR * typical)


def _innermost(layer: keras.Layer) -> keras.Layer:
    return _innermost(layer.layer) if hasattr(layer, "layer") else layer


def _account(
    sources: list[Any], chosen: list[Any], twins: dict[int, Any], squash: Any, freeze: bool
) -> str:
    groups: dict[str, list[keras.Layer]] = {}
    for layer in [*chosen, *(each for each in sources if each.weights and each not in chosen)]:
        if layer in chosen:
            fate = f"Converted from {type(layer).__name__} to {type(twins[id(layer)]).__name__}"
        else:
            reason = obstacle_in(layer) or "was not selected"
            fate = f"{'Skipped and frozen' if freeze else 'Skipped'}, as each {reason}"
        groups.setdefault(fate, []).append(layer)
    lines = [f"{fate}: {_names(members)}" for fate, members in groups.items()]
    if squash:
        lines.append(f"Outputs logits: the {squash[1].__name__} of '{squash[0].name}' is left out")
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def _names(layers: list[keras.Layer]) -> str:
    names = [each.name for each in layers]
    if len(names) > _MOST_NAMES:
        names[3:-3] = [f"({len(names) - 6} more)"]
    return ", ".join(names) or "none"
