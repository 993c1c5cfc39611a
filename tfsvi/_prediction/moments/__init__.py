"""Prediction without sampling: means and variances pass through the network instead."""
