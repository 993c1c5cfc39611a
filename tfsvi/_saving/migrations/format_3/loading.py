"""Reads such a refinement. Importing this also registers how one predicts and is updated."""

from tfsvi._saving import records
from tfsvi._saving.migrations.format_3 import refined, update  # noqa: F401
from tfsvi._saving.migrations.format_3.kernel import Kernel
from tfsvi._saving.migrations.format_3.linearization import Linearization
from tfsvi._saving.migrations.format_3.novelty import Distance, Novelty
from tfsvi._saving.migrations.format_3.opinion import Opinion
from tfsvi._saving.migrations.format_3.readings import Stage
from tfsvi._saving.migrations.format_3.refinement import Refinement
from tfsvi._saving.migrations.format_3.term import NoisePattern, Term

_PARTS = Refinement, Stage, Term, NoisePattern, Linearization, Kernel, Novelty, Distance, Opinion


def from_bytes(content: bytes) -> Refinement:
    return records.from_bytes(content, _PARTS)
