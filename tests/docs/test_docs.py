"""The snippets in the manual and the docstrings run."""

import inspect
import re

import keras
import pytest

from tests.docs.snippets import snippets, snippets_of
from tests.helpers import ROOT, public_objects

# The first page is the fixture below, and the tutorial runs as `examples/demo.py`.
PAGES = sorted(
    {path.name for path in (ROOT / "docs").glob("*.md") if snippets_of(path)}
    - {"index.md", "tutorial.md"}
)


class FirstPage:
    """What the code of `docs/index.md` leaves, from which all other snippets start."""

    def __init__(self, folder):
        (code,) = snippets_of("docs/index.md")
        self.names, self.path = {}, folder / "model.keras"
        keras.utils.set_random_seed(0)
        exec(code, self.names)
        self.names["model"].save(self.path)

    def run(self, code):
        """Code that could change the model gets a copy of its own."""
        names = dict(self.names)
        if re.search(r"\b(model|network)\b", code):
            model = keras.saving.load_model(self.path)
            names |= {"model": model, "network": model.network}
        exec(code, names)


@pytest.fixture(scope="module")
def first_page(tmp_path_factory):
    return FirstPage(tmp_path_factory.mktemp("docs"))


@pytest.mark.slow
def test_the_first_page_finds_the_curve(first_page):
    assert first_page.names["outputs"]["mean"].item() == pytest.approx(0.84, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_a_page(page, first_page):
    first_page.run("\n".join(snippets_of(f"docs/{page}")))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(layer.add_variable|is unseeded)")  # stock TFP's own
def test_the_docstrings(first_page):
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
    for code in codes:
        first_page.run(code)


def test_the_tutorials_code_is_the_demos_in_the_same_order():
    tutorial = "".join(snippets_of("docs/tutorial.md")).splitlines()
    rest_of_demo = iter((ROOT / "examples/demo.py").read_text().splitlines())
    assert len(tutorial) > 30
    for line in filter(None, tutorial):
        assert line in rest_of_demo


@pytest.mark.parametrize(("language", "reading"), [("kotlin", "readBoolean"), ("swift", "[Bool]")])
def test_the_snippets_for_phones_take_the_outputs_from_the_file(language, reading):
    (code,) = snippets_of("docs/deploying.md", language)
    assert reading in code
    assert "aleatoric_variance" not in code  # a list of names would suit one file only
