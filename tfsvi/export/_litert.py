"""Runs a TFLite file on one thread."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tfsvi._utils.arguments import Array
from tfsvi.export._graph import SIGNATURE_KEY, Tensors

_CHUNK_ROWS = 32


class _Runner:
    """LiteRT's own takes the inputs as keywords, and so none that is named `self`."""

    def __init__(self, content: bytes, **options: object) -> None:
        self.interpreter = Interpreter(model_content=content, num_threads=1, **options)
        signature = self.interpreter.get_signature_runner(SIGNATURE_KEY)
        self._inputs, self._outputs = signature.get_input_details(), signature.get_output_details()

    def __call__(self, rows: Tensors, chosen: Array) -> Tensors:
        """The outputs for the rows at the `chosen` places."""
        interpreter = self.interpreter
        batch = {self._inputs[name]["index"]: x[chosen] for name, x in rows.items()}
        for index, x in batch.items():
            interpreter.resize_tensor_input(index, x.shape)
        interpreter.allocate_tensors()
        for index, x in batch.items():
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return {name: interpreter.get_tensor(x["index"]) for name, x in self._outputs.items()}


def run(content: bytes, rows: Tensors, batch_size: int | None) -> Tensors:
    """The outputs for any number of rows. An open batch gets the first row alone, as on a phone."""
    runner, count = _Runner(content), _count(rows)
    if batch_size:
        batches = list(full_batches(count, batch_size))
    else:
        batches = np.split(np.arange(count), range(1, count, _CHUNK_ROWS))
    try:
        parts = [runner(rows, each) for each in batches]
    except RuntimeError as error:
        raise RuntimeError(
            f"LiteRT cannot run the converted network, so nothing was written: {error} If that "
            "concerns a shape, pass `batch_size`; otherwise replace the layer behind that op."
        ) from error
    padding = sum(map(len, batches)) - count
    outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: value[: len(value) - padding] for name, value in outputs.items()}


def tensors(
    content: bytes, rows: Tensors, batch_size: int, indices: Iterable[int]
) -> Iterator[dict[int, Array]]:
    """The values of these tensors, for each batch in turn."""
    runner = _Runner(
        content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    for batch in full_batches(_count(rows), batch_size):
        runner(rows, batch)
        yield {index: runner.interpreter.get_tensor(index) for index in indices}


def one_call(content: bytes, rows: Tensors, batch_size: int | None) -> Callable[[], None]:
    """Runs one row, or one fixed batch, with no copying in or out."""
    runner = _Runner(content)
    runner(rows, full_batches(_count(rows), batch_size or 1)[0])
    return runner.interpreter.invoke


def full_batches(count: int, batch_size: int) -> Array:
    """The places of `count` rows, `[batches, batch_size]`. The first rows fill the last batch."""
    return np.resize(np.arange(count), (math.ceil(count / batch_size), batch_size))


def _count(rows: Tensors) -> int:
    return len(next(iter(rows.values())))
