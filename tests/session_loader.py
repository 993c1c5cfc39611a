"""Runs a SavedModel as TF Serving does: in TensorFlow's C++ session, by its tensors' names.

Python's loaders would check the inputs' shapes, which the server does not.
"""

import ctypes
import functools
import json
import sys
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

STRING_BYTES = 24  # of a TF_TString


class Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class RefusedError(Exception):
    """What the server would answer with an error."""


@functools.cache
def c_api():
    (path,) = Path(tf.__file__).parent.glob("libtensorflow_cc.*")
    library, p = ctypes.CDLL(str(path)), c_void_p
    for name, (result, *arguments) in {
        "TF_NewStatus": [p],
        "TF_NewGraph": [p],
        "TF_NewSessionOptions": [p],
        "TF_GetCode": [c_int, p],
        "TF_Message": [c_char_p, p],
        "TF_LoadSessionFromSavedModel": [p, p, p, c_char_p, POINTER(c_char_p), c_int, p, p, p],
        "TF_GraphOperationByName": [p, p, c_char_p],
        "TF_AllocateTensor": [p, c_int, POINTER(c_int64), c_int, c_size_t],
        "TF_DeleteTensor": [None, p],
        "TF_TensorData": [p, p],
        "TF_TensorByteSize": [c_size_t, p],
        "TF_TensorType": [c_int, p],
        "TF_NumDims": [c_int, p],
        "TF_Dim": [c_int64, p, c_int],
        "TF_StringInit": [None, p],
        "TF_StringCopy": [None, p, c_char_p, c_size_t],
        "TF_StringGetDataPointer": [p, p],
        "TF_StringGetSize": [c_size_t, p],
        "TF_SessionRun": [None, p, p, p, p, c_int, p, p, c_int, p, c_int, p, p],
    }.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def to_tensor(rows, dtype):
    api, array = c_api(), np.asarray(rows, tf.as_dtype(dtype).as_numpy_dtype, order="C")
    size = array.size * STRING_BYTES if dtype == tf.string else array.nbytes
    tensor = api.TF_AllocateTensor(dtype, (c_int64 * array.ndim)(*array.shape), array.ndim, size)
    if dtype != tf.string:
        ctypes.memmove(api.TF_TensorData(tensor), array.ctypes.data, size)
        return tensor
    for at, text in enumerate(map(tf.compat.as_bytes, array.flat)):
        api.TF_StringInit(place := api.TF_TensorData(tensor) + at * STRING_BYTES)
        api.TF_StringCopy(place, text, len(text))
    return tensor


def to_array(tensor):
    api = c_api()
    shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
    start, size = api.TF_TensorData(tensor), api.TF_TensorByteSize(tensor)
    if (dtype := tf.as_dtype(api.TF_TensorType(tensor))) != tf.string:
        return np.frombuffer(ctypes.string_at(start, size), dtype.as_numpy_dtype).reshape(shape)
    texts = [
        ctypes.string_at(api.TF_StringGetDataPointer(place), api.TF_StringGetSize(place))
        for place in range(start, start + size, STRING_BYTES)
    ]
    return np.array(texts, object).reshape(shape)


class Served:
    def __init__(self, folder):
        api, content = c_api(), Path(folder, "saved_model.pb").read_bytes()
        (graph,) = saved_model_pb2.SavedModel.FromString(content).meta_graphs
        self.signatures = dict(graph.signature_def)
        self.signature = self.signatures["serving_default"]
        self._graph, tags = api.TF_NewGraph(), (c_char_p * 1)(b"serve")
        loading = api.TF_NewSessionOptions(), None, str(folder).encode(), tags, 1, self._graph, None
        self._session = self._checked(api.TF_LoadSessionFromSavedModel, *loading)

    def run(self, inputs, key="serving_default"):
        api, signature = c_api(), self.signatures[key]
        feeds, fetches = [signature.inputs[name] for name in inputs], signature.outputs.values()
        values = map(to_tensor, inputs.values(), (each.dtype for each in feeds))
        given, found = (c_void_p * len(feeds))(*values), (c_void_p * len(fetches))()
        sides = self._ports(feeds), given, len(feeds), self._ports(fetches), found, len(fetches)
        self._checked(api.TF_SessionRun, self._session, None, *sides, None, 0, None)
        outputs = dict(zip(signature.outputs, map(to_array, found), strict=True))
        for tensor in (*given, *found):
            api.TF_DeleteTensor(tensor)
        return outputs

    def answer(self, request):
        """For a `PredictRequest`, whose tensors the server never converts."""
        key = request.model_spec.signature_name
        types = {name: info.dtype for name, info in self.signatures[key].inputs.items()}
        assert {name: tensor.dtype for name, tensor in request.inputs.items()} == types
        return self.run({name: tf.make_ndarray(each) for name, each in request.inputs.items()}, key)

    def _ports(self, infos):
        find = functools.partial(c_api().TF_GraphOperationByName, self._graph)
        names = [each.name.rsplit(":", 1) for each in infos]
        return (Port * len(names))(*((find(name.encode()), int(index)) for name, index in names))

    def _checked(self, function, *arguments):
        result = function(*arguments, status := c_api().TF_NewStatus())
        if c_api().TF_GetCode(status):
            raise RefusedError(c_api().TF_Message(status).decode())
        return result


if __name__ == "__main__":
    served = Served(sys.argv[1])
    answers = [served.run(inputs) for inputs in json.load(sys.stdin)]
    print(json.dumps(answers, default=lambda array: array.tolist()))
