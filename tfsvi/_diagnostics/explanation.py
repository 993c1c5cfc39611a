"""Which columns drive a predictor's answer for a row, in the form that SHAP's plots take."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfsvi._data.batch import in_chunks
from tfsvi._diagnostics.predictors import predictor_of
from tfsvi._diagnostics.shapley import shapley_values
from tfsvi._network.input_columns import InputColumn, input_columns
from tfsvi._network.signature import Signature
from tfsvi._prediction import chunks
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._tables.kinds import Date
from tfsvi._utils import arguments
from tfsvi._utils.arguments import Array

if TYPE_CHECKING:
    import shap

_MOST_COLUMNS = 500


def explain(
    predictor: Any,
    x: Any,
    background: Any,
    output: str | None = None,
    *,
    orders: int = 200,
    seed: int = 0,
) -> "shap.Explanation":
    """Tells how much each column adds to an answer, as Shapley values. Needs the `explain` extra.

    A row's values sum to its answer, less `base_values`: the mean answer for the background rows.
    They tell what the model uses, and not what causes the target.

    Args:
        predictor: A `Predictor`, a model or an estimator.
        x: The rows to explain, as for `predict`, with up to 500 values in each.
        background: Typical rows to set them against, such as the training rows.
        output: `"mean"`, or for a classifier `"probabilities"`, by default. Or `"stddev"`,
            `"epistemic_stddev"`, `"aleatoric_stddev"`, `"novelty"`, or any other of the predictor's
            outputs that is a real number.
        orders: How many orders of the columns to try, forwards and backwards, each on one
            background row. A larger background is sampled. More take longer, and are more exact.
        seed: Fixes the orders and that sample.

    Returns:
        A `shap.Explanation` of shape `[rows, columns]`, or `[rows, columns, outputs]` for several
        targets or classes. Its `feature_names` are the table's, or else such as `x[2]`.

    Example:
        ```python
        explanation = tfsvi.explain(predictor, x_test[:2], background=x, output="stddev")
        print(explanation.feature_names, explanation.values)
        ```
    """
    orders = arguments.integer("orders", orders, minimum=1)
    random = np.random.default_rng(arguments.integer("seed", seed, minimum=0))
    ensemble = predictor_of(predictor).ensemble
    signature = ensemble.inspector.signature_for("x", x).with_columns_of("x", x, None)
    rows, typical = signature.arrays("x", x), signature.arrays("background", background)
    _require_explicable(rows, typical)
    try:
        import shap
    except ModuleNotFoundError as error:
        error.add_note("Install tfsvi with its `explain` extra.")
        raise

    outputs = _real(chunks.predict(ensemble, x))
    output = output or ("probabilities" if "probabilities" in outputs else "mean")
    if output not in outputs:
        remedy = "" if ensemble.is_refined else " Only a refined model has `novelty`."
        raise ValueError(f"`output` must be one of {list(outputs)}. Received: {output!r}.{remedy}")

    values, base = shapley_values(
        _answers(ensemble, signature, output), rows, typical, orders, random
    )
    if not np.isfinite(values).all():
        raise ValueError(
            f"The predictor has no finite {output} for `background`, or for its rows mixed with "
            "those of `x`. Pass typical rows, which it can predict."
        )
    memory, width = ensemble.inspector.memory, len(base)
    known = memory.classes, memory.target_names, memory.columns.get("y", ())
    names = next((list(each) for each in known if len(each) == width), None)
    columns, kept = input_columns(signature, rows), 0 if width == 1 else slice(None)
    data = _table([_cells(each, rows) for each in columns.values()])
    labels = [*map(str, getattr(x, "columns", ()))]  # a model keeps no name for a lone column
    return shap.Explanation(
        values[..., kept],
        np.tile(base, (len(values), 1))[:, kept],
        data,
        _quoted(data),
        feature_names=labels if len(labels) == len(columns) == 1 else list(columns),
        output_names=names if width > 1 else None,
    )


def _require_explicable(rows: Sequence[Array], background: Sequence[Array]) -> None:
    shapes, others = ([each.shape[1:] for each in inputs] for inputs in (rows, background))
    if (width := sum(map(math.prod, shapes))) > _MOST_COLUMNS:
        raise ValueError(
            f"`x` has {width:,} values in a row, but `explain` takes at most {_MOST_COLUMNS}: it "
            "predicts hundreds of rows for each. For images, pass a function of the predictor "
            "to `shap.Explainer`, with a `shap.maskers.Image`."
        )
    if shapes != others:
        raise ValueError(
            f"`background` has rows of shape {others}, but `x` has {shapes}. Pad them alike."
        )


def _answers(ensemble: Ensemble, signature: Signature, output: str) -> Callable[..., Array]:
    """A function from checked inputs to one output, `[rows, n]`."""
    summarize, name = ensemble.function(signature), re.sub("stddev$", "variance", output)

    def run(*inputs: tf.Tensor) -> tf.Tensor:
        return summarize(*inputs)[name]

    is_skewed = any(each.is_skewed for each in ensemble.heads(signature).values())
    if ensemble.quantiles or (ensemble.level and is_skewed):  # a graph drops their slow search
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in signature.specs]
        run = tf.function(run, specs, autograph=False)

    def answers(inputs: list[Array]) -> Array:
        parts = in_chunks(inputs, ensemble.chunk_rows(signature, inputs))
        found = np.concatenate([run(*map(tf.constant, each)) for each in parts], dtype=float)
        return _real({name: found})[output]

    return answers


def _real(summary: dict[str, Any]) -> dict[str, Array]:
    """The outputs that are real numbers, `[rows, n]`, with the root of each variance."""
    found = {}
    for name, tensor in summary.items():
        if (values := np.asarray(tensor)).dtype.kind != "f":
            continue
        if name.endswith("probabilities") and values.shape[2:] == (2,):
            values = values[..., 1]  # that each of several labels is on
        found[name] = values.reshape(len(values), -1)
        if name.endswith("variance"):
            found[name.removesuffix("variance") + "stddev"] = np.sqrt(found[name])
    return found


def _cells(column: InputColumn, rows: Sequence[Array]) -> list[Any]:
    """As NumPy's floats, which SHAP rounds, or as text."""
    if (values := column.of(rows)).dtype.kind != "O":
        return list(values.astype(float))
    midnight = "T00:00:00" if isinstance(column.kind, Date) else ""
    texts = (each.decode() if isinstance(each, bytes) else each for each in values)
    return [each.removesuffix(midnight) for each in texts]


def _table(columns: list[list[Any]]) -> Array:
    has_text = any(isinstance(cell, str) for column in columns for cell in column)
    return np.array(columns, object if has_text else float).T


def _quoted(table: Array) -> Array | None:
    """For the plots' labels. SHAP's bar plot would drop the zeros that end a date or a postcode."""
    quote = np.frompyfunc(lambda cell: f"'{cell}'" if isinstance(cell, str) else cell, 1, 1)
    return quote(table) if table.dtype.kind == "O" else None
