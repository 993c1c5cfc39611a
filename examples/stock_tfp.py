"""A classifier written and trained with stock TFP layers, then converted and exported."""

import tensorflow_probability as tfp
import tf_keras
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

import tfsvi

tf_keras.utils.set_random_seed(0)
x_train, x_test, y_train, y_test = train_test_split(*load_wine(return_X_y=True), random_state=0)


def scaled_kl(posterior, prior, _):
    return tfp.distributions.kl_divergence(posterior, prior) / len(x_train)


scale = tf_keras.layers.Normalization()
scale.adapt(x_train)
stock = tf_keras.Sequential(
    [
        tf_keras.Input((13,), name="chemistry"),
        scale,
        tfp.layers.DenseFlipout(16, activation="relu", kernel_divergence_fn=scaled_kl),
        tfp.layers.DenseReparameterization(3, kernel_divergence_fn=scaled_kl),
    ]
)
loss = tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
stock.compile(tf_keras.optimizers.Adam(0.01), loss)
stock.fit(x_train, y_train, epochs=40, verbose=0)

# The posterior comes along, so the model predicts at once. It could also go on training.
model = tfsvi.BayesianModel(tfsvi.from_tfp(stock), tfsvi.likelihoods.Categorical())
predictor = tfsvi.Predictor(model)
probabilities = predictor.predict(x_test)["probabilities"]
print(f"Held-out accuracy: {(probabilities.argmax(axis=1) == y_test).mean():.0%}")
print(tfsvi.export.tflite(predictor, "output/wine.tflite", sample_inputs=x_test))
