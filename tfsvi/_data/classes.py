"""From users' labels to the places of the classes, for a model that knows its own."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfsvi._network.column_names import in_order, names_of
from tfsvi._utils import arguments


def numbered(name: str, y: Any, classes: Sequence[str]) -> Any:
    """Each label's place in `classes`, by its text or its value as a number.

    Soft labels stay as they are. So do numbers where no class is one, which can only be places.
    """
    if sorted(names_of(y)) == sorted(classes):
        return in_order(name, y, list(classes))
    labels = np.asarray(y)
    places = {_key(each): at for at, each in enumerate(classes)}
    are_places = labels.dtype.kind in "iuf" and not any(isinstance(x, float) for x in places)
    if are_places or labels.shape[1:] == (len(classes),) or not labels.ndim:
        return y
    places |= {each: at for at, each in enumerate(classes)}
    given = [x.decode() if isinstance(x, bytes) else x for x in labels.ravel().tolist()]
    found = np.reshape(
        [places.get(str(x), places.get(_key(x), np.nan)) for x in given], labels.shape
    )
    is_masked = np.ma.getmaskarray(y) if np.ma.isMA(y) else False
    is_missing = is_masked | (labels.dtype.kind == "f" and np.isnan(labels))
    problem = f"is none of the model's classes, {list(classes)!s:.200}"
    is_unknown = np.isnan(found) & ~is_missing
    arguments.refuse_rows(name, labels, is_unknown, problem, "Pass those labels.")
    return np.ma.array(found, mask=is_masked) if np.ma.isMA(y) else found


def _key(label: Any) -> float | str:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(number := float(label)):
            return number
    return str(label)
