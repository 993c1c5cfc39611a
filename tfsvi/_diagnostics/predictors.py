"""What metrics, plots and explanations take for a predictor."""

from typing import Any

from tfsvi.predictor import Predictor


def predictor_of(given: Any) -> Predictor:
    """From a predictor, a model, a list of models, or a scikit-learn estimator of tfsvi's."""
    if isinstance(given, Predictor):
        return given
    if hasattr(given, "replay"):  # whose module imports this one
        raise TypeError(
            "This needs a `Predictor`. Received an `OnlinePredictor`, whose answers depend on a "
            "state. Pass the predictor that it was made from, or score the outputs of its `replay`."
        )
    return Predictor(given.model_ if hasattr(type(given), "model_") else given)
