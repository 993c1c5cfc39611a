"""Keras layers with a posterior over their kernel."""

from tfsvi.layers._dense import DenseFlipout, DenseLocalReparameterization, DenseReparameterization

__all__ = ["DenseFlipout", "DenseLocalReparameterization", "DenseReparameterization"]
