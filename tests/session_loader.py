"""Runs a SavedModel as TF Serving does: in a session, by its signature's tensor names."""

import json
import sys

import tensorflow.compat.v1 as tf


class Served:
    def __init__(self, folder):
        self.session = tf.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            loaded = tf.saved_model.load(self.session, ["serve"], str(folder))
        self.signatures = dict(loaded.signature_def)
        self.signature = self.signatures["serving_default"]

    def run(self, inputs, key="serving_default"):
        signature = self.signatures[key]
        feed = {signature.inputs[name].name: rows for name, rows in inputs.items()}
        return self.session.run({k: v.name for k, v in signature.outputs.items()}, feed)

    def answer(self, request):
        """For a `PredictRequest`, whose tensors the server never converts."""
        key = request.model_spec.signature_name
        types = {name: info.dtype for name, info in self.signatures[key].inputs.items()}
        assert {name: tensor.dtype for name, tensor in request.inputs.items()} == types
        return self.run({name: tf.make_ndarray(each) for name, each in request.inputs.items()}, key)


if __name__ == "__main__":
    served = Served(sys.argv[1])
    answers = [served.run(inputs) for inputs in json.load(sys.stdin)]
    print(json.dumps(answers, default=lambda array: array.tolist()))
