"""The description that travels in an exported file, read and shown without TensorFlow."""

import json
import re
import struct
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

METADATA_NAME = "tfsvi"
ASSET = "assets.extra/tfsvi.json"
_MOST_SHOWN = 12

Description = dict[str, Any]


def to_bytes(description: Description) -> bytes:
    return json.dumps(description, separators=(",", ":"), allow_nan=False).encode()


def read(path: Path) -> Description:
    """That of a TFLite file or a SavedModel's folder."""
    try:
        if path.is_dir():
            found = [each.read_bytes() for each in path.glob(ASSET)]
        else:
            found = _metadata(path.read_bytes())
        if found:
            return json.loads(found[0])
    except (struct.error, TypeError, ValueError) as error:
        raise ValueError(f"{path} seems cut short or damaged. Copy or export it again.") from error
    raise ValueError(
        f"{path} holds no description. Pass a TFLite file or a SavedModel's folder from "
        "`tfsvi.export`, and export again if an older tfsvi wrote it."
    )


def as_text(description: Description) -> str:
    return "\n".join(textwrap.fill(x, 100, subsequent_indent=" " * 8) for x in _lines(description))


def type_text(shape: Sequence[int | None], dtype: str) -> str:
    """Such as `float32[any, 3]`."""
    return f"{dtype}[{', '.join('any' if size is None else str(size) for size in shape)}]"


def _metadata(content: bytes) -> list[bytes]:
    from ai_edge_litert.schema_py_generated import ModelT

    if content[4:8] != b"TFL3":
        return []
    model = ModelT.InitFromPackedBuf(content)  # all of it, so that any cut shows
    if re.search(rb"(?s)PK\x03\x04.{26}labels\.txt", content) and content[-22:-18] != b"PK\5\6":
        raise ValueError("The zip archive of labels, which follows the model, has no end.")
    entries = (x for x in model.metadata or [] if x.name == METADATA_NAME.encode())
    return [bytes(model.buffers[each.buffer].data) for each in entries]


def _lines(description: Description) -> Iterator[str]:
    settings = [f"method {description['method']}", f"{description['samples']} samples"]
    settings += [description["quantize"]] if description.get("quantize") else []
    settings += [f"reduced to {description['reduced']}"] if description.get("reduced") else []
    yield f"Written by tfsvi {description['version']}: {', '.join(settings)}"
    if level := description["level"]:
        scopes = {"by_class": " for each class", "jointly": " jointly"}
        scope = "".join(words for key, words in scopes.items() if description[key])
        scope += f" for each value of {description['by']!r}" if description.get("by") else ""
        yield f"Calibrated to cover {100 * level:g}%{scope}"
    if online := description.get("online"):
        yield f"Online, with the mark {online['mark']}. A drift over {online['alarm']} is an alarm"
    if description["quantiles"]:
        yield f"Quantiles: {_listed(description['quantiles'])}"
    for side in ("inputs", "outputs"):
        yield side.capitalize()
        for position, tensor in enumerate(description[side]):
            kind = type_text(tensor["shape"], tensor["dtype"])
            yield f"  {position} {_plain(tensor['name'])}  {kind}{_range(tensor)}"
            yield from (f"      {_plain(x['label'])}{_range(x)}" for x in tensor.get("values", ()))
    for head in description["heads"]:
        whose = f" of {head['name']}" if head["name"] else ""
        yield f"Likelihood{whose}: {head['likelihood']}"
        keys = "targets", "classes", "actions"
        yield from (f"  {x}: {_listed(head[x])}" for x in keys if x in head)


def _range(value: dict[str, Any]) -> str:
    if "levels" in value:
        return f"  one of {_listed(value['levels'])}"
    unit = f" {value['unit']}" if "unit" in value else ""
    unit = f" days since {value['days_since']}" if "days_since" in value else unit
    return f"  {value['min']:g} to {value['max']:g}{unit}" if "min" in value else unit


def _listed(values: list[Any]) -> str:
    rest = f" and {len(values) - _MOST_SHOWN:,} more" if len(values) > _MOST_SHOWN else ""
    return ", ".join(map(repr, values[:_MOST_SHOWN])) + rest


def _plain(name: str) -> str:
    """A terminal would obey the control characters of a name."""
    return name if name.isprintable() else repr(name)
