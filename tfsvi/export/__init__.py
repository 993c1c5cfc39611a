"""Writes a predictor, sampling included, as a SavedModel or a TFLite file."""

# `_saved_model.py` and `_tflite.py` take the same steps:
#   refuse what no file can hold   _exportable
#   trace the predictor            _graph
#   for TFLite, convert and edit   _converter, _quantizers/, both on a _flatbuffer
#   describe the file              _describing, and for TFLite _draft
#   make it fit `max_bytes`        _budget/
#   run it                         _litert, _micro
#   judge its answers              _comparison, _head_outputs
#   report                         _report, _obstacles

from tfsvi.export._c_array import c_array
from tfsvi.export._report import Report
from tfsvi.export._saved_model import saved_model
from tfsvi.export._tflite import tflite

__all__ = ["Report", "c_array", "saved_model", "tflite"]
