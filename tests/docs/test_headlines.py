"""The README's figures are those of the benchmark pages, whose commands exist."""

import importlib
import re

import pytest

from benchmarks import headlines

README = (headlines.ROOT / "README.md").read_text("utf-8")


def test_the_readme_is_up_to_date():
    assert headlines.updated(README) == README, "Run `make headlines`."


def test_there_are_at_most_six():
    assert len(headlines.headlines()) <= 6


def test_only_what_is_between_the_markers_is_replaced():
    text = headlines.updated(f"Before\n{headlines.START}\nStale\n{headlines.END}\nAfter\n")
    assert text.startswith(f"Before\n{headlines.START}\n")
    assert text.endswith(f"\n{headlines.END}\nAfter\n")
    assert "Stale" not in text


@pytest.mark.slow
@pytest.mark.parametrize("question", ["right", "fast", "small"])
def test_a_page_names_each_part_of_its_benchmark_and_no_other(question):
    page = (headlines.ROOT / f"docs/how-{question}.md").read_text("utf-8")
    parts = importlib.import_module(f"benchmarks.{question}").PARTS
    named = re.findall(rf"python -m benchmarks\.{question} (\w+)", page)
    assert named == [part.__name__ for part in parts]
