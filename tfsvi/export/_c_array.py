"""A TFLite file as a C header, for TFLite Micro."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from _tfsvi_light.description import Description, read, type_text
from tfsvi._utils import arguments
from tfsvi._utils.files import replacing
from tfsvi.export import _micro
from tfsvi.export._flatbuffer import Flatbuffer

_SUFFIXES = ".h", ".hh", ".hpp", ".hxx", ".inc"
_BYTES_PER_LINE = 20
# The methods of Micro's resolver that are not an op's name in camel case.
_METHODS = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "CUSTOM": "EthosU",  # as Vela leaves it
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


def c_array(
    model: str | os.PathLike[str], header: str | os.PathLike[str], *, arena_bytes: int | None = None
) -> Path:
    """Writes a TFLite file as a C header, with its tensors' positions, its ops and its arena.

    Args:
        model: A file from `tflite` with a `batch_size`, or what Arm's Vela made of one.
        header: Where to write. Its name starts those inside: `model.h` has `model_data` and
            `MODEL_OUTPUT_VARIANCE`. It appears whole or not at all.
        arena_bytes: By default the file is run in TFLite Micro to find it, which needs the
            `micro` extra.

    Returns:
        The header's path.

    Example:
        ```python
        tfsvi.export.tflite(predictor, "model.tflite", batch_size=1)
        tfsvi.export.c_array("model.tflite", "model.h", arena_bytes=32_000)
        ```
    """
    model, header = Path(model), Path(header)
    arena_bytes = arguments.optional_integer("arena_bytes", arena_bytes, minimum=1)
    if header.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"`header` must end in .h. Received: {header}. It follows the model.")
    if model.is_dir():
        raise IsADirectoryError(f"`model` is a folder. Received: {model}. Pass a TFLite file.")
    description, content = read(model), model.read_bytes()
    if any(None in each["shape"] for each in description["inputs"]):
        raise ValueError(
            f"`model` has an input of open shape, which TFLite Micro refuses. Received: {model}. "
            "Export it with `batch_size=1`."
        )
    name = _identifier(header.stem).lower()
    name = name if name[:1].isalpha() else f"model_{name}"
    arena_bytes = arena_bytes or _arena(content, description)
    with replacing(header) as staged:
        staged.write_text("\n".join(_lines(name, content, description, arena_bytes)) + "\n")
    return header


def _arena(content: bytes, description: Description) -> int:
    if not _micro.is_installed():
        raise ImportError(
            "Finding the arena needs tflite-micro. Install tfsvi with its `micro` extra, which is "
            "for Linux on x86-64, or pass `arena_bytes`."
        )
    inputs = [np.zeros([1, *each["shape"]], each["dtype"]) for each in description["inputs"]]
    try:
        return _micro.run(content, inputs, output_names=[]).arena_bytes
    except _micro.RefusedError as error:
        raise ValueError(
            f"TFLite Micro cannot run `model` here: {error}. See `obstacles` in the export's "
            "report. For a file that Vela has compiled, pass `arena_bytes`."
        ) from None


def _lines(name: str, content: bytes, description: Description, arena_bytes: int) -> Iterator[str]:
    macro, ops = name.upper(), Flatbuffer(content).count_ops()
    yield "// Written by tfsvi.export.c_array. Include it in one source file."
    yield f"#ifndef {macro}_H_\n#define {macro}_H_\n\n#include <stdalign.h>\n"
    yield f"#ifndef {macro}_ARENA_BYTES  // another build of Micro may need more"
    yield f"#define {macro}_ARENA_BYTES {arena_bytes}\n#endif"
    yield f"#define {macro}_OP_COUNT {len(ops)}"
    yield "// Calls ADD with the name that MicroMutableOpResolver has for each op."
    methods = (_METHODS.get(op, op.title().replace("_", "")) for op in ops)
    yield " \\\n".join([f"#define {macro}_OPS(ADD)", *(f"  ADD(Add{each})" for each in methods)])
    for side in ("input", "output"):
        tensors = description[f"{side}s"]
        words = [_identifier(each["name"]).upper() for each in tensors]
        yield f"\n// The position of each {side}."
        for at, (word, tensor) in enumerate(zip(words, tensors, strict=True)):
            word = word if word and words.count(word) == 1 else f"{word}_AT_{at}"
            kind = type_text(tensor["shape"], tensor["dtype"])
            yield f"#define {macro}_{side.upper()}_{word} {at}  // {kind}"
        yield _strings(f"{name}_{side}_names", [each["name"] for each in tensors])
    if online := description.get("online"):
        names = [each["name"] for each in description["inputs"]]
        state = names.index(online["state"])
        yield "\n// Pass each `next_state` back in. A state is all zeros, or starts with the mark."
        yield f"#define {macro}_STATE_INPUT {state}"
        yield f"#define {macro}_TARGET_INPUT {names.index(online['target'])}"
        yield f"#define {macro}_STATE_SIZE {description['inputs'][state]['shape'][-1]}"
        yield f"#define {macro}_STATE_MARK {float(online['mark'])}f"
        yield f"#define {macro}_DRIFT_ALARM {float(online['alarm'])}f"
    for head in description["heads"]:
        for kind in (each for each in ("targets", "classes", "actions") if each in head):
            yield _strings("_".join(filter(None, [name, head["name"], kind])), head[kind])
    yield f"\nalignas(16) static const unsigned char {name}_data[{len(content)}] = {{"
    for at in range(0, len(content), _BYTES_PER_LINE):
        yield ",".join(map(str, content[at : at + _BYTES_PER_LINE])) + ","
    yield f"}};\n\n#endif  // {macro}_H_"


def _identifier(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text))


def _strings(name: str, texts: list[str]) -> str:
    """Any byte that C could take for more than text is written in octal."""

    def literal(text: str) -> str:
        escaped = re.sub(rb'[^ -~]|["?\\]', lambda x: b"\\%03o" % x[0][0], text.encode())
        return f'"{escaped.decode()}"'

    return f"static const char *const {name}[] = {{{', '.join(map(literal, texts))}}};"
