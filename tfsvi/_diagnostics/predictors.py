"""What metrics, plots and explanations take for a predictor."""

from typing import Any

from tfsvi.predictor import Predictor


def predictor_of(given: Any) -> Predictor:
    """From a predictor, a model, a list of models, or a scikit-learn estimator of tfsvi's."""
    if isinstance(given, Predictor):
        return given
    return Predictor(given.model_ if hasattr(type(given), "model_") else given)
