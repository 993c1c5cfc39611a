"""Distillation: teaches a student the full predictor's answers on made-up rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsvi._data.batch import in_chunks
from tfsvi._heads.base import Summary
from tfsvi._prediction.mixture import Mixture
from tfsvi._refinement.mean_pass import MeanPass
from tfsvi._utils.arguments import Array
from tfsvi.export._budget import judge
from tfsvi.export._budget.made_up import RowMaker, are_finite, taken
from tfsvi.export._budget.student import Design, Weights, features_of
from tfsvi.export._graph import TFLiteGraph

_MOST_ROWS, _FEWEST_ROWS = 60_000, 256
_MOST_CHUNKS, _MOST_VALUES = 128, 2**25  # which bound the work and the memory for large inputs
_STEPS_PER_UNIT, _MOST_STEPS = 400, 16_000
_BLOCK, _BATCH = 100, 256
_RATE, _RATE_BY_UNITS = 0.01, 0.5


class Teacher:
    """Answers rows that `maker` makes up from the `seeds`, which are real ones."""

    def __init__(self, graph: TFLiteGraph, maker: RowMaker, seeds: Array) -> None:
        self._ensemble = dataclasses.replace(
            graph.ensemble, quantiles=(), calibration=None, costs={}
        )
        self._graph, self._maker = graph, maker
        self._mean_pass = MeanPass(graph.ensemble.snapshots[0], graph.signature, tf.float32)
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in graph.rows.values()]
        self._answer = tf.function(self._lesson, autograph=False).get_concrete_function(*specs)
        self._chunk = self._ensemble.chunk_rows(graph.signature, list(graph.rows.values()))
        count = min(_MOST_ROWS, _MOST_CHUNKS * self._chunk, _MOST_VALUES // seeds.shape[1])
        count = max(count, _FEWEST_ROWS)
        self.design = Design.of(self._mean_pass, graph.heads, self._answers(seeds[:count]))
        self._lessons = self._answers(maker.around(seeds, count, np.random.default_rng(0)))

    def taught(self, units: int) -> Weights:
        """By Adam, in compiled blocks of steps."""
        random, lessons = np.random.default_rng(1), self._lessons
        weights = {k: tf.Variable(v) for k, v in self.design.initial(units, random).items()}
        steps, rate = min(_STEPS_PER_UNIT * units, _MOST_STEPS), min(_RATE, _RATE_BY_UNITS / units)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0, steps - _BLOCK, warmup_target=rate, warmup_steps=_BLOCK
        )
        optimizer = keras.optimizers.Adam(schedule, beta_2=0.99, global_clipnorm=1.0)
        optimizer.build(variables := list(weights.values()))

        @tf.function(jit_compile=True, autograph=False)
        def train(batches: Summary) -> None:
            def step(at: tf.Tensor) -> list[tf.Tensor]:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(self._losses(weights, taken(batches, at)))
                slopes = tape.gradient(loss, variables)
                optimizer.apply([tf.where(tf.abs(x) < 1e6, x, 0) for x in slopes], variables)
                return [at + 1]

            tf.while_loop(lambda at: at < _BLOCK, step, [0])

        for _ in range(steps // _BLOCK):
            train(taken(lessons, random.integers(len(lessons["features"]), size=(_BLOCK, _BATCH))))
        return {name: each.numpy() for name, each in weights.items()}

    def _losses(self, weights: Weights, lessons: Summary) -> tf.Tensor:
        outputs, novelty = self.design.answers(weights, lessons["features"])
        summary, of_shapes = {"novelty": novelty}, 0.0
        for index, head in self.design.heads.items():
            member = self.design.member(index, outputs[index])
            summary |= head.labelled(head.summarize([member.statistics()]))
            if (targets := lessons.get(f"targets {index}")) is not None:  # KL, by Monte Carlo
                log_ratios = lessons[f"densities {index}"] - _log_densities([member], targets)
                of_shapes += tf.reduce_mean(judge.softened(log_ratios), axis=-1)
        return judge.losses(self.design.heads.values(), lessons, summary) + of_shapes

    def _answers(self, rows: Array) -> Summary:
        """For those of the rows that have any."""
        chunks = in_chunks(list(self._maker.inputs(rows).values()), self._chunk)
        found = _joined([self._answer(*each) for each in chunks])
        return taken(found, are_finite(found))

    def _lesson(self, *inputs: tf.Tensor) -> Summary:
        ensemble, signature = self._ensemble, self._graph.signature
        trace, methods = self._mean_pass.trace(inputs), ensemble.methods(signature)
        lesson = ensemble.summarize(signature, *inputs)
        lesson["features"] = features_of(self._mean_pass, trace)
        for index, head in self._graph.heads.items():
            lesson[f"outputs {index}"] = tf.cast(trace.outputs[index], tf.float32)
            # Moments leave the shape of such a distribution open, so a target is drawn from it.
            if (
                head.likelihood.outputs_per_target > 1
                and not head.likelihood.has_location_and_scale
            ):
                mixture = Mixture(
                    ensemble.snapshots, methods, signature, ensemble.samples, tf.float32
                )
                members = mixture.members(index, [x[index] for x in mixture.draws(*inputs).outputs])
                drawn = [x.distribution(batch_first=True).sample(seed=(0, 0)) for x in members]
                chosen = tf.range(tf.shape(inputs[0])[0]) % ensemble.samples
                targets = tf.gather(tf.concat(drawn, axis=1), chosen, batch_dims=1)
                lesson[f"targets {index}"] = targets
                lesson[f"densities {index}"] = _log_densities(members, targets)
        return lesson


def _log_densities(members: Sequence[Any], targets: tf.Tensor) -> tf.Tensor:
    """Under the equal mixture of the members' draws."""
    logs = tf.concat([each.distribution().log_prob(targets) for each in members], axis=0)
    return tf.reduce_logsumexp(logs, axis=0) - math.log(logs.shape[0])


def _joined(parts: list[Summary]) -> Summary:
    return {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
