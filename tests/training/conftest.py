import pytest

from tests.helpers import compiled
from tests.training.fits import _without_grappler, grappler, reusable  # noqa: F401
from tfsvi._training.compiled_loop import CompiledLoop


@pytest.fixture(scope="session")
def plain(reusable):  # noqa: F811
    """Gives `compiled()`, as new."""
    return reusable(compiled())


@pytest.fixture(scope="session")
def steered(reusable):  # noqa: F811
    """Gives `compiled(alpha="auto")`, as new."""
    return reusable(compiled(alpha="auto"))


@pytest.fixture
def block_sizes(monkeypatch):
    """The number of batches in each call of the compiled loop."""
    sizes, call = [], CompiledLoop.__call__

    def spy(self, block, *others):
        sizes.append(block.batches)
        return call(self, block, *others)

    monkeypatch.setattr(CompiledLoop, "__call__", spy)
    return sizes
