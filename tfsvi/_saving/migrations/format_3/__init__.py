"""Predicts with, and updates, the refinements that tfsvi 0.2.0 saved. Nothing makes one any more.

They are a linearised network plus a sparse Gaussian process, whose inducing points are training
rows. So they are never exported, and can run in float64. The names of the classes and their fields
are the saved format, and the constants are part of the answers, so nothing here may be retuned.
"""
