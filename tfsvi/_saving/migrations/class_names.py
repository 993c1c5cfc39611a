"""The old names of classes, by which pickles look for them."""

import sys

from tfsvi import model


def add_old_class_names() -> None:
    sys.modules.setdefault("tfsvi._model", model)  # where format 1 had `BayesianModel`
