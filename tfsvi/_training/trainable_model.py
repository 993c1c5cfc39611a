"""Keras' training methods, on tfsvi's objective and loop."""

import itertools
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import keras
import tensorflow as tf
from keras.optimizers import LossScaleOptimizer
from numpy.typing import ArrayLike

from tfsvi._compat import private_keras
from tfsvi._data.batch import Batch, by_head
from tfsvi._data.blocks import BlockSizer
from tfsvi._data.held_out import NO_ROWS
from tfsvi._data.sample import Sample, sample_of
from tfsvi._data.sources import ArrayData, Batching, Data, read_data
from tfsvi._data.streams import is_stream
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._refinement.fitting.refiner import Refiner
from tfsvi._saving import migrations
from tfsvi._saving.state import ModelState
from tfsvi._training import epochs as run
from tfsvi._training.compiled_loop import Plan
from tfsvi._training.distributed import replicas
from tfsvi._training.objective import Objective
from tfsvi._training.preparation import training_on
from tfsvi._training.trainer import Trainer, is_standard, standard
from tfsvi._utils import arguments
from tfsvi._utils.strategies import scope_of
from tfsvi.layers._base import variational_layers

# Arrays or tables, alone or by name, or a source of batches.
DataLike: TypeAlias = ArrayLike | Mapping[str, Any] | Iterable[Any] | keras.utils.PyDataset
Callbacks: TypeAlias = Sequence[keras.callbacks.Callback] | keras.callbacks.CallbackList | None
Metrics: TypeAlias = Sequence[Any] | Mapping[str, Any] | None
Verbosity: TypeAlias = int | Literal["auto"]

_ALL_ROWS = 2**31
_LIGHT = 0.1  # a mean weight that is more likely a share than a count
_VALIDATION_NAMES = ("validation_data[0]", "validation_data[1]", "validation_data[2]")


