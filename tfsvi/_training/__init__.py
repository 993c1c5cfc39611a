"""The loops behind `fit` and `evaluate`."""
