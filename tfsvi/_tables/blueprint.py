"""A likelihood's class and arguments, from which an estimator makes its own copies."""

import json
from typing import Any, NamedTuple

import keras

from tfsvi.likelihoods import Likelihood


class Blueprint(NamedTuple):
    """It can be hashed and pickled, and holds no weights."""

    config: str
    classes: tuple[type, ...] = ()  # the user's own, which Keras may not know

    @classmethod
    def of(cls, likelihood: Likelihood) -> "Blueprint":
        parts = [likelihood, getattr(likelihood, "likelihood", likelihood)]
        own = {type(x): None for x in parts if not type(x).__module__.startswith("tfsvi.")}
        config = _anonymous(keras.saving.serialize_keras_object(likelihood))
        return cls(json.dumps(config), tuple(own))

    @property
    def custom_objects(self) -> dict[str, type]:
        return {keras.saving.get_registered_name(each): each for each in self.classes}

    def build(self) -> Likelihood:
        return keras.saving.deserialize_keras_object(json.loads(self.config), self.custom_objects)


def _anonymous(config: Any) -> Any:
    """Without what tells one object from an equal one."""
    if not (isinstance(config, dict) and "class_name" in config):
        return config
    own = {k: _anonymous(v) for k, v in config["config"].items() if k not in ("name", "dtype")}
    return {k: v for k, v in config.items() if k != "build_config"} | {"config": own}
