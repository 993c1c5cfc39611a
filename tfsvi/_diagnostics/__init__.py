"""The parts of `metrics.diagnose`."""
