"""A network and a likelihood, as one Keras model."""

import contextlib
import functools
import os
import random
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfsvi import priors
from tfsvi._compat import private_keras
from tfsvi._data.sources import Batching, Data, read_data
from tfsvi._data.streams import stream_of
from tfsvi._network.behind_columns import behind_columns, learning_levels
from tfsvi._network.inspector import Inspector, by_head_name
from tfsvi._network.signature import Signature
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.kept import KeptEnsemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.fitting.refine import checked_rank
from tfsvi._refinement.fitting.report import RefinementReport
from tfsvi._saving import migrations, state
from tfsvi._saving.network import network_config, pop_network, require_loadable
from tfsvi._saving.state import ModelState
from tfsvi._training import progress
from tfsvi._training.objective import Schedule
from tfsvi._training.trainable_model import Callbacks, DataLike, TrainableModel, Verbosity
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi._utils.files import replacing
from tfsvi._utils.named_weights import entries_of
from tfsvi._utils.strategies import outside_scope
from tfsvi.likelihoods._base import Likelihood
from tfsvi.likelihoods._standardized import Standardized

__all__ = ["BayesianModel"]

Alpha: TypeAlias = float | Schedule | Literal["auto"]
FilePath: TypeAlias = str | os.PathLike[str]


@keras.saving.register_keras_serializable(package="tfsvi")
class BayesianModel(TrainableModel):
    """Trains a network's posterior by minimising `data loss + alpha * KL / N`, for N rows.

    Args:
        network: A Sequential, Functional or subclassed model with at least one layer from
            `tfsvi.layers`.
        likelihood: An object from `tfsvi.likelihoods`. For a network with several outputs, a dict
            of them by the outputs' names: the keys of a dict that it returns, or its last layers'.
        alpha: The KL term's weight: `"auto"`, a number, or a Keras schedule over the updates of
            all fits. With `"auto"`, `fit` steers it by validation rows, or by a few that it holds
            out, gives `priors.FanIn()` to layers without a `prior`, and standardises inputs that
            are in their own units. With a negative log-likelihood as the data loss, 1 gives the
            evidence lower bound.
        refine: Ends each `fit` with [`refine`][tfsvi.BayesianModel.refine], which makes the model
            unsure away from its data and adds `novelty` to its outputs.

    Example:
        ```python
        model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian())
        model.compile("adam", jit_compile=False)
        model.fit(x, y, validation_data=(x_test, y_test), verbose=0)
        ```
    """

    likelihood: Any  # of whichever class it was given as, or a dict of them

    def __init__(
        self,
        network: keras.Layer,
        likelihood: Likelihood | Mapping[str, Likelihood],
        *,
        alpha: Alpha = "auto",
        refine: bool = True,
        **kwargs: Any,
    ) -> None:
        arguments.choice("refine", refine, [True, False])
        body, signature = behind_columns(network)
        inspector = Inspector(body, by_head_name(likelihood), signature)
        super().__init__(inspector, bool(refine), **kwargs)
        self.network = network
        self.likelihood = dict(likelihood) if isinstance(likelihood, Mapping) else likelihood
        self.alpha = alpha
        self._refuse_second_kl()
        if self._inspector.signature:
            self._finish_building()

    @property
    def alpha(self) -> Alpha:
        """The KL term's weight. It can be set at any time, also from a callback.

        What `"auto"` chose is in the logs and the history of `fit`, as `alpha`.
        """
        return "auto" if self._trainer.steering.is_on else self._trainer.objective.alpha

    @alpha.setter
    def alpha(self, alpha: Alpha) -> None:
        trainer = self._trainer
        if isinstance(alpha, Schedule) or isinstance(self.alpha, Schedule):
            trainer.loops.clear()
        if not isinstance(alpha, str):
            trainer.objective.set_alpha(alpha)
        elif alpha != "auto":
            raise ValueError(
                f'`alpha` must be a number, a Keras schedule or "auto". Received: {alpha!r}.'
            )
        trainer.steering.is_on = isinstance(alpha, str)
        trainer.steering.set_alpha()

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, keras.KerasTensor) for each in keras.tree.flatten(inputs)):
            signature = self._inspector.signature_for("x", inputs)
            inputs = signature.pack(signature.tensors("x", inputs))
            self._finish_building()
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool = False) -> Any:
        """One draw of the mean or the probabilities, in a dict if there are heads."""
        signature = self._inspector.signature_for("x", inputs)
        flat = signature.tensors("x", inputs)
        outputs = self._trainer.objective.draw(signature, flat, training=bool(training))
        return self._trainer.steps.prediction(signature, outputs)

    def refine(
        self,
        x: DataLike,
        y: DataLike | None = None,
        rank: int | None = None,
        *,
        sample_weight: DataLike | None = None,
        num_examples: int | None = None,
        groups: DataLike | None = None,
        noise_stddev: DataLike | None = None,
        verbose: Verbosity = "auto",
    ) -> RefinementReport:
        """Makes a trained model unsure away from its data, and adds `novelty` to its outputs.

        `fit` ends with this by default, and always once it has been called. It stacks the network
        with a Gaussian process, in place and with no training. The rows that `fit` held out judge
        the two, so pass the rows, weights, groups and known noise that `fit` had.

        Args:
            x: The training rows, in any form that `fit` takes, as are `y`, `sample_weight`,
                `groups` and `noise_stddev`.
            y: Their targets.
            rank: The most features of each head's process, from 8 to 4096. The added size and time
                grow in proportion. `None` takes 320.
            num_examples: How many rows to read of an endless data set or a generator.
            verbose: With 1, shows a progress bar.

        Returns:
            What it chose, and what that costs. It prints as a table.

        Example:
            ```python
            print(model.refine(x, y))
            is_unfamiliar = model.predict(x_test, verbose=0)["novelty"] > 0.95
            ```
        """
        rank = checked_rank(rank)
        data = self._rows(x, y, sample_weight, groups=groups, noise_stddev=noise_stddev)
        self._finish_building()
        return self.refiner.refine(data, rank, num_examples, verbose)

    def update(
        self,
        x: DataLike,
        y: DataLike | None = None,
        *,
        sample_weight: DataLike | None = None,
        num_examples: int | None = None,
        noise_stddev: DataLike | None = None,
    ) -> None:
        """Conditions a refined model on more rows, with no training.

        It changes the answers near those rows, and the rows' own items in a variational embedding.
        The rest of the network and the noise stay as they are, so call `fit` or `refine` on all the
        rows now and then. Those forget any row that they are not given.

        Args:
            x: New rows only, since each counts again. The arguments are as for `refine`.
            y: Their targets.
            num_examples: Any rows that outnumber it count for less, as in `fit`.

        Example:
            ```python
            model.refine(x, y)
            model.update([[4.0]], [0.7])
            ```
        """
        if not (refinement := self.refiner.current()):
            was_refined = self.state.expects_refinement
            cause = "its weights have changed since" if was_refined else "this one is not"
            raise ValueError(
                f"`update` needs a refined model, but {cause}. Call `model.refine(x, y)` on the "
                "training rows first."
            )
        with learning_levels(self._inspector.signature, x) as is_usable:
            data = self._rows(x, y, sample_weight, noise_stddev=noise_stddev)
            if not is_usable.all():
                data.first = data.first.scaled(is_usable.astype(np.float32))
            if is_usable.any():
                self.refiner.update(data, refinement, num_examples)

    def predict(
        self,
        x: DataLike,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
    ) -> dict[str, Array]:
        """Gives what `Predictor(model).predict(x)` does, from the current weights.

        The arguments are as in Keras.

        Returns:
            The [predictor's outputs][tfsvi.Predictor.__call__] by name, each `[rows, ...]`.

        Example:
            ```python
            mean = model.predict(x, verbose=0)["mean"]
            ```
        """
        self._build_for(x)
        live = self._snapshot if callbacks else None  # which may swap the weights
        ensemble = self._kept.current(self._snapshot, self.refiner.version)
        options: dict[str, Any] = {"callbacks": callbacks, "verbose": verbose, "model": self}
        return chunks.predict(ensemble, x, batch_size, steps, live=live, **options)

    def predict_on_batch(self, x: DataLike) -> dict[str, Array]:
        return self.predict(x, verbose=0)

    @tf.autograph.experimental.do_not_convert
    def draws(self, x: DataLike, samples: int = 1, seed: int | None = None) -> Any:
        """Evaluates independent functions from the current posterior. Nothing is traced.

        Args:
            x: One batch of the network's inputs.
            samples: How many functions to draw.
            seed: One seed gives the same functions for any `x`. `None` gives new ones.

        Returns:
            Means or probabilities, `[samples, batch, outputs]`, in a dict if there are heads.

        Example:
            ```python
            best = np.argmax(model.draws(x)[0])  # Thompson sampling
            ```
        """
        self._build_for(x)
        seed = random.getrandbits(63) if seed is None else seed
        ensemble = Ensemble([self._snapshot()], samples, seed, balanced=False)
        return ensemble.for_each_head(x, Ensemble.expectations)

    def adopt_posterior_as_prior(self) -> None:
        """Makes each layer's posterior its prior, so that the next `fit` needs only the new rows.

        The targets' units stay as they are from then on, and `alpha="auto"` becomes the number that
        it has reached. Biases, plain layers and the noise have no posterior, so nothing holds them.

        Example:
            ```python
            model.adopt_posterior_as_prior()
            model.fit(x_test, y_test, verbose=0)
            ```
        """
        for layer in self._inspector.layers:
            posterior = layer.posterior()
            center = 0.0 if posterior.center is None else posterior.center
            layer.prior = priors.Normal(
                np.array(posterior.mean - center), np.array(posterior.stddev)
            )
        for likelihood in self._inspector.likelihoods.values():
            for each in private_keras.all_layers(likelihood):
                if isinstance(each, Standardized):
                    each.keep_units()
        self.alpha = self._trainer.objective.alpha
        self._trainer.loops.clear()

    def export(self, filepath: FilePath, *args: Any, **kwargs: Any) -> None:
        """Raises, because Keras would write a single draw."""
        raise NotImplementedError(
            "`model.export` would write one random draw, with no uncertainty. Use "
            "`tfsvi.export.saved_model(tfsvi.Predictor(model), path)` or `tfsvi.export.tflite`."
        )

    def save(
        self, filepath: FilePath, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """Saves as in Keras, except that a failure leaves a local file that was there unharmed."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(f"`filepath` must end in `.keras`. Received: {filepath}.")
        require_loadable(self.network)
        save = functools.partial(super().save, zipped=zipped, **kwargs)
        self._write(save, filepath, overwrite, is_one_file=zipped is not False)

    def save_weights(
        self, filepath: FilePath, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        save = functools.partial(super().save_weights, max_shard_size=max_shard_size)
        self._write(save, filepath, overwrite, is_one_file=max_shard_size is None)

    def save_own_variables(self, store: Any) -> None:
        store["format_version"] = np.array(migrations.FORMAT_VERSION)
        store[state.KEY] = self.refiner.state_to_save().to_array()
        progress.save_counters(self._trainer.objective, store)

    def load_own_variables(self, store: Any) -> None:
        entries = migrations.upgraded("weights", entries_of(store))
        progress.load_counters(self._trainer.objective, entries)
        self.load_state(ModelState.from_array(entries[state.KEY]))

    def get_config(self) -> dict[str, Any]:
        config = {"name": self.name, "trainable": self.trainable, "refine": self.refiner.is_wanted}
        objects = keras.saving.serialize_keras_object(
            {"likelihood": self.likelihood, "alpha": self.alpha}
        )
        return migrations.versioned(config | network_config(self.network) | objects)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BayesianModel":
        config = migrations.upgraded("config", config)
        network = pop_network(config)
        return cls(network=network, **keras.saving.deserialize_keras_object(config))

    def build(self, input_shape: Any) -> None:
        if not self._inspector.signature:
            specs = keras.tree.map_shape_structure(tf.TensorSpec, input_shape)
            self._inspector.signature_for("input_shape", specs)

    def get_build_config(self) -> dict[str, Any] | None:
        signature = self._inspector.signature
        return {"signature": signature.get_config()} if signature else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not self._inspector.signature:
            self._inspector.adopt(Signature.from_config(config["signature"]))
        self._finish_building()

    @functools.cached_property
    def _whole(self) -> Inspector:
        """What predicts. Training has only the part behind any `Columns`."""
        if self._inspector.network is self.network:
            return self._inspector
        return Inspector(self.network, self._inspector.likelihoods)

    @functools.cached_property
    def _kept(self) -> KeptEnsemble:
        return KeptEnsemble(self._whole)

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._whole).refined(self.refiner.for_prediction())

    def _rows(self, x: DataLike, y: Any, sample_weight: Any, **by_row: Any) -> Data:
        batching = Batching(None, takes_steps=False)
        return read_data(self._inspector, (x, y, sample_weight), batching, **by_row)

    def _build_for(self, x: DataLike) -> None:
        if not self.built:
            if stream := stream_of("x", x):
                if stream.is_generator:  # a look at it would use a batch up
                    raise ValueError("`model` has no weights yet. Call `fit` first.")
                x = stream.example_inputs()
            self._inspector.signature_for("x", x)
            self._finish_building()

    def _write(
        self, save: Callable[..., None], filepath: FilePath, overwrite: bool, *, is_one_file: bool
    ) -> None:
        is_path = isinstance(filepath, str | os.PathLike) and "://" not in str(filepath)
        is_local = is_one_file and is_path and (overwrite or not os.path.exists(filepath))
        place = replacing(filepath) if is_local else contextlib.nullcontext(filepath)
        with self.refiner.saving(filepath if is_local else None), place as path:
            # Keras makes a variable as it saves. In a scope, that would wait for the other workers.
            outside_scope(lambda: save(path, overwrite))
