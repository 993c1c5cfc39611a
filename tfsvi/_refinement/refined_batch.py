"""What a refinement makes of a batch, before any draw."""

import math

import keras
import numpy as np
import tensorflow as tf

from tfsvi._refinement.correction import Change
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._refinement.patch import squared_distances
from tfsvi._refinement.refinement import Refinement
from tfsvi._refinement.trace import Trace, is_embedding
from tfsvi._refinement.views import activation_views, token_views
from tfsvi._utils.numerics import constant, safe_sqrt


class RefinedBatch:
    """Each method that takes an `index` is about the head at that place.

    Attributes:
        coordinates: For each head, those in which its correction sees the rows.
        distances: Of each row in each view of the novelty, before any `update`.
    """

    def __init__(self, refinement: Refinement, mean_pass: MeanPass, trace: Trace) -> None:
        self._refinement, self._pass, self.trace = refinement, mean_pass, trace
        novelty, activations = refinement.novelty, activation_views(mean_pass, trace)
        tokens = token_views(trace.tokens.values(), novelty.surprisals, mean_pass.dtype)
        measures = novelty.measure(activations | tokens)
        self.distances = tf.concat([each.with_excess for each in measures], axis=-1)
        self._closeness = novelty.closeness(measures)
        self._is_of_tokens = [each.view in tokens for each in novelty.distances]

        # Patches place a row by its activations, and by how far any constant input has moved.
        pairs = zip(measures, self._is_of_tokens, strict=True)
        parts = [each.coordinates for each, is_of_tokens in pairs if not is_of_tokens]
        moved = measures[0].columns @ constant(refinement.unseen[:, None], mean_pass.dtype)
        self._place = tf.concat([*(x / math.sqrt(len(parts)) for x in parts), moved], axis=-1)
        self._has_moved = tf.minimum(tf.square(moved), 1)

        self.coordinates = []
        for index, correction in enumerate(refinement.corrections):
            sources, join = mean_pass.location(trace, index)
            self.coordinates.append(correction.features.coordinates(join(sources)))

    def prior(self, index: int, mean: tf.Tensor, variance: tf.Tensor) -> Change:
        """The change to these moments of the network's draws, before any `update`."""
        correction = self._refinement.corrections[index]
        closeness = self._by_position(index, self._closeness)
        change = correction.change(self.coordinates[index], mean, variance, closeness)
        widest = constant(correction.most_variance, mean.dtype)
        prior_variance = change.prior_variance + self._by_position(index, self._has_moved) * widest
        return change._replace(prior_variance=prior_variance)

    def posterior(self, index: int, mean: tf.Tensor, variance: tf.Tensor) -> Change:
        """The same, with what `update` has learned."""
        change, patch = self.prior(index, mean, variance), self._refinement.patches[index]
        if patch is None or not self._refinement.corrections[index].takes_patches:
            return change
        shift, kept, added = patch.effect(self.places(index))
        # An embedding's own posterior has taken in the new rows already, item by item.
        has_embeddings = any(map(is_embedding, self._pass.structure.layers))
        return change._replace(
            mean=change.mean + safe_sqrt(change.prior_variance) * shift,
            added_variance=change.added_variance * kept + change.prior_variance * added,
            network_factor=change.network_factor * (1 if has_embeddings else kept),
        )

    def places(self, index: int) -> tf.Tensor:
        """Where the head's patch sees the rows, in lengths of its kernel."""
        parts = [self._by_position(index, self._place), self.coordinates[index]]
        return tf.concat(parts, axis=-1) / self._refinement.length

    def novelty(self) -> tf.Tensor:
        """A row near a patch's point is as familiar as a typical one, or more."""
        refinement, place, distances = self._refinement, self._place, self.distances
        if points := [each.points[:, : place.shape[-1]] for each in refinement.patches if each]:
            centers = np.concatenate(points) * refinement.length
            away = tf.reduce_min(squared_distances(place, centers), axis=-1, keepdims=True)
            limits = (away / refinement.reach + 0.5) * constant(
                refinement.novelty.typical, away.dtype
            )
            limits += constant(np.where(self._is_of_tokens, 1e30, 0), away.dtype)
            distances = tf.minimum(distances, limits)
        return refinement.novelty.rank(distances)

    def _by_position(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """Repeats each row's values for its positions, if those count as the head's rows."""
        if not self._pass.has_positions(self.trace, index):
            return values
        ones = tf.ones_like(self.coordinates[index][:, :1])
        ones = tf.reshape(ones, [keras.ops.shape(values)[0], -1, 1])
        return tf.reshape(values[:, None] * ones, [-1, values.shape[-1]])
