"""Puts a file's description in it: as JSON, and as the `TFLITE_METADATA` that Android Studio reads.

No dependency ships that schema, which is `metadata_schema.fbs` of TFLite Support. Its tables are
written here as tuples of their fields.
"""

import io
import re
import zipfile
from typing import Any

import flatbuffers

from _tfsvi_light.description import METADATA_NAME, Description, to_bytes
from tfsvi.export._flatbuffer import Flatbuffer

_AXIS_LABELS, _VALUE_LABELS = 2, 3  # of `AssociatedFileType`
_FEATURES = 1, ()  # a `Content`: plain numbers, which an app passes on as they are
_MOST_LISTED = 12
_LABELLED = {"probabilities": "classes", "mean": "targets", "action": "actions"}
_MEANINGS = {
    "state": "The last next_state, or zeros",
    "target": "The outcome, or NaN",
    "mean": "Expected target",
    "variance": "Total variance",
    "epistemic_variance": "Variance from lack of data",
    "aleatoric_variance": "Variance of the noise",
    "quantiles": "At levels {quantiles}",
    "lower": "Start of the calibrated interval",
    "upper": "End of the calibrated interval",
    "probabilities": "Of each class",
    "entropy": "Total doubt, in nats",
    "mutual_information": "Doubt from lack of data, in nats",
    "prediction_set": "Classes in the calibrated set",
    "novelty": "0 if typical, 1 if unlike the data",
    "clipped": "1 if out of the integers' range",
    "action": "The one of least expected cost",
    "expected_cost": "Expected cost",
    "draws": "Sampled outputs",
    "next_state": "Pass as the next state",
    "drift": "Evidence of change, 0 to 1",
}


def with_metadata(file: Flatbuffer, description: Description) -> bytes:
    """The finished file, which ends in a zip archive if it has names of classes or the like."""
    labels: dict[str, list[str]] = {}
    inputs = [(name, _about_input(x), None, _FEATURES) for name, x in _named(description, "input")]
    outputs, others = [], []
    for name, tensor in _named(description, "output"):
        meaning, names = _about_output(tensor["name"], description)
        own = []
        if names:
            labels[file_name := f"labels{len(labels) + 1 if labels else ''}.txt"] = names
            # The generated class pairs a list with one tensor: an index, or a vector of several.
            if tensor["dtype"] == "int32":
                own.append((file_name, None, _VALUE_LABELS))
            elif len(names) > 1 and tensor["shape"][1:] == [len(names)]:
                own.append((file_name, None, _AXIS_LABELS))
            else:
                others.append((file_name, f"Of {name}", _AXIS_LABELS))
                meaning += f": {_listed(names)}"
        outputs.append((name, meaning, None, _FEATURES, None, None, own or None))

    about = f"Written by tfsvi {description['version']}"
    if level := description["level"]:
        about += f", calibrated to cover {100 * level:g}%"
    graphs = [(None, None, inputs, outputs)]
    model = "Bayesian network", about, None, graphs, None, None, others or None, "1.0.0"
    builder = flatbuffers.Builder()
    builder.Finish(_written(builder, model), b"M001")
    file.add_metadata(METADATA_NAME, to_bytes(description))
    file.add_metadata("TFLITE_METADATA", bytes(builder.Output()))
    return _with_labels(file.content(), labels) if labels else file.content()


def _named(description: Description, side: str) -> list[tuple[str, Description]]:
    """Android Studio refuses a file if two names give one Java identifier."""
    tensors = description[f"{side}s"]
    words = [re.sub("[^a-z0-9]", "", each["name"].lower()) for each in tensors]
    return [
        (x["name"] if word[:1].isalpha() and words.count(word) == 1 else f"{side}_{at}", x)
        for at, (word, x) in enumerate(zip(words, tensors, strict=True))
    ]


def _about_input(tensor: Description) -> str:
    if not (values := tensor.get("values")):
        return _MEANINGS.get(tensor["name"]) or tensor["name"]
    about, first = _listed([each["label"] for each in values]), values[0]
    if len(values) == 1 and "levels" in first:
        return f"{about}: an index into {_listed(first['levels'])}"
    if len(values) == 1 and "days_since" in first:
        return f"{about}: days since {first['days_since']}"
    return about


def _about_output(name: str, description: Description) -> tuple[str, list[str]]:
    """Its meaning, and any names of its values."""
    names = []
    for head in description["heads"]:
        kind = name.removeprefix(head["name"] and head["name"] + "_")
        if kind in _MEANINGS and (kind != name or not head["name"]):
            name, names = kind, head.get(_LABELLED.get(kind), [])
            break
    return _MEANINGS.get(name, "").format(quantiles=_listed(description["quantiles"])), names


def _listed(values: list[Any]) -> str:
    shown = ", ".join(map(str, values[:_MOST_LISTED]))
    return shown + ", ..." if len(values) > _MOST_LISTED else shown


def _written(builder: flatbuffers.Builder, value: str | list[Any] | tuple[Any, ...]) -> int:
    """The offset of a string, a vector or a table. A field is one of those, a byte or None."""
    if isinstance(value, str):
        return builder.CreateSharedString(value, errors="backslashreplace")
    offsets = [None if isinstance(x, int | None) else _written(builder, x) for x in value]
    if isinstance(value, list):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    builder.StartObject(len(value))
    for slot, (field, offset) in enumerate(zip(value, offsets, strict=True)):
        if offset:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        elif field:
            builder.PrependUint8Slot(slot, field, 0)
    return builder.EndObject()


def _with_labels(content: bytes, files: dict[str, list[str]]) -> bytes:
    """Uncompressed, with offsets from the model's first byte, as Android's reader needs them."""
    whole = io.BytesIO()
    whole.write(content)
    with zipfile.ZipFile(whole, "w") as archive:
        for name, labels in files.items():
            entry = zipfile.ZipInfo(name)  # of a fixed date
            entry.create_system = 0
            text = "".join(_line(label) for label in labels)
            archive.writestr(entry, text.encode(errors="backslashreplace"))
    return whole.getvalue()


def _line(label: str) -> str:
    """Readers split at line breaks and skip blank lines, either of which would shift the list."""
    line = " ".join(label.splitlines())
    return (line if re.search(r"[^\s\0- ]", line) else repr(label)) + "\n"
