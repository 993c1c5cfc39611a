"""Means and variances from a model's posterior."""

import contextlib
import copy
import warnings
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi._compat import private_tfp
from tfsvi._network.inspector import Inspector
from tfsvi._prediction import chunks, conformal
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.state import state_of
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

__all__ = ["Predictor"]


class Predictor:
    """A snapshot of a model's posterior, with its noise drawn once.

    Further training does not change it, and threads may share it. A row's answer repeats, and does
    not depend on the other rows of its batch. Dropout is off, and BatchNormalization uses its
    moving statistics.

    Args:
        model: A `BayesianModel`, or anything else with a `network` and a `likelihood`. A list of
            them gives the equal mixture of their posteriors.
        samples: The number of posterior samples, up to 2**20. A mixture rounds it up to share them
            equally.
        seed: Fixes the noise.
        method: `"local"` draws a layer's outputs where that equals drawing its kernel, and for a
            regression on dense layers integrates much of the noise. `"weights"` draws whole
            kernels. `"moments"` passes means and variances through a dense network, which is
            approximate; `samples` and `seed` then affect only `draws`.

    Attributes:
        ensemble: What does the work. It is for tfsvi's exports and metrics, and may change.

    Example:
        ```python
        outputs = tfsvi.Predictor(model, samples=32).predict(x)
        print(outputs["mean"].shape, outputs["variance"].shape)
        ```
    """

    def __init__(
        self, model: Any, *, samples: int = 64, seed: int = 0, method: str = "local"
    ) -> None:
        models = model if isinstance(model, list | tuple) and model else [model]
        snapshots = list(map(_snapshot, models))
        columns = {k: v for each in snapshots for k, v in each.inspector.memory.columns.items()}
        for each in snapshots:  # a member that was fitted on arrays follows the others' names
            each.inspector.memory.columns = columns | each.inspector.memory.columns
        _require_alike(snapshots)
        self.ensemble = Ensemble(snapshots, samples, seed, method, is_kept=True)
        # Moments refuse at once what they cannot handle.
        if method == "moments" and (signature := self.ensemble.inspector.signature):
            with contextlib.suppress(tf.errors.OpError):  # which would concern the made-up rows
                self.ensemble.summarize(signature, *map(tf.constant, signature.example(1)))
        elif self.samples == 1:
            warnings.warn(
                "`samples=1` has no spread, so the epistemic uncertainty will be 0. Take more "
                'samples, or use `method="moments"`.',
                stacklevel=2,
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Predictor":
        return copy.copy(self)  # nothing in it ever changes

    @property
    def samples(self) -> int:
        """The number of posterior samples, over all of a mixture's members."""
        return self.ensemble.samples

    @property
    def seed(self) -> int:
        """The seed of the noise."""
        return self.ensemble.seed

    @property
    def method(self) -> str:
        """`"local"`, `"weights"` or `"moments"`."""
        return self.ensemble.method

    @property
    def level(self) -> float | None:
        """The coverage that `calibrate` was asked for, if this predictor came from it."""
        return self.ensemble.level

    @tf.autograph.experimental.do_not_convert
    def __call__(self, x: Any) -> dict[str, tf.Tensor]:
        """Runs the predictor's `tf.function`, which is traced once for all batch sizes.

        Args:
            x: One batch of the network's inputs, as tensors or in any form that `fit` takes.

        Returns:
            For regression `mean`, `variance`, `epistemic_variance` and `aleatoric_variance`, each
            `[batch, outputs]`. For classification `probabilities`, `[batch, classes]`, and
            `entropy` and `mutual_information`, `[batch]`. A refined model adds `novelty`,
            `[batch]`: the share of familiar rows that are less novel. `calibrate` adds more.

        Example:
            ```python
            variance = predictor(x[:4])["variance"]
            ```
        """
        signature = self.ensemble.inspector.signature_for("x", x)
        inputs = signature.tensors("x", x)
        outputs = private_tfp.call_unchecked(self.ensemble.function(signature), inputs)
        if tf.executing_eagerly():
            self.ensemble.check(signature, {k: v.numpy() for k, v in outputs.items()}, inputs)
        return outputs

    def predict(self, x: Any, batch_size: int | None = None, verbose: int = 0) -> dict[str, Array]:
        """Gives the same outputs as NumPy arrays, for any number of rows in bounded memory.

        Args:
            x: Rows, or a `tf.data.Dataset`, a `PyDataset` or a generator of batches.
            batch_size: Rows in one run. By default it follows from the network's size.
            verbose: Shows a progress bar.

        Example:
            ```python
            stddev = np.sqrt(predictor.predict(x)["variance"])
            ```
        """
        return chunks.predict(self.ensemble, x, batch_size, verbose=verbose)

    @tf.autograph.experimental.do_not_convert
    def draws(self, x: Any) -> tf.Tensor:
        """Evaluates the network under each sample of the weights, one set for all rows.

        Args:
            x: One batch of the network's inputs.

        Returns:
            Means or probabilities, `[samples, batch, outputs]`.

        Example:
            ```python
            curves = predictor.draws(np.linspace(-3, 3, 50))
            ```
        """
        return self.ensemble.expectations(x)

    @tf.autograph.experimental.do_not_convert
    def distribution(self, x: Any) -> tfp.distributions.Distribution:
        """Gives the predictive distribution, from the same noise as the outputs.

        Args:
            x: One batch of the network's inputs.

        Returns:
            A TFP distribution of batch shape `[batch]`, so `log_prob(y)` has a value for each row.

        Example:
            ```python
            log_likelihoods = predictor.distribution(x).log_prob(y)
            ```
        """
        head = self.ensemble.head(self.ensemble.inspector.signature_for("x", x))
        return head.predictive(self.ensemble.distributions(x))

    def calibrate(self, x: Any, y: Any, level: float = 0.9) -> "Predictor":
        """Gives a copy that also outputs `lower` and `upper`, or a boolean `prediction_set`.

        By split conformal prediction, they hold a new target with probability at least `level`.
        That is an average over rows like these, for each output on its own.

        Args:
            x: Rows that training has not seen, not even for early stopping.
            y: Their targets.
            level: Needs at least `level / (1 - level)` rows, and is steady with ten times that.

        Example:
            ```python
            upper = predictor.calibrate(x_held_out, y_held_out, level=0.9).predict(x)["upper"]
            ```
        """
        calibrated, level = copy.copy(self), arguments.fraction("level", level)
        calibrated.ensemble = conformal.calibrated(self.ensemble, x, y, level)
        return calibrated


def _snapshot(model: Any) -> Snapshot:
    if not (hasattr(model, "network") and hasattr(model, "likelihood")):
        raise TypeError(
            f"`model` must have a `network` and a `likelihood`, or be a list of such. Received: "
            f"{type(model)}. Wrap the network in `tfsvi.BayesianModel`, or pass an estimator's "
            "`model_`."
        )
    inspector = Inspector(model.network, {"": model.likelihood})
    if inspector.signature:
        model.likelihood.prepare_to_predict()
    return Snapshot(inspector).refined(state_of(model).for_prediction(model))


def _require_alike(snapshots: list[Snapshot]) -> None:
    def description(snapshot: Snapshot) -> dict[str, Any]:
        signature: Any = snapshot.inspector.signature
        (head,) = snapshot.inspector.heads(signature)
        *positions, width = head.output_shape
        return {
            "inputs": signature.get_config()["inputs"],
            "columns": snapshot.inspector.memory.columns,
            "likelihood": head.family,
            "output shape": (*positions, (width or 0) // head.likelihood.outputs_per_target),
        }

    first, *others = map(description, snapshots)
    for index, other in enumerate(others, start=1):
        for aspect, value in other.items():
            if value != first[aspect]:
                raise ValueError(
                    f"`model[{index}]` has the {aspect} {value}, but `model[0]` has "
                    f"{first[aspect]}. Mix models with the same inputs, targets and kind of noise."
                )
