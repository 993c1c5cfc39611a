"""Finds the code in the docs and the docstrings."""

import re
import textwrap

from tests.helpers import ROOT


def snippets(text, language="python"):
    found = re.findall(f"```{language}\n(.*?) *```", text, re.DOTALL)
    return [textwrap.dedent(code) for code in found]


def snippets_of(path, language="python"):
    return snippets((ROOT / path).read_text(), language)
