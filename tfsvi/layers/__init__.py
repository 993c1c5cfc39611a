"""Keras layers with a posterior over their kernel."""

from tfsvi._tables.layer import Columns
from tfsvi.layers._conv import (
    Conv1DFlipout,
    Conv1DReparameterization,
    Conv2DFlipout,
    Conv2DReparameterization,
)
from tfsvi.layers._dense import DenseFlipout, DenseLocalReparameterization, DenseReparameterization
from tfsvi.layers._wrapper import Variational

__all__ = [
    "Columns",
    "Conv1DFlipout",
    "Conv1DReparameterization",
    "Conv2DFlipout",
    "Conv2DReparameterization",
    "DenseFlipout",
    "DenseLocalReparameterization",
    "DenseReparameterization",
    "Variational",
]
