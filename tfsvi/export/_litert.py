"""Runs a TFLite file on one thread."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tfsvi._utils.arguments import Array
from tfsvi.export._graph import SIGNATURE_KEY, Tensors

_CHUNK_ROWS = 32


class _Runner:
    """LiteRT's own takes the inputs as keywords, and so none that is named `self`."""

    def __init__(self, interpreter: Interpreter) -> None:
        signature = interpreter.get_signature_runner(SIGNATURE_KEY)
        self._interpreter = interpreter
        self._inputs, self._outputs = signature.get_input_details(), signature.get_output_details()

    def __call__(self, rows: Tensors) -> Tensors:
        self.feed(rows)
        self._interpreter.invoke()
        return {k: self._interpreter.get_tensor(v["index"]) for k, v in self._outputs.items()}

    def feed(self, rows: Tensors) -> None:
        for name, x in rows.items():
            self._interpreter.resize_tensor_input(self._inputs[name]["index"], x.shape)
        self._interpreter.allocate_tensors()
        for name, x in rows.items():
            self._interpreter.set_tensor(self._inputs[name]["index"], x)


def run(content: bytes, rows: Tensors, batch_size: int | None) -> Tensors:
    """The outputs for any number of rows. An open batch gets the first row alone, as on a phone."""
    runner = _Runner(Interpreter(model_content=content, num_threads=1))
    count = len(next(iter(rows.values())))
    if batch_size:
        chunks = [np.arange(at, at + batch_size) % count for at in range(0, count, batch_size)]
    else:
        chunks = np.split(np.arange(count), range(1, count, _CHUNK_ROWS))
    try:
        parts = [runner({name: x[chunk] for name, x in rows.items()}) for chunk in chunks]
    except RuntimeError as error:
        raise RuntimeError(
            f"LiteRT cannot run the converted network, so nothing was written: {error} If that "
            "concerns a shape, pass `batch_size`; otherwise replace the layer behind that op."
        ) from error
    padding = sum(map(len, chunks)) - count
    outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: value[: len(value) - padding] for name, value in outputs.items()}


def tensors(
    content: bytes, rows: Tensors, batch_size: int, indices: Iterable[int]
) -> Iterator[dict[int, Array]]:
    """The values of these tensors, for each batch in turn."""
    interpreter = Interpreter(
        model_content=content,
        num_threads=1,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    runner, count = _Runner(interpreter), len(next(iter(rows.values())))
    for at in range(0, count, batch_size):
        runner({name: x[np.arange(at, at + batch_size) % count] for name, x in rows.items()})
        yield {index: interpreter.get_tensor(index) for index in indices}


def one_call(content: bytes, rows: Tensors, batch_size: int | None) -> Callable[[], None]:
    """Runs one row, or one fixed batch, with no copying in or out."""
    interpreter = Interpreter(model_content=content, num_threads=1)
    first = {name: x[np.arange(batch_size or 1) % len(x)] for name, x in rows.items()}
    _Runner(interpreter).feed(first)
    return interpreter.invoke
