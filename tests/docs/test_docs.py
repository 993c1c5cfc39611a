"""The snippets in the docs and the docstrings run."""

import inspect
import re
import textwrap

import keras
import matplotlib.pyplot as plt
import pytest

from tests.helpers import ROOT, public_objects
from tfsvi._training.trainer import Trainer

pytestmark = pytest.mark.slow

PAGES = sorted(
    {path.name for path in (ROOT / "docs").glob("*.md") if "```python" in path.read_text()}
    - {"index.md"}
)


def snippets(text):
    """Without those under a comment that says what else they need."""
    found = re.findall(r"(<!-- needs .*? -->\n)? *```python\n(.*?) *```", text, re.DOTALL)
    return [textwrap.dedent(code) for needs, code in found if not needs]


@pytest.fixture(scope="module")
def first_page(tmp_path_factory):
    (code,), names = snippets((ROOT / "docs/index.md").read_text()), {}
    exec(code, names)
    names["model"].save(path := tmp_path_factory.mktemp("docs") / "model.keras")
    return names, path


@pytest.fixture
def names(first_page, tmp_path, monkeypatch):
    """Those of the first page, with a model that is the test's own."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    xla_for = Trainer.xla_for  # it pays only in the estimators' long fits, which have a schedule
    monkeypatch.setattr(
        Trainer, "xla_for", lambda self, x: callable(self.model.alpha) and xla_for(self, x)
    )
    model = keras.saving.load_model(first_page[1])
    yield {**first_page[0], "model": model, "network": model.network}
    plt.close("all")


def test_the_first_page_finds_the_curve(first_page):
    assert first_page[0]["outputs"]["mean"].item() == pytest.approx(0.84, abs=0.05)


@pytest.mark.parametrize("page", PAGES)
def test_a_page(page, names):
    codes = snippets((ROOT / "docs" / page).read_text())
    assert codes
    for code in codes:
        exec(code, names)


@pytest.mark.filterwarnings("ignore:.*(layer.add_variable|is unseeded)")  # stock TFP's own
def test_the_docstrings(names, first_page):
    owners = public_objects().values()
    members = [
        each
        for owner in owners
        if inspect.isclass(owner)
        for _, each in inspect.getmembers(owner, inspect.isfunction)
    ]
    ours = [each for each in [*owners, *members] if each.__module__.startswith("tfsvi")]
    codes = dict.fromkeys(code for each in ours for code in snippets(each.__doc__ or ""))
    assert len(codes) > 40
    for code in codes:  # some train the network in another model, which outdates the refinement
        model = keras.saving.load_model(first_page[1])
        exec(code, {**names, "model": model, "network": model.network})
