"""Every way from an old format to today's. No other code knows what an old file holds or lacks.

Whatever tfsvi saves is a dict with a `format_version`, and is passed through `upgraded` when it is
read. To change what is saved, raise `FORMAT_VERSION`, which is done once between two releases, and
add a step to that version, which gives older files the new shape.

- `steps` has those steps.
- `class_names` has the names under which pickles look for classes that have moved.
- `estimators` makes a model of an estimator that was pickled as arrays.
- `table_layers` and `format_3` run the parts of old models that have no equivalent today.
"""

import importlib
from collections.abc import Mapping
from typing import Any

from tfsvi._saving import records
from tfsvi._saving.migrations.steps import STEPS, Saved

FORMAT_VERSION = 4


def versioned(saved: Mapping[str, Any]) -> Saved:
    return {"format_version": FORMAT_VERSION, **saved}


def upgraded(kind: str, saved: Mapping[str, Any]) -> Saved:
    """A copy of `saved` in today's format, without its version.

    Before format 4 only configs had a version. Anything else counts as format 1, and so meets steps
    that it may not need. Those only fill in what is missing.
    """
    saved = dict(saved)
    version = int(saved.pop("format_version", 1))
    require_known_format(version)
    for target, step in sorted(STEPS[kind].items()):
        if version < target:
            step(saved)
    return saved


def require_known_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model was saved in format version {version}, and this tfsvi reads versions "
            f"up to {FORMAT_VERSION}. Upgrade tfsvi."
        )


def old_refinement(content: bytes) -> Any:
    """The refinement in these bytes if it is of format 3, which today's cannot express, or None."""
    if "terms" not in records.read(content):
        return None
    return importlib.import_module("tfsvi._saving.migrations.format_3").from_bytes(content)
