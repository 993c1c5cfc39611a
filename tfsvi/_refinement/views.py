"""The kinds of novelty. No one layer sees every strange input, so a row is measured in several.

To add a kind, subclass `ActivationView` or `TokenView`, and list it in `VIEWS`. Fitting, scoring,
saving and export follow. A saved model names its views, so it goes on without any later ones.
A view gives a vector. Another way to score one, such as a density, is a change to `Distance` in
`novelty.py`, and to how `fitting/novelty.py` finds it.
"""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfsvi._refinement.mean_pass import MeanPass, Trace, channel_means
from tfsvi._utils.arguments import Array
from tfsvi._utils.numerics import constant


class View:
    """One description of each row as a vector, in which distances are measured."""

    weight = 1.0  # of its squared, standardised log distance in the score
    is_learned = False  # then its columns share one scale; if not, each has its own and a range
    is_direction = False  # then rows are scaled to one length
    favours_trained_rows = False  # then their distances are raised to those of fresh rows
    fades_corrections = True  # past the edge of the data


class ActivationView(View, abc.ABC):
    """One of the network's floats. Rows that `update` has taken in become familiar in it."""

    @abc.abstractmethod
    def read(self, mean_pass: MeanPass, trace: Trace) -> tf.Tensor | None:
        """`[batch, width]`, or None for a network that this view does not suit."""


class TokenView(View, abc.ABC):
    """One of the indices that embeddings take, by their surprisals: -log(frequency)."""

    @abc.abstractmethod
    def summarize(self, tokens: tf.Tensor, surprisals: tf.Tensor) -> list[tf.Tensor]:
        """Columns `[batch, 1]` for one input of tokens, or none if this view does not suit it."""


class Inputs(ActivationView):
    """A table's columns, after any preprocessing."""

    def read(self, mean_pass: MeanPass, trace: Trace) -> tf.Tensor | None:
        if not trace.has_telling_inputs:
            return None
        return tf.concat([mean_pass.as_rows(x.as_vector()) for x in trace.entrance.values()], -1)


class Channels(ActivationView):
    """The mean of each channel of the last map or sequence. It also serves if nothing else does."""

    is_learned = True

    def read(self, mean_pass: MeanPass, trace: Trace) -> tf.Tensor | None:
        if trace.last_map is not None:
            return channel_means(trace.last_map)
        is_covered = trace.entrance or mean_pass.is_deep
        return None if is_covered else channel_means(mean_pass.hidden(trace))


class Hidden(ActivationView):
    """The direction of the last hidden layer. At the centre of a narrow table that is unstable."""

    weight = 2.0
    is_learned = is_direction = favours_trained_rows = True

    def read(self, mean_pass: MeanPass, trace: Trace) -> tf.Tensor | None:
        is_table = trace.entrance and trace.is_entrance_whole and trace.last_map is None
        if not mean_pass.is_deep or (is_table and trace.has_few_inputs):
            return None
        return channel_means(mean_pass.hidden(trace))


class Text(TokenView):
    """The mean and the mean square of a sequence's surprisals, and its length. Token 0 pads it."""

    weight = 2.0

    def summarize(self, tokens: tf.Tensor, surprisals: tf.Tensor) -> list[tf.Tensor]:
        if not is_sequence(tokens):
            return []
        axes, is_token = list(range(1, tokens.shape.rank)), tf.clip_by_value(tokens, 0, 1)
        count, total, squares = (
            tf.reshape(tf.reduce_sum(is_token * each, axes), [-1, 1])
            for each in (1, surprisals, tf.square(surprisals))
        )
        count = tf.maximum(count, 0.5)
        return [total / count, squares / count, tf.math.log(count)]


class Items(TokenView):
    """The surprisal of a single item."""

    fades_corrections = False  # an embedding has its own doubt of a new item

    def summarize(self, tokens: tf.Tensor, surprisals: tf.Tensor) -> list[tf.Tensor]:
        return [] if is_sequence(tokens) else [tf.reshape(surprisals, [-1, 1])]


# The names are saved.
VIEWS: dict[str, View] = {
    "inputs": Inputs(),
    "channels": Channels(),
    "hidden": Hidden(),
    "text": Text(),
    "items": Items(),
}


def activation_views(mean_pass: MeanPass, trace: Trace) -> dict[str, tf.Tensor]:
    """Those that suit the network, by name."""
    views = {name: view for name, view in VIEWS.items() if isinstance(view, ActivationView)}
    found = {name: view.read(mean_pass, trace) for name, view in views.items()}
    return {name: mean_pass.as_rows(each) for name, each in found.items() if each is not None}


def token_views(
    tokens: Iterable[Any], tables: Sequence[Array], dtype: tf.DType
) -> dict[str, tf.Tensor]:
    """Likewise, given a table of surprisals for each input of tokens."""
    pairs = []
    for each, table in zip(tokens, tables, strict=True):
        values = tf.cast(each, dtype)
        places = tf.cast(tf.clip_by_value(values, 0, len(table) - 1), tf.int32)
        pairs.append((values, tf.gather(constant(table, dtype), places)))
    views = {name: view for name, view in VIEWS.items() if isinstance(view, TokenView)}
    found = {name: [x for pair in pairs for x in v.summarize(*pair)] for name, v in views.items()}
    return {name: tf.concat(columns, axis=-1) for name, columns in found.items() if columns}


def is_sequence(tokens: Any) -> bool:
    return any(size != 1 for size in tokens.shape[1:])
