"""Means and variances from a model's posterior."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp

from tfsvi import _arguments
from tfsvi._arguments import Array
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._prediction.chunks import in_chunks, predict_in_chunks
from tfsvi._prediction.snapshot import Snapshot

_VALUES_PER_CHUNK = 2**21  # in the widest tensor: 8 MB, whatever the rows and the samples
_EAGER_CHUNKS = 8  # running this many eagerly is quicker than one trace


class Predictor:
    """A snapshot of a model's posterior, with its noise drawn once.

    Further training does not change it. A row's answer repeats, and does not depend on the other
    rows of its batch. Dropout is off and BatchNormalization uses its moving statistics.

    Args:
        model: A `BayesianModel`, or anything else with a `network` and a `likelihood`.
        samples: The number of posterior samples.
        seed: Fixes the noise.
        method: `"weights"` draws whole kernels. `"local"` draws a layer's outputs where that has
            the same distribution, and so needs no copy of the kernel for each sample.
    """

    def __init__(
        self, model: Any, *, samples: int = 64, seed: int = 0, method: str = "local"
    ) -> None:
        if not (hasattr(model, "network") and hasattr(model, "likelihood")):
            raise TypeError(
                f"`model` must have a `network` and a `likelihood`. Received: {type(model)}. Wrap "
                "the network in `tfsvi.BayesianModel`."
            )
        inspector = Inspector(model.network, model.likelihood)
        inspector.likelihood._measure_noise()
        self._take(inspector, samples, seed, method)
        inspector.likelihood._warn_if_untrained()

    def _take(
        self, inspector: Inspector, samples: int, seed: int, method: str, *, balanced: bool = True
    ) -> None:
        _arguments.choice("method", method, ("local", "weights"))
        self._samples = _arguments.integer("samples", samples, minimum=1)
        self._seed = _arguments.integer("seed", seed, minimum=0)
        self._method = method
        self._inspector = inspector
        self._snapshot = Snapshot(inspector, samples=samples, seed=[seed], balanced=balanced)
        self._functions: dict[Signature, Any] = {}

    @property
    def samples(self) -> int:
        return self._samples

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def method(self) -> str:
        return self._method

    @tf.autograph.experimental.do_not_convert
    def __call__(self, x: Any) -> dict[str, tf.Tensor]:
        """Runs the predictor's `tf.function`, which is traced once for all batch sizes.

        Returns:
            For regression `mean`, `variance`, `epistemic_variance` and `aleatoric_variance`, each
            `[batch, outputs]`. For classification `probabilities`, `[batch, classes]`, and
            `entropy` and `mutual_information`, `[batch]`.
        """
        signature = self._inspector.signature_for("x", x)
        return self._function(signature)(*signature.tensors("x", x))

    def predict(self, x: Any, batch_size: int | None = None, verbose: int = 0) -> dict[str, Array]:
        """The same outputs as NumPy arrays, for any number of rows in bounded memory.

        `x` may also be a `tf.data.Dataset`, a `PyDataset` or a generator of batches.
        """
        return predict_in_chunks(self, x, batch_size=batch_size, verbose=verbose)

    @tf.autograph.experimental.do_not_convert
    def draws(self, x: Any) -> tf.Tensor:
        """Means or probabilities, `[samples, batch, outputs]`: one set of weights for all rows."""
        outputs = self._outputs(x, "weights")
        with self._snapshot.frozen():
            return self._snapshot.likelihood._expectation(outputs)

    @tf.autograph.experimental.do_not_convert
    def distribution(self, x: Any) -> tfp.distributions.Distribution:
        """The predictive distribution, from the same noise as the outputs.

        Its `log_prob(y)` has one value for each row.
        """
        outputs = self._outputs(x, self.method)
        with self._snapshot.frozen():
            likelihood = self._snapshot.likelihood
            return likelihood._distribution(likelihood._draws(outputs))

    def _summarize(self, signature: Signature, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        outputs = self._snapshot.outputs(signature, inputs, self.method)
        with self._snapshot.frozen():
            likelihood = self._snapshot.likelihood
            return likelihood._summarize(likelihood._draws(outputs))

    def _function(self, signature: Signature) -> Any:
        if signature not in self._functions:

            def predict(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
                return self._summarize(signature, inputs)

            specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in signature.specs]
            with tf.init_scope():
                function = tf.function(predict, autograph=False)
                self._functions[signature] = function.get_concrete_function(*specs)
        return self._functions[signature]

    def _chunk_rows(self, signature: Signature, inputs: Sequence[Any]) -> int:
        survey = self._inspector.survey(signature)
        return survey.rows_within(_VALUES_PER_CHUNK // self.samples, inputs, signature)

    def _outputs(self, x: Any, method: str) -> tf.Tensor:
        signature = self._inspector.signature_for("x", x)
        inputs = signature.tensors("x", x)
        if not tf.executing_eagerly():
            return self._snapshot.outputs(signature, inputs, method)
        chunks = in_chunks(inputs, self._chunk_rows(signature, inputs))
        return tf.concat([self._snapshot.outputs(signature, each, method) for each in chunks], 1)

    def _run(self, signature: Signature, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        return self._function(signature)(*inputs)


class PassingPredictor(Predictor):
    """For one use, by a model whose weights go on changing. It traces only for a large job."""

    def __init__(
        self, inspector: Inspector, *, samples: int = 64, seed: int = 0, balanced: bool = True
    ) -> None:
        self._take(inspector, samples, seed, "local", balanced=balanced)
        self._chunks_run = 0

    def _run(self, signature: Signature, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        self._chunks_run += 1
        if self._chunks_run <= _EAGER_CHUNKS:
            return self._summarize(signature, inputs)
        return super()._run(signature, inputs)
