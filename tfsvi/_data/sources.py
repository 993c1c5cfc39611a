"""The one door through which users' rows enter. Nothing behind it sees their raw data."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfsvi._data.array_data import ArrayData
from tfsvi._data.base import Batching, Data
from tfsvi._data.batch import read_batch
from tfsvi._data.groups import read_groups
from tfsvi._data.stream_data import StreamData
from tfsvi._data.streams import stream_of
from tfsvi._network.inspector import Inspector

__all__ = ["ArrayData", "Batching", "Data", "read_data"]


def read_data(
    inspector: Inspector,
    parts: tuple[Any, Any, Any],
    batching: Batching,
    *,
    like: Data | None = None,
    groups: Any = None,
) -> Data:
    """Checks (x, y, sample_weight) in any form that `fit` takes. Columns follow those of `like`."""
    (x, y, weights), names = parts, batching.names
    if isinstance(x, tf.distribute.DistributedDataset):
        raise TypeError(
            f"`{names[0]}` must not be distributed already. Received a {type(x).__name__}. Pass "
            "the whole data set, in global batches: each replica takes its own rows."
        )
    stream = stream_of(names[0].removesuffix("[0]"), x)
    for name, value in zip(names[1:], (y, weights), strict=True):
        if stream and value is not None:
            raise ValueError(
                f"`{name}` cannot be given beside a data set. Received a {type(value).__name__}. "
                "Put it in the batches: (x, y) or (x, y, sample_weight)."
            )
    signature = inspector.signature_for(names[0], stream.example_inputs() if stream else x)
    if like:
        signature = dataclasses.replace(signature, columns=like.signature.columns)
    signature = signature.with_columns_of(names[0], *(stream.first if stream else parts)[:2])
    heads, has_metrics = inspector.heads(signature), batching.has_plain_metrics
    data: Data
    if stream:
        data = StreamData(signature, heads, batching, stream)
    else:
        batch = read_batch(signature, heads, x, y, weights, names, has_plain_metrics=has_metrics)
        data = ArrayData(signature, heads, batching, batch)
    if groups is not None:
        data.groups = read_groups(groups)
        if not stream:  # whose length may not be known yet
            data.check_groups()
    return data
