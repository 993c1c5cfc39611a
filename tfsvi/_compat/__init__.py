"""The only package that uses private names of Keras, TFP and TensorFlow."""
