"""Runs a SavedModel as TF Serving does: in a session, by its signature's tensor names."""

import json
import sys

import tensorflow.compat.v1 as tf


class Served:
    def __init__(self, folder):
        self.session = tf.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            loaded = tf.saved_model.load(self.session, ["serve"], str(folder))
        self.signature = loaded.signature_def["serving_default"]

    def run(self, inputs):
        feed = {self.signature.inputs[name].name: rows for name, rows in inputs.items()}
        return self.session.run({k: v.name for k, v in self.signature.outputs.items()}, feed)

    def answer(self, request):
        """For a `PredictRequest`, whose tensors the server never converts."""
        assert request.model_spec.signature_name == "serving_default"
        types = {name: info.dtype for name, info in self.signature.inputs.items()}
        assert {name: tensor.dtype for name, tensor in request.inputs.items()} == types
        return self.run({name: tf.make_ndarray(each) for name, each in request.inputs.items()})


if __name__ == "__main__":
    served = Served(sys.argv[1])
    answers = [served.run(inputs) for inputs in json.load(sys.stdin)]
    print(json.dumps(answers, default=lambda array: array.tolist()))
