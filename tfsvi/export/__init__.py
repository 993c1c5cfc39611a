"""Writes a predictor, sampling included, as a SavedModel or a TFLite file."""

from tfsvi.export._c_array import c_array
from tfsvi.export._report import Report
from tfsvi.export._saved_model import saved_model
from tfsvi.export._tflite import tflite

__all__ = ["Report", "c_array", "saved_model", "tflite"]
