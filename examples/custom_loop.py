"""A hand-written training loop, for a linear regression whose posterior has a closed form."""

import keras
import numpy as np
import tensorflow as tf

import tfsvi

ROWS, NOISE, STEPS = 200, 0.5, 1500

keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
x = random.normal(size=(ROWS, 2)).astype("float32")
y = (x @ [[2.0], [-1.0]] + random.normal(scale=NOISE, size=(ROWS, 1))).astype("float32")

layer = tfsvi.layers.DenseFlipout(1, use_bias=False)
network = keras.Sequential([keras.Input((2,)), layer])
optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, STEPS))


@tf.function
def train_step(x_batch, y_batch):
    with tf.GradientTape() as tape:
        data_loss = tf.reduce_mean(0.5 * ((y_batch - network(x_batch)) / NOISE) ** 2)
        # Divided by all the training rows, not by those of the batch.
        loss = data_loss + tfsvi.kl_divergence(network) / ROWS
    optimizer.apply(tape.gradient(loss, network.trainable_weights), network.trainable_weights)


for batch in (
    tf.data.Dataset.from_tensor_slices((x, y)).shuffle(ROWS).repeat().batch(100).take(STEPS)
):
    train_step(*batch)

precision = x.T @ x / NOISE**2 + np.eye(2)
posterior = layer.kernel_posterior
np.set_printoptions(precision=3)
print("Learned:    ", posterior.mean().numpy()[:, 0], "±", posterior.stddev().numpy()[:, 0])
exact_mean = np.linalg.solve(precision, x.T @ y[:, 0] / NOISE**2)
print("Closed form:", exact_mean, "±", np.diag(precision) ** -0.5)

# A likelihood that states the noise is all that prediction and export need besides.
model = tfsvi.BayesianModel(network, tfsvi.likelihoods.Gaussian(NOISE, standardize=False))
outputs = tfsvi.Predictor(model).predict([[1.0, 1.0]])
print(f"At (1, 1): {outputs['mean'].item():.2f} ± {outputs['variance'].item() ** 0.5:.2f}")
