"""Means and variances from a model's posterior."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfsvi._compat import private_tfp
from tfsvi._data.batch import as_given
from tfsvi._heads import RegressionHead
from tfsvi._heads.quantiles import checked_levels
from tfsvi._network.inspector import Inspector, by_head_name
from tfsvi._prediction import chunks, conformal
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.costs import read_costs
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._saving.predictor import loaded_ensemble, saved_ensemble
from tfsvi._training.trainable_model import DataLike
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array
from tfsvi.model import BayesianModel

__all__ = ["Predictor"]


class Predictor:
    """A snapshot of a model's posterior, with its noise drawn once.

    Further training does not change it, and threads may share it. A row's answer repeats, and does
    not depend on the other rows of its batch. Dropout is off, and BatchNormalization uses its
    moving statistics.

    Args:
        model: A `BayesianModel`, or anything else with a `network` and a `likelihood`. A list of
            them gives the equal mixture of their posteriors. Those may differ in shape, but need
            the same inputs, order of columns, targets and family of noise.
        samples: The number of posterior samples, up to 2**20, whose noise and values for one row
            must fit in 4 GB. A mixture rounds it up to share them equally.
        seed: Fixes the noise.
        method: `"local"` draws a layer's outputs where that equals drawing its kernel, and
            `"weights"` draws whole kernels. `"moments"` passes means and variances through a dense
            network, which is approximate; `samples` and `seed` then affect only `draws`. `"auto"`
            takes moments for a regression on dense layers, unless there are over 256 samples, and
            else is `"local"`.
        quantiles: Levels from 0.001 to 0.999. A regression then also outputs `quantiles`,
            `[batch, outputs, levels]`, of a new target, and so do its exports.
        costs: For a classifier, `[actions, classes]`: what each action costs if each class is the
            true one. Asking a person is one more row. It adds `action`, the int32 row of least
            expected cost, and its `expected_cost`, each `[batch]`. A dict of rows or a DataFrame
            also names the actions, and a DataFrame's columns are matched with an estimator's
            `classes_`. With several heads, pass a dict by head.
        output_draws: Adds `draws`, `[batch, samples, outputs]`, of the mean or the probabilities.
            Each sample is one function for all rows, as Thompson sampling needs, and the other
            outputs are their moments. A file then holds the dense kernels once for each sample.

    Attributes:
        ensemble: What does the work. It is for tfsvi's exports and metrics, and may change.

    Example:
        ```python
        outputs = tfsvi.Predictor(model, samples=32).predict(x)
        print(outputs["mean"].shape, outputs["variance"].shape)
        ```
    """

    def __init__(
        self,
        model: Any,
        *,
        samples: int = 64,
        seed: int = 0,
        method: str = "auto",
        quantiles: Sequence[float] = (),
        costs: Any = None,
        output_draws: bool = False,
    ) -> None:
        arguments.choice("output_draws", output_draws, [True, False])
        models = model if isinstance(model, list | tuple) and model else [model]
        snapshots = list(map(_snapshot, models))
        columns = {k: v for each in snapshots for k, v in each.inspector.memory.columns.items()}
        for each in snapshots:  # a member that was fitted on arrays follows the others' names
            each.inspector.memory.columns = columns | each.inspector.memory.columns
        _require_alike(snapshots)
        levels = checked_levels("quantiles", quantiles)
        _require_quantiles(snapshots[0], levels)
        options: dict[str, Any] = {"quantiles": levels, "output_draws": bool(output_draws)}
        if costs is not None:
            first = snapshots[0].inspector
            heads = first.heads(snapshots[0].signature)
            options["costs"] = read_costs(costs, heads, first.memory.classes)
        self.ensemble = Ensemble(snapshots, samples, seed, method, is_kept=True, **options)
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

    def __getstate__(self) -> dict[str, Any]:
        return saved_ensemble(self.ensemble)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.ensemble = loaded_ensemble(saved)

    def __copy__(self) -> "Predictor":
        return self._with(self.ensemble)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Predictor":
        return self._with(self.ensemble)  # nothing in it ever changes

    def __getitem__(self, head: str) -> "Predictor":
        """Gives the predictor of one of several heads, whose outputs have the plain names.

        Metrics and plots take one head at a time.

        Example:
            ```python
            one_head = tfsvi.BayesianModel(network, {"price": tfsvi.likelihoods.Gaussian(0.1)})
            print(tfsvi.metrics.evaluate(tfsvi.Predictor(one_head)["price"], x_test, y_test))
            ```
        """
        signature = self.ensemble.snapshots[0].signature
        names = [each.name for each in self.ensemble.heads(signature).values() if each.name]
        if head not in names:
            raise KeyError(f"The predictor's named heads are {names}. Received: {head!r}.")
        return self._with(self.ensemble.narrowed(head))

    __iter__ = None  # or Python would iterate by `__getitem__`

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The levels of the output `quantiles`."""
        return self.ensemble.quantiles

    @property
    def costs(self) -> Any:
        """The matrix, with its columns in the model's order, or None. By name if it has heads."""
        ensemble = self.ensemble
        heads = ensemble.heads(ensemble.snapshots[0].signature)
        found = {
            heads[at].name: x["matrix"].copy() for at, x in ensemble.costs.items() if at in heads
        }
        return found.get("", found or None)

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
        """`"auto"`, `"local"`, `"weights"` or `"moments"`."""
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
            `[batch]`: the share of familiar rows that are less novel. `calibrate` and the
            options add more. With several heads each name starts with that of its head, as in
            `price_mean`.

        Example:
            ```python
            variance = predictor(x[:4])["variance"]
            ```
        """
        signature = self.ensemble.inspector.signature_for("x", x)
        inputs = signature.tensors("x", x)
        outputs = private_tfp.call_unchecked(self.ensemble.function(signature), inputs)
        if tf.executing_eagerly():
            if groups := self.ensemble.groups(signature):
                groups.require_known(inputs)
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
        return chunks.predict(
            self.ensemble, x, batch_size, refuses_new_groups=True, verbose=verbose
        )

    @tf.autograph.experimental.do_not_convert
    def draws(self, x: Any) -> Any:
        """Evaluates the network under each sample of the weights, one set for all rows.

        Args:
            x: One batch of the network's inputs.

        Returns:
            Means or probabilities, `[samples, batch, outputs]`, in a dict if there are heads.

        Example:
            ```python
            curves = predictor.draws(np.linspace(-3, 3, 50))
            ```
        """
        return self.ensemble.for_each_head(x, Ensemble.expectations)

    @tf.autograph.experimental.do_not_convert
    def distribution(self, x: Any) -> Any:
        """Gives the predictive distribution, from the same noise as the outputs.

        Args:
            x: One batch of the network's inputs.

        Returns:
            A TFP distribution of batch shape `[batch]`, so `log_prob(y)` has a value for each row.
            With several heads, a dict of them.

        Example:
            ```python
            log_likelihoods = predictor.distribution(x).log_prob(y)
            ```
        """
        return self.ensemble.for_each_head(x, Ensemble.predictive)

    def calibrate(
        self,
        x: DataLike,
        y: DataLike | None = None,
        level: float = 0.9,
        *,
        by: str | int | None = None,
        by_class: bool = False,
        jointly: bool = False,
    ) -> "Predictor":
        """Gives a copy that also outputs `lower` and `upper`, or a boolean `prediction_set`.

        By split conformal prediction, they hold a new target with probability at least `level`.
        That is an average over rows like these, for each output and each position on its own.
        Where the outputs' length is open, some targets are missing, or with `by_class`, it is one
        over their positions too. Targets of weight 0 are left out.

        Args:
            x: Rows that training has not seen, not even for early stopping. Or a finite data set
                of (x, y) batches.
            y: Their targets. For an estimator's `model_`, labels as in `classes_`.
            level: Needs at least `level / (1 - level)` rows, and is steady with ten times that.
            by: Makes the level hold for each value of one input column: a table's, or a named
                input, or a position in an array. Each value needs those rows, and at least five.
                A value that `x` lacks is later an error, but an exported file or a `tf.function`
                gives it the widest threshold of any group.
            by_class: Makes the level hold for each true class, however rare. Each needs those rows,
                or it is in every set.
            jointly: Makes it hold for all of a row's outputs at once, such as a forecast's steps.

        Example:
            ```python
            upper = predictor.calibrate(x_held_out, y_held_out, level=0.9).predict(x)["upper"]
            ```
        """
        level = arguments.fraction("level", level)
        for name, flag in (("by_class", by_class), ("jointly", jointly)):
            arguments.choice(name, flag, [True, False])
        asked = Calibration(level, by_class, jointly)
        return self._with(conformal.calibrated(self.ensemble, x, y, asked, by=by))

    def _with(self, ensemble: Ensemble) -> "Predictor":
        other = type(self).__new__(type(self))
        other.ensemble = ensemble
        return other


def _snapshot(model: Any) -> Snapshot:
    if not (hasattr(model, "network") and hasattr(model, "likelihood")):
        raise TypeError(
            f"`model` must have a `network` and a `likelihood`, or be a list of such. Received: "
            f"{type(model)}. Wrap the network in `tfsvi.BayesianModel`, or pass an estimator's "
            "`model_`."
        )
    inspector = Inspector(model.network, by_head_name(model.likelihood))
    if inspector.signature:
        inspector.prepare_to_predict()
    refinement = model.refiner.for_prediction() if isinstance(model, BayesianModel) else None
    return Snapshot(inspector).refined(refinement)


def _require_quantiles(snapshot: Snapshot, levels: tuple[float, ...]) -> None:
    heads = snapshot.inspector.heads(snapshot.signature)
    regressions = [each for each in heads if isinstance(each, RegressionHead)]
    if levels and not regressions:
        raise ValueError("`quantiles` needs a regression, but `model` classifies. Leave it out.")
    for head in regressions if levels else ():
        head.require_cdf("`quantiles`")


def _require_alike(snapshots: list[Snapshot]) -> None:
    def description(snapshot: Snapshot) -> dict[str, Any]:
        signature = snapshot.signature
        heads = snapshot.inspector.heads(signature)
        shapes = [
            (*x.output_shape[:-1], (x.output_shape[-1] or 0) // x.likelihood.outputs_per_target)
            for x in heads
        ]
        return {
            "inputs": signature.get_config()["inputs"],
            "columns": snapshot.inspector.memory.columns,
            "classes": list(snapshot.inspector.memory.classes) or None,
            "heads": [head.name for head in heads],
            "likelihood": as_given(heads, [head.family for head in heads]),
            "output shape": as_given(heads, shapes),
        }

    first, *others = map(description, snapshots)
    for index, other in enumerate(others, start=1):
        for aspect, value in other.items():
            if None not in (value, first[aspect]) and value != first[aspect]:
                raise ValueError(
                    f"`model[{index}]` has the {aspect} {value}, but `model[0]` has "
                    f"{first[aspect]}. Mix models with the same inputs, targets and kind of noise."
                )
