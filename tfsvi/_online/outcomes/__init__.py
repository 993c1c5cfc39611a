"""What the filters' shifts mean for each kind of head."""

from tfsvi._heads import CategoricalHead, Head
from tfsvi._online.outcomes.base import Experts, Lesson, Outcomes
from tfsvi._online.outcomes.classification import ClassOutcomes
from tfsvi._online.outcomes.regression import RegressionOutcomes

__all__ = ["ClassOutcomes", "Experts", "Lesson", "outcomes_of"]


def outcomes_of(head: Head) -> type[Outcomes]:
    return ClassOutcomes if isinstance(head, CategoricalHead) else RegressionOutcomes
