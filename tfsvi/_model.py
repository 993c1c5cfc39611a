"""A network and a likelihood, as one Keras model."""

import json
import os
import random
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._arguments import Array
from tfsvi._files import replacing
from tfsvi._network.inspector import Inspector
from tfsvi._network.saving import network_config, pop_network, require_loadable
from tfsvi._network.signature import Signature
from tfsvi._precision import require_full_posteriors
from tfsvi._prediction.chunks import predict_in_chunks
from tfsvi._prediction.predictor import PassingPredictor
from tfsvi._streams import Stream, is_stream
from tfsvi._training import progress
from tfsvi._training.fitting import VariationalTraining
from tfsvi._training.objective import Objective, Schedule
from tfsvi._training.trainer import Trainer
from tfsvi.likelihoods._base import Likelihood


@keras.saving.register_keras_serializable(package="tfsvi")
class BayesianModel(VariationalTraining):
    """Trains a network's posterior by minimising `data loss + alpha * KL / N`, for N rows.

    Args:
        network: A Sequential, Functional or subclassed model with at least one layer from
            `tfsvi.layers`, and one output.
        likelihood: An object from `tfsvi.likelihoods`.
        alpha: The KL term's weight: a number, or a Keras schedule over the training steps. With a
            negative log-likelihood as the data loss, 1 gives the evidence lower bound.
    """

    def __init__(
        self,
        network: keras.Layer,
        likelihood: Likelihood,
        *,
        alpha: float | Schedule = 1.0,
        **kwargs: Any,
    ) -> None:
        # Under a mixed policy of its own, it would round the likelihood's variables.
        super().__init__(**{**kwargs, "autocast": False, "dtype": "float32"})
        self._inspector = Inspector(network, likelihood)
        self.network = network
        self.likelihood = likelihood
        self._step = self.add_weight(
            name="step", shape=(), dtype="int64", initializer="zeros", trainable=False
        )
        self._trainer = Trainer(self, Objective(self._inspector, self._step))
        self.alpha = alpha
        self._refuse_second_kl()
        if self._inspector.signature:
            self._finish_building()

    @property
    def alpha(self) -> float | Schedule:
        """It can be set at any time, also from a callback."""
        return self._trainer.objective.alpha

    @alpha.setter
    def alpha(self, alpha: float | Schedule) -> None:
        if isinstance(alpha, Schedule) or isinstance(self.alpha, Schedule):
            self._trainer.forget()
        self._trainer.objective.set_alpha(alpha)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, keras.KerasTensor) for each in keras.tree.flatten(inputs)):
            signature = self._inspector.signature_for("x", inputs)
            inputs = signature.pack(signature.tensors("x", inputs))
            self._finish_building()
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        """One draw of the mean or the probabilities."""
        objective, signature = self._trainer.objective, self._inspector.signature_for("x", inputs)
        flat = signature.tensors("x", inputs)
        return objective.expectation(objective.draw(signature, flat, training=bool(training)))

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> dict[str, Array]:
        """What `Predictor(model).predict(x)` gives, from the current weights."""
        self._build_for(x)
        self.likelihood._measure_noise()
        self.likelihood._warn_if_untrained()
        predictor = PassingPredictor(self._inspector)
        options = {"batch_size": batch_size, "steps": steps, "callbacks": callbacks, "model": self}
        return predict_in_chunks(predictor, x, verbose=verbose, **options)

    def predict_on_batch(self, x: Any) -> dict[str, Array]:
        return self.predict(x, verbose=0)

    @tf.autograph.experimental.do_not_convert
    def draws(self, x: Any, samples: int = 1, seed: int | None = None) -> tf.Tensor:
        """Independent functions from the current posterior, at `x`: `[samples, batch, outputs]`.

        One `seed` gives the same functions for any `x`; `None` gives new ones. Nothing is traced.
        """
        self._build_for(x)
        seed = random.getrandbits(63) if seed is None else seed
        predictor = PassingPredictor(self._inspector, samples=samples, seed=seed, balanced=False)
        return predictor.draws(x)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Raises, because Keras would write a single draw."""
        raise NotImplementedError(
            "`model.export` would write one random draw, with no uncertainty. Use "
            "`tfsvi.export.saved_model(tfsvi.Predictor(model), path)` or `tfsvi.export.tflite`."
        )

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """As in Keras, except that a failure leaves a local file that was there unharmed."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(f"`filepath` must end in `.keras`. Received: {filepath}.")
        require_loadable(self.network)
        if not _is_one_local_file(filepath, overwrite) or zipped is False:
            return super().save(filepath, overwrite, zipped, **kwargs)
        with replacing(filepath) as staged:
            return super().save(staged, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: Any = None
    ) -> None:
        if not _is_one_local_file(filepath, overwrite) or max_shard_size is not None:
            return super().save_weights(filepath, overwrite, max_shard_size)
        with replacing(filepath) as staged:
            return super().save_weights(staged)

    def save_own_variables(self, store: Any) -> None:
        store["step"] = self._step
        store["position"] = np.array(self._trainer.position)
        store["alpha_offset"] = self._trainer.objective.alpha_offset.numpy()
        store["columns"] = np.frombuffer(json.dumps(self._inspector.columns).encode(), np.uint8)
        progress.save_seeds(self.network, store)

    def load_own_variables(self, store: Any) -> None:
        self._step.assign(store["step"])
        if "position" in store.keys():  # noqa: SIM118 (a store is no dict)
            self._trainer.position = progress.Position(*map(int, store["position"]))
            progress.load_seeds(self.network, store)
        if "columns" in store.keys():  # noqa: SIM118
            self._trainer.objective.alpha_offset.assign(store["alpha_offset"])
            self._inspector.columns = json.loads(bytes(np.array(store["columns"])))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            **network_config(self.network),
            **keras.saving.serialize_keras_object(
                {"likelihood": self.likelihood, "alpha": self.alpha}
            ),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BayesianModel":
        config = dict(config)
        network = pop_network(config)
        return cls(network=network, **keras.saving.deserialize_keras_object(config))

    def build(self, input_shape: Any) -> None:
        if not self._inspector.signature:
            specs = keras.tree.map_shape_structure(tf.TensorSpec, input_shape)
            self._inspector.signature_for("input_shape", specs)

    def get_build_config(self) -> dict[str, Any] | None:
        signature = self._inspector.signature
        return signature and {"signature": signature.get_config()}  # type: ignore[return-value]

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not self._inspector.signature:
            self._inspector.adopt(Signature.from_config(config["signature"]))
        self._finish_building()

    def _build_for(self, x: Any) -> None:
        if not self.built:
            if is_stream(x):
                if (stream := Stream("x", x)).is_generator:  # a look at it would use a batch up
                    raise ValueError("`model` has no weights yet. Call `fit` first.")
                x = stream.example_inputs()
            self._inspector.signature_for("x", x)
            self._finish_building()

    def _finish_building(self) -> None:
        self._refuse_second_kl()
        require_full_posteriors(self.network)
        self.built = True

    def _refuse_second_kl(self) -> None:
        for layer in self._inspector.layers:
            if layer.kl_weight:
                raise ValueError(
                    f"Layer '{layer.name}' has `kl_weight={layer.kl_weight}`, and a BayesianModel "
                    "adds the KL itself, so it would count twice. Remove `kl_weight`, and use "
                    "`alpha` to weigh the KL."
                )


def _is_one_local_file(filepath: Any, overwrite: bool) -> bool:
    is_path = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
    return is_path and (overwrite or not os.path.exists(filepath))
