"""Keras 3's private names. `tests/compat/` pins each one."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.layers.preprocessing.index_lookup import IndexLookup
from keras.src.models.functional import Functional
from keras.src.ops import nn
from keras.src.ops.numpy import Add, ExpandDims, Reshape, Squeeze, Subtract
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.trainer import model_supports_jit

get_mask = get_keras_mask
set_mask = set_keras_mask
supports_xla = model_supports_jit
Plus, Minus = Add, Subtract  # what `a + b` and `a - b` put into a Functional graph
Softmax, Sigmoid = nn.Softmax, nn.Sigmoid  # likewise for the functions of `keras.ops`
RESHAPES = (ExpandDims, Reshape, Squeeze)


class Call(NamedTuple):
    """One node of a Functional graph. Its arguments and outputs hold symbolic tensors."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and every layer inside it, each once, in an order that survives saving."""
    return list(layer._flatten_layers())


def learned_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The variables that training changes when nothing is frozen."""
    return [variable for each in all_layers(layer) for variable in each._trainable_variables]


def lambda_parts(layer: keras.layers.Lambda) -> dict[str, Any]:
    """The arguments that a `Lambda`'s config holds only in serialised form."""
    parts = {"function": layer.function, "mask": layer.mask, "arguments": dict(layer.arguments)}
    return {**parts, "output_shape": layer._output_shape}


def graph_of(operation: Any) -> keras.Model | None:
    """The Functional model that `operation` runs, or None if it has a `call` of its own."""
    call = getattr(type(operation), "call", None)
    if call is keras.Sequential.call:
        return operation._functional
    return operation if call is Functional.call else None


def calls_in_order(graph: keras.Model) -> Iterator[Call]:
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        for node in graph._nodes_by_depth[depth]:
            if not isinstance(node.operation, keras.layers.InputLayer):
                yield Call(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)


def ends_of(graph: keras.Model) -> tuple[Any, Any]:
    """The inputs and the outputs, nested as they were given to `keras.Model`."""
    return graph._inputs_struct, graph._outputs_struct


def adapted_inputs(graph: keras.Model, inputs: Any, mask: Any = None) -> list[tf.Tensor]:
    """`inputs` in the order, types and ranks of `graph.inputs`, and with their masks."""
    tensors = graph._standardize_inputs(inputs)
    for tensor, each in zip(tensors, keras.tree.flatten(mask), strict=False):
        if each is not None:
            set_mask(tensor, each)
    return tensors


def inside_plain_fit() -> bool:
    """Whether Keras' own `train_step`, which knows nothing of KL, is on the call stack."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not keras.Model.train_step.__code__:
        frame = frame.f_back
    return frame is not None


def backup_files(callback: keras.callbacks.BackupAndRestore) -> tuple[str, str]:
    """Where it keeps the weights, and where the epoch."""
    return callback._weights_path, callback._training_metadata_path


def replace_with_local_zeros(variable: keras.Variable) -> None:
    variable._value = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)


def is_profiling(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace


def epochs_of(dataset: keras.utils.PyDataset) -> Callable[[], Iterator[Any]]:
    """Each call gives an epoch's batches, read by the data set's workers, between its hooks."""
    adapter = PyDatasetAdapter(dataset)

    def epoch() -> Iterator[Any]:
        adapter.on_epoch_begin()
        try:
            yield from adapter.get_numpy_iterator()
        finally:
            adapter.on_epoch_end()

    return epoch


def exclude_from_weight_decay(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
    """Unlike the public method, it keeps the user's exclusions, and works on a built optimizer."""
    for each in [optimizer, *inner_optimizers(optimizer)]:
        excluded = {each._var_key(variable): False for variable in variables}
        for name in ("_weight_decay_by_var_key", "_exclude_from_weight_decay_cache"):  # by release
            setattr(each, name, {**getattr(each, name, {}), **excluded})


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Those that update the weights for a `LossScaleOptimizer` or a `MultiOptimizer`, or itself."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def lookups_in(network: keras.Layer) -> list[Any]:
    """Every layer that has a vocabulary. A `TextVectorization` holds one."""
    return [layer for layer in all_layers(network) if isinstance(layer, IndexLookup)]


def preload_vocabulary(lookup: Any, tokens: list[Any] | None) -> None:
    """Lets a lookup run before Keras loads its state. Without `tokens`, it gets placeholders."""
    if tokens:
        # Keras' own copy is a text file, which splits a token at a line break and drops "".
        vars(lookup)["load_assets"] = lambda _: vars(lookup).pop("load_assets")
    elif lookup.vocabulary_size() > (start := lookup._token_start_index()):
        return
    else:
        numbers = 10**6 + np.arange(max(1, (lookup._frozen_vocab_size or 0) - start))
        tokens = numbers.astype(str if lookup.vocabulary_dtype == "string" else int).tolist()
    weights = np.ones(len(tokens), np.float32) if lookup.output_mode == "tf_idf" else None
    lookup.set_vocabulary(tokens, idf_weights=weights)


def expect_no_file(lookup: Any) -> None:
    """Undoes `preload_vocabulary`'s wish to skip the next file, where none follows."""
    vars(lookup).pop("load_assets", None)


def moving_averages(optimizer: keras.Optimizer) -> dict[int, keras.Variable]:
    """By the id of each weight, what a built optimizer with `use_ema` keeps of it."""
    return {
        id(weight): average
        for each in inner_optimizers(optimizer)
        if each.use_ema
        for weight, average in zip(
            each._trainable_variables, each._model_variables_moving_average, strict=True
        )
    }
