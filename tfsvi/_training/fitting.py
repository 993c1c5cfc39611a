"""Keras' training methods, on tfsvi's objective and loop."""

import functools
import numbers
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi import _arguments, _precision, _private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._network.output_range import output_range
from tfsvi._strategies import scope_of
from tfsvi._streams import is_stream
from tfsvi._training import loop, replicas
from tfsvi._training.data import Pace
from tfsvi._training.sources import VALIDATION_NAMES, ArraySource, Source, source_of
from tfsvi._training.trainer import Trainer, standard


class VariationalTraining(keras.Model):
    """The part of `BayesianModel` that trains. Arguments not described are as in Keras."""

    _inspector: Inspector
    _trainer: Trainer

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        *,
        draws_per_step: int = 1,
    ) -> None:
        """Chooses the optimizer and the metrics. The likelihood is the loss.

        `jit_compile="auto"` uses XLA wherever the model allows it; on a CPU too, unless the network
        convolves.

        Args:
            draws_per_step: A step averages the data loss over this many draws of the weights. That
                divides the variance which they add to the gradient, for as many passes.
        """
        if loss is not None or loss_weights is not None:
            raise ValueError(
                f"`loss` cannot be set: the likelihood is the loss. Received: "
                f"{loss or loss_weights!r}. Leave it out, and choose one of `tfsvi.likelihoods`."
            )
        draws = _arguments.integer("draws_per_step", draws_per_step, minimum=1)
        steps = _arguments.integer("steps_per_execution", steps_per_execution, minimum=1)
        trainer, network = self._trainer, self._inspector.network
        with scope_of(trainer.strategy):
            if auto_scale_loss:
                optimizer = _precision.with_loss_scaling(optimizer, network)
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
        if self.optimizer is not None:
            updater, *_ = _private_keras.inner_optimizers(self.optimizer) or [self.optimizer]
            trainer.objective.accumulate_over(updater.gradient_accumulation_steps or 1)
        trainer.forget()

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config and {
            **config,
            "jit_compile": self._trainer.xla,
            "auto_scale_loss": False,  # the optimizer has its wrapper, if it was to get one
            "draws_per_step": self._trainer.objective.draws,
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self._trainer.build_optimizer()

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        num_examples: int | None = None,
    ) -> keras.callbacks.History:
        """Minimises `data_loss + alpha * kl / N`, and logs each of those terms.

        Args:
            num_examples: N, the number of distinct training rows. It is counted unless `x` is
                endless or a generator.
        """
        self._require_compiled("fit")
        first_epoch = _arguments.integer("initial_epoch", initial_epoch, minimum=0)
        epochs = _arguments.integer("epochs", epochs, minimum=0)
        if isinstance(validation_freq, numbers.Number):
            validation_freq = _arguments.integer("validation_freq", validation_freq, minimum=1)
        source = source_of(
            self._inspector,
            (x, y, sample_weight),
            batch_size=batch_size,
            steps=steps_per_epoch,
            steps_name="steps_per_epoch",
            shuffle=bool(shuffle),
            class_weight=class_weight,
        )
        validation: Source | None = None
        if validation_data is not None:
            size = validation_batch_size or batch_size
            validation = self._validation_source(
                validation_data, size, validation_steps, source.columns
            )
        elif validation_split:
            if not isinstance(source, ArraySource):
                raise ValueError(
                    f"`validation_split` needs arrays. Received: {type(x).__name__}. Split the "
                    "data set yourself, and pass `validation_data`."
                )
            source, validation = source.split(
                validation_split, validation_batch_size, validation_steps
            )
        self._prepare_to_train(source, num_examples, max(epochs - first_epoch, 0))
        callbacks = loop.callback_list(
            callbacks, self, verbose, add_history=True, epochs=epochs, steps=source.steps
        )
        loop.fit(
            self._trainer,
            source,
            validation,
            callbacks,
            range(first_epoch, epochs),
            validation_freq,
        )
        return self.history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """The data loss without KL, and the metrics, under noise that is the same every time."""
        self._require_compiled("evaluate")
        data = (x, y, sample_weight)
        source = source_of(
            self._inspector, data, batch_size=batch_size, steps=steps, steps_name="steps"
        )
        self._finish_building()
        self._trainer.prepare()
        callbacks = loop.callback_list(callbacks, self, verbose, epochs=1, steps=source.steps)
        return _report(loop.evaluate(self._trainer, source, callbacks), return_dict)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        return_dict: bool = False,
        *,
        num_examples: int | None = None,
    ) -> Any:
        """One step. `num_examples` is N; without it, the last N that the model was given holds."""
        self._require_compiled("train_on_batch")
        if num_examples is None:
            num_examples = self._require_num_examples()
        source = source_of(
            self._inspector,
            (x, y, sample_weight),
            batch_size=2**31,
            steps=None,
            steps_name="steps",
            class_weight=class_weight,
        )
        self._prepare_to_train(source, num_examples, epochs=1, is_one_batch=True)
        self._trainer.reset_metrics()
        trainer = self._trainer
        (block,) = trainer.cluster.checked(source.evaluation_blocks(Pace(1)), trainer.settings)
        logs = trainer.runner(source.signature, block, training=True)(block, 0)
        loop.require_finite(logs, "in this step")
        return _report(logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        return self.evaluate(x, y, 2**31, 0, sample_weight, return_dict=return_dict)

    @standard
    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        self._require_num_examples()
        return self._trainer.train(*self._unpack(data)) | self._trainer.metric_results()

    @standard
    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        return self._trainer.test(*self._unpack(data)) | self._trainer.metric_results()

    def _unpack(self, data: Any) -> tuple[Any, Any, Any, Any]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        signature = self._inspector.signature_for("x", x)
        return signature, signature.tensors("x", x), y, weights

    def _validation_source(
        self, data: Any, batch_size: int | None, steps: int | None, columns: Any
    ) -> Source:
        if not is_stream(data) and not (isinstance(data, list | tuple) and len(data) in (2, 3)):
            raise ValueError(
                "`validation_data` must be (x, y), (x, y, sample_weight) or a data set. Received "
                f"a {type(data).__name__}."
            )
        return source_of(
            self._inspector,
            keras.utils.unpack_x_y_sample_weight((data,) if is_stream(data) else tuple(data)),
            batch_size=batch_size,
            steps=steps,
            steps_name="validation_steps",
            names=VALIDATION_NAMES,
            columns=columns,
        )

    def _prepare_to_train(
        self, source: Source, num_examples: int | None, epochs: int, is_one_batch: bool = False
    ) -> None:
        objective = self._trainer.objective
        rows = source.count(_arguments.optional_integer("num_examples", num_examples, minimum=1))
        if not any(np.any(batch[-1]) for batch in source.preview()):
            raise ValueError("`sample_weight` is 0 for every row. Give some row a weight above 0.")
        self._finish_building()
        self._trainer.prepare()
        if self.optimizer is None or not self.trainable_weights:
            raise ValueError(
                "There is nothing to train: the model needs an optimizer and a trainable weight. "
                "Pass `optimizer` to `compile`, and leave a layer trainable."
            )
        objective.check_schedule(steps_ahead=max(epochs * (source.steps or 1) - 1, 0))
        *inputs, _, _ = next(source.preview())
        reach = functools.partial(output_range, self.network, source.signature, inputs)
        targets = loop.weighted_targets(source.preview())
        self._inspector.likelihood._adapt(targets, rows, reach, is_one_batch=is_one_batch)
        self._inspector.columns = source.columns | self._inspector.columns
        objective.set_num_examples(rows)
        self._trainer.build_optimizer()

    def _require_compiled(self, method: str) -> None:
        if not self.compiled:
            raise ValueError(f"Call `model.compile(optimizer=...)` before `model.{method}`.")

    def _require_num_examples(self) -> int:
        if (rows := self._trainer.objective.num_examples) is None:
            raise ValueError(
                "The KL term is divided by the number of training rows, which one batch does not "
                "tell. Call `train_on_batch(x, y, num_examples=N)`, or `fit`."
            )
        return rows

    def _finish_building(self) -> None:
        raise NotImplementedError


def _report(logs: dict[str, Any], as_dict: bool) -> Any:
    if as_dict:
        return logs
    values = [value for name, value in logs.items() if name not in ("data_loss", "kl", "alpha")]
    return values[0] if len(values) == 1 else values
