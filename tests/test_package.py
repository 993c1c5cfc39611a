"""Rules that hold for the whole package."""

import ast
import graphlib
import importlib.metadata
import inspect
import re
import tomllib

import pytest

import tfsvi
from tests.helpers import ROOT, public_objects, run_python

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "tfsvi").rglob("*.py")
}


def imports_of(path):
    """Each module with a name taken from it, also where only a type checker would follow."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tfsvi"):
            yield from ((node.module, each.name) for each in node.names)


def test_no_import_is_part_of_a_cycle():
    graph = {
        name: {
            f"{module}.{each}" if f"{module}.{each}" in MODULES else module
            for module, each in imports_of(path)
        }
        for name, path in MODULES.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_no_module_imports_anothers_underscore_name():
    names = {
        f"{module}.{each}"
        for path in MODULES.values()
        for module, each in imports_of(path)
        if each[0] == "_"
    }
    assert names <= MODULES.keys()


def test_the_version_is_the_installed_one_and_has_a_changelog():
    assert tfsvi.__version__ == importlib.metadata.version("tfsvi")
    assert f"## {tfsvi.__version__}" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("name", public_objects())
def test_a_public_name_has_an_example_and_is_in_the_reference(name):
    if not name.endswith((".Report", ".Scores", ".Diagnosis")):  # which users only receive
        assert "```python" in inspect.getdoc(public_objects()[name])
    assert re.search(rf"^::: {name}$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)


def test_the_lowest_versions_are_those_that_the_project_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = "explain", "plots", "sklearn", "serving"
    extras = [project["optional-dependencies"][name] for name in names]
    wanted = " ".join(
        x for each in (project["dependencies"], *extras) for x in each if ";" not in x
    )
    bounds = dict(re.findall(r"([\w-]+)>=([\d.]+)", wanted))
    pins = dict(re.findall(r"([\w-]+)==([\d.]+)", (ROOT / "lowest.txt").read_text()))
    assert pins == {
        name: f"{bound}.0" if bound.count(".") == 1 else bound for name, bound in bounds.items()
    }


@pytest.mark.slow
def test_importing_tfsvi_registers_all_that_a_saved_model_can_hold():
    loaded = run_python("import sys, tfsvi; print(*sys.modules)").split()
    registering = {x for x, path in MODULES.items() if "\n@keras.saving.reg" in path.read_text()}
    assert registering
    assert registering - set(loaded) == set()
    assert "shap" not in loaded  # which is an extra
