"""An earlier name, which only `_tables/fitted.py` uses."""

from tfsvi._refinement.fitting.extraction import FeatureExtractor as Reader

__all__ = ["Reader"]
