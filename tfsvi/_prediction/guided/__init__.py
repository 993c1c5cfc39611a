"""Sampling that integrates most of the noise of a stack of dense layers."""
