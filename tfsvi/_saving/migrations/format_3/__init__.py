"""Predicts with, and updates, the refinements that tfsvi 0.2.0 saved. Nothing makes one any more.

They are a linearised network plus a sparse Gaussian process, whose inducing points are training
rows. So they are never exported, and can run in float64. The names of the classes and their fields
are the saved format, and the constants are part of the answers, so nothing here may be retuned.
"""

from tfsvi._saving import records
from tfsvi._saving.migrations.format_3 import refined, term, update  # noqa: F401 (which register)
from tfsvi._saving.migrations.format_3.refinement import Distance, Novelty, Refinement, Stage

_TERMS = term.Term, term.NoisePattern, term.Linearization, term.Kernel, term.Opinion


def from_bytes(content: bytes) -> Refinement:
    return records.from_bytes(content, [Refinement, Stage, Novelty, Distance, *_TERMS])