class TrainableModel(keras.Model):
    """The part of `BayesianModel` that trains. Arguments not described are as in Keras.

    `state`, `refiner` and `load_state` are for tfsvi's own use, and may change.
    """

    def __init__(self, inspector: Inspector, refines: bool, **kwargs: Any) -> None:
        # Under a mixed policy of its own, it would round the likelihood's variables.
        super().__init__(**{**kwargs, "autocast": False, "dtype": "float32"})
        step = self.add_weight(
            name="step", shape=(), dtype="int64", initializer="zeros", trainable=False
        )
        self.state = ModelState(inspector.memory)
        self._inspector = inspector
        self._trainer = Trainer(self, Objective(inspector, step), self.state)
        self.refiner = Refiner(self._trainer, is_wanted=refines)

    def load_state(self, state: ModelState) -> None:
        before = self.state.copy()
        self.state.assign(state)
        self._trainer.steering.after_loading(before)
        self.refiner.after_loading(before)

    def compile(
        self,
        optimizer: keras.Optimizer | str | None = "rmsprop",
        loss: None = None,
        loss_weights: None = None,
        metrics: Metrics = None,
        weighted_metrics: Metrics = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        *,
        draws_per_step: int = 1,
    ) -> None:
        """Chooses the optimizer and the metrics. The likelihood is the loss.

        `jit_compile="auto"` uses XLA once a fit is long enough to repay the compiling; on a CPU
        too, unless the network convolves or recurs. Other arguments are as in Keras, and `loss`
        must be left out. Under float16 the optimizer is wrapped in a `LossScaleOptimizer`, unless
        `auto_scale_loss=False`. Weight decay leaves out the posterior's scales and the noise.

        Args:
            draws_per_step: A step averages the data loss over this many draws of the weights. That
                divides the variance which they add to the gradient, for as many passes.

        Example:
            ```python
            model.compile(keras.optimizers.Adam(0.003), metrics=["mae"])
            ```
        """
        if loss is not None or loss_weights is not None:
            raise ValueError(
                f"`loss` cannot be set: the likelihood is the loss. Received: "
                f"{loss or loss_weights!r}. Leave it out, and choose one of `tfsvi.likelihoods`."
            )
        draws = arguments.integer("draws_per_step", draws_per_step, minimum=1)
        steps = arguments.integer("steps_per_execution", steps_per_execution, minimum=1)
        trainer, network = self._trainer, self._inspector.network
        # Keras would ask only the model itself whether it computes in float16.
        dtypes = [layer.compute_dtype for layer in private_keras.all_layers(network)]
        with scope_of(trainer.strategy):
            optimizer = keras.optimizers.get(optimizer)
            is_bare = optimizer is not None and not isinstance(optimizer, LossScaleOptimizer)
            if auto_scale_loss and is_bare and "float16" in dtypes:
                optimizer = LossScaleOptimizer(optimizer, name="loss_scale_optimizer")
            super().compile(
                optimizer=optimizer,
                metrics=metrics,
                weighted_metrics=weighted_metrics,
                run_eagerly=run_eagerly,
                steps_per_execution=steps,
                jit_compile=False if trainer.is_replicated else jit_compile,  # Keras would warn
            )
        if trainer.is_replicated:
            replicas.keep_local([self.metrics, metrics, weighted_metrics])
        trainer.xla, trainer.objective.draws = jit_compile, draws
        trainer.has_plain_metrics = bool(metrics)
        if self.optimizer is not None:
            updater, *_ = private_keras.inner_optimizers(self.optimizer) or [self.optimizer]
            trainer.objective.accumulate_over(updater.gradient_accumulation_steps or 1)
        trainer.loops.clear()

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config and {
            **migrations.versioned(config),
            "jit_compile": self._trainer.xla,
            "auto_scale_loss": False,  # the optimizer has its wrapper, if it was to get one
            "draws_per_step": self._trainer.objective.draws,
            "is_optimizer_built": self.optimizer is not None and self.optimizer.built,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        options = keras.saving.deserialize_keras_object(migrations.upgraded("compile", config))
        is_optimizer_built = options.pop("is_optimizer_built")
        self.compile(**options)
        if self.built and self.optimizer is not None and is_optimizer_built:
            self._trainer.build_optimizer()

    def fit(
        self,
        x: DataLike | None = None,
        y: DataLike | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbosity = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: DataLike | None = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: DataLike | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        num_examples: int | None = None,
        groups: DataLike | None = None,
        noise_stddev: DataLike | None = None,
    ) -> keras.callbacks.History:
        """Minimises `data_loss + alpha * kl / N`, and logs each of those terms.

        Callbacks may monitor `val_loss` as `val_data_loss` too. A loss that is not finite raises,
        unless `TerminateOnNaN` is among them.

        Args:
            x: The network's inputs, `[rows, ...]`: arrays, lists, a DataFrame or a dict of those.
                Or a `tf.data.Dataset`, a `PyDataset` or a generator of (x, y) batches.
            y: The targets, `[rows]` or `[rows, targets]`, or a dict of them by head. Those that a
                NumPy masked array masks are missing, as is a NaN whose weight is 0.
            sample_weight: How many rows each counts as, `[rows]`. It may have one for each target,
                in the shape of `y`, and may be a dict by head.
            num_examples: N, the number of distinct training rows. It is counted, after
                `validation_split` and without weights, unless `x` is endless or a generator.
            groups: Any hashable label for each row, such as its patient, if new rows will come from
                new groups. Whole groups are then held out. A data set must keep its order.
            noise_stddev: The known standard deviation of each target's error, in its units, in any
                shape of `sample_weight`. Its variance adds to the likelihood's own, so predictions
                are of a target without that error. It is a fourth part of `validation_data` too.
                The other arguments are as in Keras.

        Example:
            ```python
            history = model.fit(x, y, epochs=5, validation_split=0.1, verbose=0)
            ```
        """
        self._require_compiled("fit")
        first_epoch = arguments.integer("initial_epoch", initial_epoch, minimum=0)
        epochs = arguments.integer("epochs", epochs, minimum=0)
        if (most := keras.config.max_epochs()) and most < epochs:
            warnings.warn(f"`keras.config.max_epochs` limits the epochs to {most}.", stacklevel=2)
            epochs = most
        if isinstance(validation_freq, numbers.Number):
            validation_freq = arguments.integer("validation_freq", validation_freq, minimum=1)
        options = {"shuffle": bool(shuffle), "class_weight": class_weight}
        batching = self._batching(batch_size, steps_per_epoch, "steps_per_epoch", **options)
        size = validation_batch_size or batch_size
        by_row: dict[str, Any] = {"groups": groups, "noise_stddev": noise_stddev}
        data, validation = self._with_validation(
            read_data(self._inspector, (x, y, sample_weight), batching, **by_row),
            validation_data,
            validation_split,
            self._batching(size, validation_steps, "validation_steps", _VALIDATION_NAMES),
        )
        data, validation = data.limited(), validation and validation.limited()
        to_run, trainer = range(first_epoch, epochs), self._trainer
        if trainer.steering.is_on:
            data.read_ahead()
        rows = self._checked_count(data, num_examples, epochs=len(to_run))
        uses_weights = is_standard(self.train_step)
        split = trainer.steering.split(data, validation, rows, uses_weights=uses_weights)
        hooks = run.callback_list(
            trainer, callbacks, verbose, add_history=True, epochs=epochs, steps=data.steps
        )
        will_save = any(isinstance(each, run.SAVERS) for each in hooks.callbacks)
        restores = any(getattr(each, "restore_best_weights", False) for each in hooks.callbacks)

        def sample() -> Sample:
            return sample_of(data, split.fresh() if split else NO_ROWS, validation)

        with (
            self.refiner.during_fit(data.signature, sample, will_save=will_save),
            training_on(trainer, data, rows, split) as trained,
        ):
            trainer.health_check.before_fit()
            run.fit(trainer, trained, validation, hooks, to_run, validation_freq)
            if trainer.steering.finish(may_restore=not restores):
                self.refiner.save_again()
        if not trainer.steering.is_on:
            self._warn_of_bad_fit(trained)
        return self.history

    def evaluate(
        self,
        x: DataLike | None = None,
        y: DataLike | None = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: DataLike | None = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
        *,
        noise_stddev: DataLike | None = None,
    ) -> Any:
        """Gives the data loss without KL, and the metrics, under noise that never changes.

        The arguments are as for `fit`.

        Example:
            ```python
            loss = model.evaluate(x_test, y_test, verbose=0)
            ```
        """
        self._require_compiled("evaluate")
        parts, batching = (x, y, sample_weight), self._batching(batch_size, steps)
        data = read_data(self._inspector, parts, batching, noise_stddev=noise_stddev).limited()
        self._finish_building()
        self._trainer.prepare()
        callbacks = run.callback_list(self._trainer, callbacks, verbose, epochs=1, steps=data.steps)
        logs = run.Evaluation(self._trainer, data, callbacks, passes=1).once()
        return _report(logs, as_dict=return_dict)

    def train_on_batch(
        self,
        x: DataLike,
        y: DataLike | None = None,
        sample_weight: DataLike | None = None,
        class_weight: dict[int, float] | None = None,
        return_dict: bool = False,
        *,
        num_examples: int | None = None,
        noise_stddev: DataLike | None = None,
    ) -> Any:
        """Takes one step. The arguments are as for `fit`.

        `alpha="auto"` stays at what a `fit` has reached, or at 1 if none has.

        Args:
            num_examples: N. Without it, the last N that the model was given holds.

        Example:
            ```python
            loss = model.train_on_batch(x[:32], y[:32], num_examples=len(x))
            model.refine(x, y)  # after the last step, since only `fit` does that by itself
            ```
        """
        self._require_compiled("train_on_batch")
        trainer, rows = self._trainer, self._require_num_examples(num_examples)
        batching = self._batching(_ALL_ROWS, class_weight=class_weight)
        data = read_data(
            self._inspector, (x, y, sample_weight), batching, noise_stddev=noise_stddev
        )
        with training_on(trainer, data, self._checked_count(data, rows), None, is_one_batch=True):
            trainer.reset_metrics()
            blocks = data.evaluation_blocks(BlockSizer(1))
            (block,) = trainer.cluster.checked(blocks, trainer.settings)
            logs = trainer.loop(data.signature, block, training=True)(
                block, 0, Plan(passes=1, steps=1)
            )
        run.require_finite(logs, "in this step")
        return _report(logs, as_dict=return_dict)

    def test_on_batch(
        self,
        x: DataLike,
        y: DataLike | None = None,
        sample_weight: DataLike | None = None,
        return_dict: bool = False,
    ) -> Any:
        """`evaluate` on one batch."""
        return self.evaluate(x, y, _ALL_ROWS, 0, sample_weight, return_dict=return_dict)

    @standard
    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        self._require_num_examples(None)
        return self._trainer.steps.train(*self._unpack(data)) | self._trainer.steps.metric_results()

    @standard
    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self._trainer.steps.test(*self._unpack(data)) | self._trainer.steps.metric_results()

    def _batching(self, *args: Any, **kwargs: Any) -> Batching:
        kwargs["has_plain_metrics"] = self._trainer.has_plain_metrics
        return Batching(*args, **kwargs)

    def _unpack(self, data: Any) -> tuple[Signature, Batch]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        signature = self._inspector.signature_for("x", x)
        heads = self._inspector.heads(signature)
        weights = by_head("sample_weight", heads, weights, may_share=True)
        return signature, Batch(signature.tensors("x", x), by_head("y", heads, y), weights)

    def _with_validation(self, data: Data, given: Any, split: float, batching: Batching) -> Any:
        """The rows to train on, and those to validate on or None."""
        if given is not None:
            is_arrays = isinstance(given, list | tuple) and len(given) in (2, 3, 4)
            if not (is_arrays or is_stream(given)):
                raise ValueError(
                    "`validation_data` must be (x, y), (x, y, sample_weight), (x, y, "
                    "sample_weight, noise_stddev) or a data set. "
                    f"Received a {type(given).__name__}."
                )
            x, y, weights, noise = [*(given if is_arrays else [given]), None, None, None][:4]
            parts = x, y, weights
            return data, read_data(self._inspector, parts, batching, like=data, noise_stddev=noise)
        if not split:
            return data, None
        if not isinstance(data, ArrayData):
            raise ValueError(
                "`validation_split` needs arrays. Received a data set. Split it yourself, and pass "
                "`validation_data`."
            )
        return data.split(split, batching)

    def _checked_count(self, data: Data, num_examples: int | None, epochs: int = 1) -> int:
        """Makes the last checks, and gives N."""
        rows = data.count(arguments.optional_integer("num_examples", num_examples, minimum=1))
        data.check_groups()
        _check_weights(data)
        self._finish_building()
        self._trainer.prepare()
        if self.optimizer is None or not self.trainable_weights:
            raise ValueError(
                "There is nothing to train: the model needs an optimizer and a trainable weight. "
                "Pass `optimizer` to `compile`, and leave a layer trainable."
            )
        self._trainer.objective.check_schedule(steps_ahead=max(epochs * (data.steps or 1) - 1, 0))
        return rows

    def _warn_of_bad_fit(self, data: Data) -> None:
        try:
            finding = self._trainer.health_check.finding(data)
        except (ValueError, tf.errors.ResourceExhaustedError) as error:  # the fit must be kept
            finding = f"`fit` has trained the model, but could not check it. {error}"
        if finding:
            warnings.warn(finding, stacklevel=3)

    def _require_compiled(self, method: str) -> None:
        if not self.compiled:
            raise ValueError(f"Call `model.compile(optimizer=...)` before `model.{method}`.")

    def _require_num_examples(self, given: int | None) -> int:
        if (rows := self._trainer.objective.num_examples if given is None else given) is None:
            raise ValueError(
                "The KL term is divided by the number of training rows, which one batch does not "
                "tell. Call `train_on_batch(x, y, num_examples=N)`, or `fit`."
            )
        return rows

    def _finish_building(self) -> None:
        self._refuse_second_kl()
        for layer in variational_layers(self._inspector.network):
            if (dtype := layer.variable_dtype) in ("float16", "bfloat16"):
                raise ValueError(
                    f"Layer '{layer.name}' has `dtype='{dtype}'`, which is too coarse for a "
                    f"posterior and its KL. Use 'mixed_{dtype}', which keeps the variables in "
                    "float32."
                )
        self.built = True

    def _refuse_second_kl(self) -> None:
        for layer in self._inspector.layers:
            if layer.kl_weight:
                raise ValueError(
                    f"Layer '{layer.name}' has `kl_weight={layer.kl_weight}`, and a BayesianModel "
                    "adds the KL itself, so it would count twice. Remove `kl_weight`, and use "
                    "`alpha` to weigh the KL."
                )


def _check_weights(data: Data) -> None:
    batches = itertools.chain([data.first], data.preview())
    if (first := next((each for each in batches if each.counts().any()), None)) is None:
        raise ValueError("`sample_weight` is 0 for every row. Give some row a weight above 0.")
    typical = max(each[each > 0].mean() for each in first.weights if each.any())
    if typical < _LIGHT:
        warnings.warn(
            f"The rows' weights are about {typical:.2g}. A weight counts as that many rows, so the "
            "model will be as unsure as with hardly any data. If only their ratios are meant, "
            "divide them by their mean.",
            stacklevel=4,
        )


def _report(logs: dict[str, Any], *, as_dict: bool) -> Any:
    if as_dict:
        return logs
    values = [value for name, value in logs.items() if name not in ("data_loss", "kl", "alpha")]
    return values[0] if len(values) == 1 else values
