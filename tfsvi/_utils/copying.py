"""Copies of Keras layers that share nothing with their source."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from tfsvi._compat import private_keras
from tfsvi._utils.named_weights import own_entries

_OPTIONS = ("activation", "regularizer", "initializer", "constraint")


def blank_copy(layer: keras.Layer, **changes: Any) -> keras.Layer:
    """A new layer like this one, with these changes to its config. `copy_state` fills it."""
    with _copying(layer):
        if type(layer) is keras.layers.Lambda:  # its config would lose the function's globals
            return type(layer)(**{**layer.get_config(), **private_keras.lambda_parts(layer)})
        copy = type(layer).from_config({**config_of(layer), **changes})
    if isinstance(layer, keras.layers.Normalization):  # `adapt` may have seen another rank
        copy.build_from_config(layer.get_build_config())
    return copy


def converted_copy(
    layer: keras.Layer, new_class: type[keras.Layer], without: Any, **changes: Any
) -> Any:
    """Like `blank_copy`, as another class, which has no use for the keys in `without`."""
    with _copying(layer):
        config = {key: value for key, value in config_of(layer).items() if key not in without}
        return new_class.from_config({**config, **changes})


def config_of(layer: keras.Layer) -> dict[str, Any]:
    config = layer.get_config()
    if "activation" in config and inspect.isfunction(getattr(layer, "activation", None)):
        config["activation"] = layer.activation  # Keras will not read a lambda back
    return config


def copy_state(source: keras.Layer, twin: keras.Layer) -> None:
    """Weights, vocabularies and what is frozen, by the methods with which Keras saves them."""
    with _copying(source):
        for old, new in zip(*map(private_keras.lookups_in, (source, twin)), strict=True):
            private_keras.preload_vocabulary(new, old.get_vocabulary(include_special_tokens=False))
            private_keras.expect_no_file(new)
        for old, new in zip(*map(private_keras.all_layers, (source, twin)), strict=True):
            new.load_own_variables(own_entries(old))
            new.trainable = old.trainable


@contextlib.contextmanager
def _copying(layer: keras.Layer) -> Iterator[None]:
    """Lets a config name the user's classes and functions, though they are not registered."""
    found = {}
    for each in private_keras.all_layers(layer):
        for value in [each, *(v for name, v in vars(each).items() if name.endswith(_OPTIONS))]:
            named = value if hasattr(value, "__name__") else type(value)
            if callable(value) and not named.__module__.startswith("keras."):
                found[named.__name__] = named
    try:
        with keras.utils.CustomObjectScope(found):
            yield
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Layer '{layer.name}' ({type(layer).__name__}) cannot be copied. Give it a "
            f"`get_config` with which Keras can save and load it. {error}"
        ) from error
