"""Prediction from a snapshot of the posterior."""
