"""What tfsvi is compared with. Each function fits a task, and gives a function that scores it."""

import keras
import numpy as np
import scipy.special
import scipy.stats
import tensorflow as tf

from benchmarks.common.peers import GaussianProcess
from benchmarks.scoreboard import networks, scores
from benchmarks.scoreboard.sets import rows_of, with_numeric_dates

HELD_OUT_SHARE = 0.2
PATIENCE_TREES = 50
MEMBERS, STEPS_BETWEEN_CHECKS, PATIENCE_STEPS = 5, 50, 750


def catboost(task):
    """Stopped early on held-out rows, where each quantile is then shifted to hold its level."""
    import catboost as library

    frame, frame_test = _for_catboost(task.frame), _for_catboost(task.frame_test)
    y, is_held_out = task.y.ravel(), _is_held_out(task)
    options = {
        "cat_features": list(frame.select_dtypes(exclude="number")),
        "early_stopping_rounds": PATIENCE_TREES,
        "thread_count": 1,
        "allow_writing_files": False,
        "verbose": False,
    }
    if task.classes:
        model = library.CatBoostClassifier(**options)
    else:
        loss = "MultiQuantile:alpha=" + ",".join(map(str, scores.LEVELS))
        model = library.CatBoostRegressor(loss_function=loss, **options)
    model.fit(frame[~is_held_out], y[~is_held_out], eval_set=(frame[is_held_out], y[is_held_out]))
    if task.classes:
        return lambda: scores.of_probabilities(task, model.predict_proba(frame_test))
    errors = task.y[is_held_out] - model.predict(frame[is_held_out])
    # The "weibull" method takes rank level * (rows + 1), as conformal prediction does.
    shifts = np.quantile(errors, scores.LEVELS, axis=0, method="weibull").diagonal()
    return lambda: scores.of_quantiles(task, np.sort(model.predict(frame_test) + shifts))


def gaussian_process(task):
    process = GaussianProcess(np.float64(task.x), np.float64(task.y[:, 0]))

    def score():
        mean, _, stddev = process.predict(np.float64(task.x_test))
        return scores.of_normal(task, mean[:, None], stddev[:, None])

    return score


def ensemble(task):
    """A regression's variance is the members' spread, plus the noise that suits held-out rows."""
    is_held_out = _is_held_out(task)
    members = _early_stopped(task, is_held_out)

    def outputs(x):
        return np.float64([member(x) for member in members])

    if task.classes:
        return lambda: scores.of_probabilities(
            task, scipy.special.softmax(outputs(task.x_test), axis=-1).mean(axis=0)
        )

    def normal(draws, noise):
        return draws.mean(axis=0), np.hypot(draws.std(axis=0), noise)

    draws, y = outputs(rows_of(task.x, is_held_out)), task.y[is_held_out]
    noise = max(
        np.geomspace(1e-3, 3, 200),
        key=lambda noise: scipy.stats.norm.logpdf(y, *normal(draws, noise)).sum(),
    )
    return lambda: scores.of_normal(task, *normal(outputs(task.x_test), noise))


def _is_held_out(task):
    """Whole groups, or else the last rows, which are the latest if they have an order."""
    keys = np.arange(len(task.y)) if task.groups is None else task.groups
    distinct = list(dict.fromkeys(keys))
    return np.isin(keys, distinct[-round(len(distinct) * HELD_OUT_SHARE) :])


def _for_catboost(frame):
    frame = with_numeric_dates(frame)
    levels = frame.select_dtypes(exclude="number")
    return frame.assign(**{name: levels[name].astype(object).map(str) for name in levels})


def _early_stopped(task, is_held_out):
    """The members train in one compiled loop. Each has its own batches and its own best weights."""
    keras.utils.set_random_seed(0)
    members = [networks.plain(task) for _ in range(MEMBERS)]
    weights = [weight for member in members for weight in member.trainable_weights]
    optimizer = keras.optimizers.Adam()
    optimizer.build(weights)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = cross_entropy if task.classes else keras.losses.MeanSquaredError()

    def loss_on(member, rows, data):
        x, y = tf.nest.map_structure(lambda each: tf.gather(each, rows), data)
        return loss(y, member(x))

    @tf.function(jit_compile=task.family != "images")  # XLA's convolutions are slow on a CPU
    def train(batches, held_out, data):
        for rows in batches:
            with tf.GradientTape() as tape:
                total = sum([loss_on(each, rows[at], data) for at, each in enumerate(members)])
            optimizer.apply(list(map(tf.convert_to_tensor, tape.gradient(total, weights))))
        return [loss_on(member, held_out, data) for member in members]

    random, data = np.random.default_rng(0), tf.nest.map_structure(tf.constant, (task.x, task.y))
    shape = STEPS_BETWEEN_CHECKS, MEMBERS, networks.BATCH_SIZE
    least_losses, best_weights, last_gain = [np.inf] * MEMBERS, [None] * MEMBERS, 0
    for step in range(0, networks.STEPS, STEPS_BETWEEN_CHECKS):
        batches = random.choice(np.flatnonzero(~is_held_out), shape)
        for at, value in enumerate(np.array(train(batches, np.flatnonzero(is_held_out), data))):
            if value < least_losses[at]:
                least_losses[at], best_weights[at] = value, members[at].get_weights()
                last_gain = step
        if step - last_gain >= PATIENCE_STEPS:
            break
    for member, best in zip(members, best_weights, strict=True):
        member.set_weights(best)
    return members
